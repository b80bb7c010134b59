"""This pass lets products and attention round their factors, where a kernel gains from that.

Every other call keeps its workload, and so its key, its records and its speed.
"""

from dataclasses import replace

from autotune.errors import Error
from autotune.graph.fusion.exact import made_exact, mixes_windows
from autotune.graph.network import Network
from autotune.graph.numerics import Numerics
from autotune.ops.convolution import Convolution
from autotune.ops.products import Product
from autotune.ops.scaled_attention import Attention, StridedAttention
from autotune.ops.workload import Workload
from autotune.target import Target
from autotune.templates import templates_for


def choose_precision(network: Network, target: Target, numerics: Numerics) -> None:
    for call in network.calls:
        call.workload = with_precision(call.workload, numerics.precision_of(call), target)


def permitted(workload: Workload, precision: str | None, target: Target) -> Workload:
    """Give a network's `precision` to one of its layers, which has no network round it."""
    if getattr(workload, "precision", None):
        return workload
    if precision == "exact":
        return made_exact(workload, target)
    return with_precision(workload, precision, target)


def with_precision(workload: Workload, precision: str | None, target: Target) -> Workload:
    """Return the workload itself unless one of the target's templates would round its factors."""
    if not isinstance(workload, Product | Convolution | Attention | StridedAttention):
        return workload
    if precision in (None, "exact") or workload.dtype != "float32":
        return workload
    rounded = replace(workload, precision=precision)
    try:
        is_used = any(each.precision for each in templates_for(rounded, target))
    except Error:  # Scheduling reports a workload that has no kernel.
        return workload
    # Rounding is no leave to let a NaN, or an error, out of its window.
    if not is_used or (workload.precision == "exact" and mixes_windows(rounded, target)):
        return workload
    return rounded
