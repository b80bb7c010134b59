"""What a template hands to a device. All of it is plain data."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from autotune.tensor import Tensor

Dim3 = tuple[int, int, int]


@dataclass(frozen=True)
class Launch:
    """One kernel launch. Its arguments name inputs, scratch buffers or "out"."""

    kernel: str
    arguments: tuple[str, ...]
    grid: Dim3  # in blocks, x first
    block: Dim3 = (1, 1, 1)
    shared_bytes: int = 0  # what the kernel declares statically

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)


@dataclass(frozen=True)
class Plan:
    """A config worked out by arithmetic alone: enough to judge it without compiling."""

    file: str  # under kernels/
    constants: Mapping[str, Any]  # the variables of that file
    launches: tuple[Launch, ...]
    scratch: Mapping[str, Tensor] = field(default_factory=dict)
    # These read only weight and bias, so they run once where those are constant. What they
    # write lasts; all other scratch is undefined when a call starts.
    packing: tuple[Launch, ...] = ()

    # Estimates for the cost model, about the launch that does most of the work; 0 if unknown.
    tile: int = 0  # outputs of one block
    registers: int = 0  # accumulators of one thread, in scalars
    traffic: int = 0  # bytes that all blocks move to and from device memory
    flops: int = 0  # operations executed, those wasted on tails included


@dataclass(frozen=True)
class Program:
    """A rendered plan: all that a device needs in order to run it."""

    source: str
    launches: tuple[Launch, ...]
    scratch: Mapping[str, Tensor]
    packing: tuple[Launch, ...]

    @property
    def digest(self) -> str:
        """Changes whenever the program does, which tells a stale record from a current one."""
        sizes = [(each.kernel, each.grid, each.block) for each in self.packing + self.launches]
        return hashlib.sha256(f"{self.source}{sizes}".encode()).hexdigest()[:16]
