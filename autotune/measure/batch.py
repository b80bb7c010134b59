"""What is sent to a device to be measured, and what comes back."""

import math
from dataclasses import dataclass
from typing import Protocol

from autotune.devices import DeviceInfo
from autotune.measure.case import Case
from autotune.plan import Program
from autotune.records import ErrorNumber
from autotune.target import Target


@dataclass(frozen=True)
class Batch:
    """Programs for one workload."""

    target: Target
    programs: list[Program]
    timeout: float  # for one run of one program
    best: float = math.inf  # the time to beat, so that hopeless programs are cut short
    alternate: bool = False  # time them in turns, for a fair comparison


@dataclass(frozen=True)
class Outcome:
    seconds: float = math.inf
    error: ErrorNumber = ErrorNumber.NONE
    message: str = ""
    spent: float = 0.0  # compiling, checking and timing


class Pool(Protocol):
    """Devices of one model, each measuring one batch at a time."""

    target: Target
    info: DeviceInfo  # of any one of them

    def has_idle_device(self) -> bool: ...

    def submit(self, batch: Batch, case: Case) -> None: ...

    def next_outcome(self) -> tuple[Batch, int, Outcome]:
        """Wait for any program that was submitted: its batch, its position there, its outcome."""

    def close(self) -> None: ...
