"""This package turns a workload into a kernel by way of the logs. Nothing here measures."""

from autotune.dispatch.building import build, build_from
from autotune.dispatch.kernel import Kernel
from autotune.dispatch.lookup import Lookup, Selection
from autotune.dispatch.sources import Sources, log_sources

__all__ = ["Kernel", "Lookup", "Selection", "Sources", "build", "build_from", "log_sources"]
