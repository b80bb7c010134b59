"""An epilogue is a chain of elementwise steps between a workload's main sum and its store.

A caller spells it with `bias`, `activation` and the links of `epilogue`, and logs keep that
spelling. Whatever evaluates, renders or analyses an epilogue reads `Fusable.steps` instead, which
has the same form as an elementwise workload's steps.
"""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np

from autotune.errors import Error
from autotune.ops import arguments, functions
from autotune.ops.functions import ACTIVATIONS, ARITHMETIC, FUNCTIONS, RESCALING, Operation
from autotune.ops.narrowing import Narrowable
from autotune.tensor import Array, Tensor

PER_TENSOR, PER_CHANNEL, PER_ELEMENT = "per_tensor", "per_channel", "per_element"
MOST_STEPS = 32
# This maps each dtype that a GEMM multiplies to the dtype of its accumulators.
ACCUMULATORS = {**dict.fromkeys(arguments.FACTORS, "float32"), "int8": "int32"}
_LARGEST = float(np.finfo(np.float32).max)
_EXACT = ("add", "sub", "sub_product", "relu")  # on int32, with tensors for operands

# Each link is a function's name, and then its operands but the first, which is the running value.
Chain = tuple[tuple[Any, ...], ...]
ChainLike = Sequence[str | Sequence[str | float]]


@dataclass(frozen=True, repr=False, kw_only=True)
class Fusable(Narrowable):
    """The bias comes first, then the links of `epilogue`, and the activation last.

    Sums of int8 stay int32 through the steps that are exact. The first other one makes float32.
    """

    main_narrowable: ClassVar[tuple[str, ...]] = ()  # among the main inputs and "out"

    bias: bool = False
    activation: str | None = None
    epilogue: Chain = ()

    @property
    @abstractmethod
    def main_inputs(self) -> dict[str, Tensor]:
        """These inputs do not belong to the epilogue."""

    @abstractmethod
    def main_reference(self, *arrays: Array) -> Array:
        """Compute the right answer before the epilogue, from the main inputs in float64."""

    @property
    def channel_axis(self) -> int:
        """A bias runs along this axis of the output, counted from the last."""
        return -1

    @property
    def steps(self) -> list[Operation]:
        """Return the whole epilogue as steps, which read the sum "x" and the `operands`."""
        links: list[tuple[Any, ...]] = list(self.epilogue)
        if self.bias:
            links.insert(0, ("add", PER_CHANNEL))
        if self.activation:
            links.append((self.activation,))
        names, steps = iter(self.operands), list[Operation]()
        dtype = self.accumulator

        def append(function: str, *others: str | float) -> None:
            steps.append(Operation(function, (functions.result_name(steps, "x"), *others), dtype))

        for function, *given in links:
            if dtype == "int32" and (function not in _EXACT or any(map(is_number, given))):
                dtype = "float32"
                append("cast")
            dtype = "int8" if function == "quantize" else dtype
            others = [next(names) if isinstance(each, str) else each for each in given]
            if (function, dtype) == ("relu", "int32"):
                append("max", 0)
            elif function != "cast":
                append(function, *(others or FUNCTIONS[function].defaults))
        return steps

    def stored(self, dtype: str) -> str:
        """Return the output's dtype, given that of the factors."""
        if self.accumulator != "float32":
            dtype = self.steps[-1].dtype if self.steps else self.accumulator
        return self.stored_as("out", dtype)

    @property
    def narrowable(self) -> Collection[str]:
        whole = [name for name, kind in self.operands.items() if kind == PER_ELEMENT]
        return (*self.main_narrowable, *whole)

    @property
    def operands(self) -> dict[str, str]:
        """Map each of the epilogue's tensors, in order, to its kind, such as PER_CHANNEL."""
        kinds = [each for _, *given in self.epilogue for each in given if isinstance(each, str)]
        named = {f"operand{number}": kind for number, kind in enumerate(kinds, start=1)}
        return {"bias": PER_CHANNEL} | named if self.bias else named

    @property
    def inputs(self) -> dict[str, Tensor]:
        out = self.output
        channels = out.shape[self.channel_axis]
        shapes = {PER_TENSOR: (1,), PER_CHANNEL: (channels,), PER_ELEMENT: out.shape}
        dtypes = dict.fromkeys(self.operands, "float32" if "out" in self.narrow else out.dtype)
        if self.accumulator == "int32":
            exact = {name for step in self.steps if step.dtype == "int32" for name in step.operands}
            dtypes = {name: "int32" if name in exact else "float32" for name in dtypes}
        operands = {
            name: Tensor(shapes[kind], self.stored_as(name, dtypes[name]))
            for name, kind in self.operands.items()
        }
        return self.main_inputs | operands

    def reference(self, *arrays: Array) -> Array:
        count = len(self.main_inputs)
        sums = self.main_reference(*(each.astype(np.float64) for each in arrays[:count]))
        if self.accumulator == "int32":
            sums = sums.astype(np.int64).astype(np.int32)  # It wraps round, as the kernels do.
        tensors = {"x": sums}
        along_channels = (-1,) + (1,) * (-1 - self.channel_axis)
        for (name, kind), array in zip(self.operands.items(), arrays[count:], strict=True):
            tensors[name] = array.reshape(along_channels) if kind == PER_CHANNEL else array
        return functions.evaluate(self.steps, tensors)

    def followed_by(self, function: str, *operands: str | float) -> Self | None:
        """Return the workload with one more link, or None if its epilogue cannot take that."""
        is_full = len(self.epilogue) == MOST_STEPS or self.activation or self.output.dtype == "int8"
        if is_full or function not in _offered(self.accumulator):
            return None
        return replace(self, epilogue=(*self.epilogue, (function, *operands)))

    def without_epilogue(self) -> Self:
        narrow = tuple(name for name in self.narrow if name in self.main_inputs)
        return replace(self, bias=False, activation=None, epilogue=(), narrow=narrow)


