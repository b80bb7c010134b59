"""The settings hold what the caller asked of one run of `tune`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from pathlib import Path

from autotune.dispatch import Sources
from autotune.errors import Error, unknown
from autotune.search.shared_log import SharedLog
from autotune.search.tuner import TUNERS


@dataclass(frozen=True)
class Settings:
    log: Path
    sources: Sources
    trials: int | None = None
    time: float | None = None
    timeout: float = 10
    seed: int = 0
    tuner: str = "xgb"
    template: str | None = None
    retune: bool = False
    early_stopping: int | None = None
    with_epilogues: bool = False  # Measure each workload as given, and log its canonical form.
    # This holds each key's time in a network. If it is given, the caller re-measures the best.
    network_seconds: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        if self.tuner not in TUNERS:
            raise unknown("tuner", self.tuner, TUNERS)
        for name, least in ("trials", 1), ("early_stopping", 1), ("seed", 0):
            if (value := getattr(self, name)) is None and name != "seed":
                continue
            if not (isinstance(value, Integral) and int(value) >= least):
                raise Error(f"{name} takes a whole number of at least {least}, not {value!r}")
            object.__setattr__(self, name, int(value))  # NumPy's integers cannot seed Random.
        for name in "time", "timeout":
            if (value := getattr(self, name)) is None and name == "time":
                continue
            if not (isinstance(value, Real) and 0 < float(value) < math.inf):
                raise Error(f"{name} takes a positive number of seconds, not {value!r}")

    @cached_property
    def shared_log(self) -> SharedLog:
        return SharedLog(self.log)
