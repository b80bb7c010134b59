"""`Function` is the workload of one call of a Python function that has knobs."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from autotune.errors import Error
from autotune.ops.workload import Workload
from autotune.space import Config
from autotune.tensor import Array, Tensor

HOST = "python:0"  # This is the device of a function that takes no GPU array.

Plain = bool | int | float | str | None


class Signature(NamedTuple):
    """A signature is all that a log holds of a function, and so is the key of its records."""

    name: str
    arguments: tuple[tuple[str, Tensor | Plain], ...]
    knobs: tuple[str, ...]  # Their names tell apart two functions that are called the same.

    @staticmethod
    def of(described: Mapping[str, Any]) -> "Signature":
        arguments = tuple((str(name), _argument(value)) for name, value in described["arguments"])
        return Signature(str(described["name"]), arguments, tuple(map(str, described["knobs"])))

    def to_json(self) -> dict[str, Any]:
        arguments = [
            [name, [list(value.shape), value.dtype] if isinstance(value, Tensor) else value]
            for name, value in self.arguments
        ]
        return {"name": self.name, "arguments": arguments, "knobs": sorted(self.knobs)}

    @property
    def family(self) -> str:
        """Calls of one family differ only in their `sizes`."""
        kinds = [
            (len(value.shape), value.dtype) if isinstance(value, Tensor) else value
            for _, value in self.arguments
            if type(value) not in (int, float)
        ]
        return f"function {self.name} {sorted(self.knobs)} {kinds}"

    @property
    def sizes(self) -> list[float]:
        """Return the lengths of all axes, and the magnitudes of the numbers."""
        values: list[Any] = [value for _, value in self.arguments]
        parts = [each.shape if isinstance(each, Tensor) else [each] for each in values]
        return [abs(each) for part in parts for each in part if type(each) in (int, float)]

    def __str__(self) -> str:
        listed = (
            f"{name}={f'{value.dtype}{list(value.shape)}' if isinstance(value, Tensor) else value}"
            for name, value in self.arguments
        )
        return f"{self.name}({', '.join(listed)})"


@dataclass(frozen=True)
class Call:
    """A trial runs `function(*args, **kwargs, **config)` on copies of these arguments."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    reference: Callable[..., Any] | None = None  # It takes the same arguments, and no knob.
    tolerance: float | Mapping[str, float] | None = None  # A dict has one for each argument.
    timer: Callable[[Callable[[], Any], Config], float] | None = None
    # A log holds a name for a value such as a dtype. This maps a knob and that name to the value.
    named: Mapping[tuple[str, Any], Any] = field(default_factory=dict)

    def values(self, config: Config) -> Config:
        """Return a config as the function takes it."""
        return {knob: self.named.get((knob, value), value) for knob, value in config.items()}


@dataclass(frozen=True, repr=False)
class Function(Workload):
    op = "function"
    is_symbolic = False

    outline: Signature
    knobs: tuple[tuple[str, tuple[Any, ...]], ...]  # Each value is plain, or a tuple of such.
    code: str  # This digest is not in the key. When it changes, the records go stale.
    call: Call = field(compare=False)
    device: str = HOST  # Its arrays are here, as in "cuda:1".
    operations: int = 0
    restrict: Callable[[Config], bool] | None = field(default=None, compare=False)
    # This config is used when there are no records. It defaults to each knob's first value.
    first: Config | None = field(default=None, compare=False)
    loaded_from: str | None = field(default=None, compare=False)  # FILE.py:NAME

    @property
    def name(self) -> str:
        return self.outline.name

    @property
    def inputs(self) -> dict[str, Tensor]:
        return {name: each for name, each in self.outline.arguments if isinstance(each, Tensor)}

    @property
    def output(self) -> Tensor:
        return Tensor((0,), "uint8")  # Only a call would tell.

    @property
    def flops(self) -> int:
        return self.operations

    @property
    def bytes(self) -> int:
        """Count the arrays that it takes, as far as NumPy knows their dtypes."""
        known = {*np.sctypeDict, "bfloat16"}
        return sum(each.nbytes for each in self.inputs.values() if each.dtype in known)

    @property
    def buffer_sizes(self) -> list[int]:
        return [0]  # Its arrays exist already.

    def reference(self, *arrays: Array) -> Array:
        raise Error(f"{self} is a Python function, whose reference runs only in its trials")

    def _described(self, even_if_default: Collection[str]) -> dict[str, Any]:
        return {"operator": self.op, **self.outline.to_json()}

    def __repr__(self) -> str:
        return str(self.outline)


def as_config(logged: Mapping[str, Any]) -> Config:
    """Return a function's config from its JSON, where tuples have become lists."""
    return {name: _tuples(value) for name, value in logged.items()}


def _tuples(value: Any) -> Any:
    if isinstance(value, dict):
        raise TypeError(f"a knob cannot be {value!r}")
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _argument(described: Any) -> Tensor | Plain:
    if isinstance(described, list):
        shape, dtype = described
        if all(type(length) is int and length >= 0 for length in shape):
            return Tensor(tuple(shape), str(dtype))
    elif isinstance(described, Plain) and (
        type(described) is not float or math.isfinite(described)
    ):
        return described
    raise ValueError(f"an argument cannot be {described!r}")
