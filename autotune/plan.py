"""What a template hands to a device. All of it is plain data."""

import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from autotune.tensor import Shape, Tensor

Dim3 = tuple[int, int, int]

FAULT = "fault"  # A gather reports an index that is out of range in the buffer of this name.
# These symbols place a decoder's caches, and are 0 unless runtime/caches.py appends in place.
ROOM, KEPT = "_room", "_kept"  # Saved models hold these names.

# A source's first line may name options for its compiler, so that they are in every hash of it.
OPTIONS_MARK = "// Compile with: "

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/|\\\n", re.DOTALL)  # or a line's continuation
_TOKEN = re.compile(r"\w+|\S")


@dataclass(frozen=True)
class Launch:
    """One kernel launch. Its arguments name inputs, constants, temporaries or "out"."""

    kernel: str
    arguments: tuple[str, ...]
    grid: Dim3  # in blocks, x first
    block: Dim3 = (1, 1, 1)
    shared_bytes: int = 0  # what the kernel declares statically
    dynamic_shared_bytes: int = 0  # and the size of its `extern __shared__` array
    scalars: tuple[tuple[str, str], ...] = ()  # the arguments passed by value, with their dtypes

    @property
    def dtypes(self) -> tuple[str | None, ...]:
        """Return each argument's dtype if it is a scalar, and None if it is a buffer."""
        return tuple(map(dict(self.scalars).get, self.arguments))

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    @property
    def total_shared_bytes(self) -> int:
        return self.shared_bytes + self.dynamic_shared_bytes


@dataclass(frozen=True)
class Gemm:
    """A library multiplies each row-major (m, k) of a batch by the transpose of an (n, k)."""

    batch: int
    m: int
    n: int
    k: int
    dtype: str = "float32"
    allows_tf32: bool = False

    @property
    def tensors(self) -> list[Tensor]:
        shapes = (self.m, self.k), (self.n, self.k), (self.m, self.n)
        return [Tensor((self.batch, *shape), self.dtype) for shape in shapes]


@dataclass(frozen=True)
class Conv:
    """A library's convolution has its shapes in NCHW's order, and one `layout` for all three."""

    data: Shape
    weight: Shape
    out: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int
    layout: str
    dtype: str
    allows_tf32: bool
    algorithm: str

    @property
    def tensors(self) -> list[Tensor]:
        return [Tensor(shape, self.dtype) for shape in (self.data, self.weight, self.out)]


@dataclass(frozen=True, kw_only=True)
class LibraryCall(Launch):
    """In a launch's place, a call of the vendor's library that `kernel` names."""

    problem: Gemm | Conv
    grid: Dim3 = (1, 1, 1)


@dataclass(frozen=True)
class Plan:
    """A config worked out by arithmetic alone: enough to judge it without compiling."""

    file: str  # under kernels/
    variables: Mapping[str, Any]  # of that file
    launches: tuple[Launch, ...]
    temporaries: Mapping[str, Tensor] = field(default_factory=dict)  # undefined when a call starts
    # These launches read only the weight, so they run once where that is constant. They write
    # the constants, which last from call to call.
    packing: tuple[Launch, ...] = ()
    constants: Mapping[str, Tensor] = field(default_factory=dict)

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
    temporaries: Mapping[str, Tensor]
    packing: tuple[Launch, ...]
    constants: Mapping[str, Tensor] = field(default_factory=dict)
    is_verbatim: bool = False  # a user's own text, every character of which is in the key too
    sizes: Mapping[str, int] = field(default_factory=dict)  # the extent of each size parameter

    @property
    def scratch(self) -> dict[str, Tensor]:
        """The buffers that it needs besides the workload's own."""
        return {**self.constants, **self.temporaries}

    @property
    def kernel_launches(self) -> tuple[Launch, ...]:
        """Return the launches that are not calls of a library. There may be none."""
        return tuple(e for e in self.packing + self.launches if not isinstance(e, LibraryCall))

    @property
    def digest(self) -> str:
        """Tells a stale record from a current one.

        Comments, white space and the names of entry points play no part in it.
        """
        launches = self.packing + self.launches
        if self.is_verbatim:
            text = f"{self.source}{[(each.kernel, each.grid, each.block) for each in launches]}"
            if self.temporaries or launches[1:] or launches[0].dynamic_shared_bytes:
                more = [(each.arguments, each.dynamic_shared_bytes) for each in launches]
                text += f"{more}{[(name, *each) for name, each in self.temporaries.items()]}"
        else:
            numbers = {each.kernel: f"@{number}(" for number, each in enumerate(launches)}
            entry_point = re.compile(rf"(?<!\w)({'|'.join(numbers)})\s*\(")
            code = entry_point.sub(lambda name: numbers[name[1]], _COMMENT.sub(" ", self.source))
            text = f"{_TOKEN.findall(code)}{[(each.grid, each.block) for each in launches]}"
        text += "".join(str(each.problem) for each in launches if isinstance(each, LibraryCall))
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def has_includes(source: str) -> bool:
    """Such a source is not cached, since a header may change while the source does not."""
    return bool(re.search(r"#\s*include", source))


def compiler_options(source: str) -> list[str]:
    if not source.startswith(OPTIONS_MARK):
        return []
    return source.partition("\n")[0].removeprefix(OPTIONS_MARK).split()
