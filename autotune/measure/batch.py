"""A search sends a batch of programs to a pool of devices, and gets an outcome for each."""

import math
from dataclasses import dataclass
from typing import Protocol

from autotune.devices import DeviceInfo
from autotune.measure.case import AnyCase
from autotune.plan import Program
from autotune.records import ErrorNumber
from autotune.target import Target


@dataclass(frozen=True)
class Batch:
    """A batch holds programs for one workload, which one device measures together."""

    target: Target
    programs: list[Program]
    timeout: float  # This is the limit in seconds for one run of one program.
    best: float = math.inf  # A program that is far slower than this is timed only briefly.
    alternate: bool = False  # If this is set, the programs are timed in turns.


@dataclass(frozen=True)
class Outcome:
    seconds: float = math.inf
    error: ErrorNumber = ErrorNumber.NONE
    message: str = ""
    spent: float = 0.0  # These seconds went into compiling and checking the program.
    # A function's first values failed so, and left nothing to check this program against.
    is_of_first_values: bool = False


class Pool(Protocol):
    """A pool holds devices of one model. Each measures one batch at a time."""

    target: Target
    info: DeviceInfo  # This describes any one of the devices.

    def has_idle_device(self) -> bool: ...

    def submit(self, batch: Batch, case: AnyCase) -> None: ...

    def next_outcome(self) -> tuple[Batch, int, Outcome]:
        """Wait for any submitted program, and return its batch, its position and its outcome."""

    def close(self) -> None: ...