def checked(
    bias: Any = False, activation: Any = None, epilogue: Any = (), dtype: str = "float32"
) -> dict[str, Any]:
    """Check what a caller passed, and return it as the fields of `Fusable`."""
    if activation is not None:
        arguments.one_of("activation", activation, ACTIVATIONS)
    if not isinstance(epilogue, list | tuple) or len(epilogue) > MOST_STEPS:
        example = f'[("add", "{PER_ELEMENT}"), "relu"]'
        raise Error(f"epilogue takes a list of up to {MOST_STEPS} steps, such as {example}")
    chain = tuple(_link(each, dtype) for each in epilogue)
    if any(link[0] == "quantize" for link in (chain if activation else chain[:-1])):
        raise Error("quantize must be the last step of an epilogue, and no activation can follow")
    return {"bias": arguments.flag("bias", bias), "activation": activation, "epilogue": chain}


def is_number(value: Any) -> bool:
    """Return whether a kernel's source can hold the value as a float."""
    return isinstance(value, Real) and abs(float(value)) <= _LARGEST


def _offered(accumulator: str) -> dict[str, functions.Function]:
    return ARITHMETIC | RESCALING if accumulator == "int32" else ARITHMETIC


def _link(given: Any, dtype: str) -> tuple[Any, ...]:
    function, *operands = given if isinstance(given, list | tuple) and given else [given]
    offered = _offered(ACCUMULATORS[dtype])
    wanted = functions.arity(arguments.one_of("epilogue step", function, offered)) - 1
    is_whole = len(operands) == wanted or (not operands and offered[function].defaults)
    kinds = (PER_TENSOR, PER_CHANNEL, PER_ELEMENT)
    if not is_whole or not all(
        e in kinds if isinstance(e, str) else is_number(e) for e in operands
    ):
        raise Error(
            f"the epilogue step {function} takes {wanted} of: a finite number, "
            f'"{PER_TENSOR}", "{PER_CHANNEL}" or "{PER_ELEMENT}"; not {given!r}'
        )
    return function, *(each if isinstance(each, str) else float(each) for each in operands)
