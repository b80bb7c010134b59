"""An elementwise workload applies steps to strided operands. With no steps, it is a copy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from autotune.errors import Error
from autotune.ops import arguments, functions
from autotune.ops.epilogue import is_number
from autotune.ops.functions import FUNCTIONS, Operation
from autotune.ops.workload import Workload
from autotune.tensor import Array, Tensor
from autotune.view import merged_axes

_WANT_POSITIVE = {"div", "pow", "log", "log1p", "sqrt"}
# These cost the same whatever number they are given, unlike `pow`.
_ANY_LITERAL = {"add", "sub", "mul", "div", "where"}
_CANONICAL_LITERAL = 0.75  # A compiler would simplify arithmetic with 0, 1 or a power of two.


class Operand(NamedTuple):
    """An operand says where in a flat buffer the element for each output lies."""

    dtype: str
    size: int  # of the buffer
    offset: int
    axes: tuple[tuple[int, int], ...]  # lengths and strides, outermost first

    @staticmethod
    def whole(tensor: Tensor) -> "Operand":
        """Return the operand that reads each element of a tensor in turn."""
        return Operand(tensor.dtype, tensor.size, 0, merged_axes([tensor.size], [1]))

    @property
    def reach(self) -> tuple[int, int]:
        """Return the lowest and the highest position that it reads, relative to `offset`."""
        spans = [(length - 1) * stride for length, stride in self.axes]
        return sum(min(n, 0) for n in spans), sum(max(n, 0) for n in spans)

    def check(self) -> None:
        lowest, highest = self.reach
        if self.offset + lowest < 0 or self.offset + highest >= self.size:
            raise Error(f"{self} reaches outside its buffer")

    def trimmed(self) -> "Operand":
        """Return the same access to the smallest buffer that can hold it."""
        lowest, highest = self.reach
        return self._replace(size=highest - lowest + 1, offset=-lowest)

    def read(self, buffer: Array) -> Array:
        shape, strides = zip(*self.axes, strict=True)
        flat = np.ascontiguousarray(buffer).reshape(-1)[self.offset :]
        return np.lib.stride_tricks.as_strided(flat, shape, np.multiply(strides, flat.itemsize))


@dataclass(frozen=True, repr=False)
class Elementwise(Workload):
    """The operands are named "a0", "a1" and so on. The output is flat."""

    op = "elementwise"

    operands: tuple[Operand, ...]
    steps: tuple[Operation, ...] = ()

    @property
    def inputs(self) -> dict[str, Tensor]:
        return {f"a{n}": Tensor((each.size,), each.dtype) for n, each in enumerate(self.operands)}

    @property
    def output(self) -> Tensor:
        size = math.prod(length for length, _ in self.operands[0].axes)
        return Tensor((size,), (self.steps or self.operands[:1])[-1].dtype)

    @property
    def dtypes(self) -> set[str]:
        return {each.dtype for each in self.operands} | {step.dtype for step in self.steps}

    @property
    def flops(self) -> int:
        return self.output.size * len(self.steps)

    def canonical(self) -> "Elementwise":
        """The strides stay, since they tell a transposition or a broadcast from a plain copy."""
        operands = tuple(each.trimmed() for each in self.operands)
        return Elementwise(operands, tuple(map(_with_canonical_literals, self.steps)))

    def reference(self, *arrays: Array) -> Array:
        read = (each.read(array).ravel() for each, array in zip(self.operands, arrays, strict=True))
        return functions.evaluate(self.steps, dict(zip(self.inputs, read, strict=True)), "a0")

    def make_inputs(self, random: np.random.Generator) -> list[Array]:
        """Whole numbers are mostly masks, which get scaled by the largest of floats."""
        wants_positive = any(step.function in _WANT_POSITIVE for step in self.steps)
        floats = (abs(a) + 1 if wants_positive else a for a in super().make_inputs(random))
        if any(step.function == "quantize" for step in self.steps):
            # Among many values some would lie so near a tie that a right kernel rounds otherwise.
            floats = (random.choice(a.ravel()[:4], a.shape) for a in floats)
        return [
            array if tensor.is_float else random.integers(0, 2, tensor.shape).astype(tensor.dtype)
            for array, tensor in zip(floats, self.inputs.values(), strict=True)
        ]

    def __repr__(self) -> str:
        steps = ", ".join(step.function for step in self.steps) or "copy"
        return f"elementwise({steps}; {self.output.size} of {self.output.dtype})"


def _with_canonical_literals(step: Operation) -> Operation:
    if step.function not in _ANY_LITERAL or not step.dtype.startswith("float"):
        return step
    operands = (each if isinstance(each, str) else _CANONICAL_LITERAL for each in step.operands)
    return step._replace(operands=tuple(operands))


def elementwise(operands: Sequence[Any], steps: Sequence[Any] = ()) -> Elementwise:
    checked = tuple(_operand(*each) for each in operands)
    if len({math.prod(length for length, _ in each.axes) for each in checked}) != 1:
        raise Error("elementwise takes operands of one size")
    names, chain = {f"a{number}" for number in range(len(checked))}, list[Operation]()
    for function, given, dtype in steps:
        wanted = functions.arity(arguments.one_of("function", function, FUNCTIONS))
        if len(given) != wanted or not all(each in names or is_number(each) for each in given):
            raise Error(f"{function} takes {wanted} operands that are defined, not {given}")
        names.add(f"v{len(chain)}")
        given = tuple(each if isinstance(each, str) else float(each) for each in given)
        chain.append(Operation(function, given, arguments.dtype(dtype, arguments.MOVABLE)))
    return Elementwise(checked, tuple(chain))


def _operand(dtype: str, size: int, offset: int, axes: Sequence[Sequence[int]]) -> Operand:
    lengths, strides = zip(*(arguments.integers("an axis", axis) for axis in axes), strict=True)
    size, offset = arguments.integers("an operand", (size, offset), minimum=0)
    axes = merged_axes(arguments.shape("an operand", lengths), strides)
    operand = Operand(arguments.dtype(dtype, arguments.MOVABLE), size, offset, axes)
    operand.check()
    return operand
