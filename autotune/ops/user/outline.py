"""An outline is what a log holds of a user's kernel: its name, its inputs and its outputs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from autotune.ops import arguments
from autotune.tensor import Tensor


class Outline(NamedTuple):
    name: str
    inputs: tuple[Tensor | str, ...]  # a scalar is its dtype, with any value: "int32=1024"
    outputs: tuple[Tensor, ...]

    @staticmethod
    def of(described: Mapping[str, Any]) -> "Outline":
        """Read a workload's JSON, in which an in-place output is given as its input's position."""
        inputs = [each if isinstance(each, str) else _tensor(each) for each in described["inputs"]]
        outputs = [
            described["inputs"][each] if isinstance(each, int) else each
            for each in described.get("outputs") or [described["output"]]
        ]
        return Outline(str(described["name"]), tuple(inputs), tuple(map(_tensor, outputs)))

    @property
    def arrays(self) -> list[Tensor]:
        return [each for each in (*self.inputs, *self.outputs) if isinstance(each, Tensor)]

    def __str__(self) -> str:
        inputs, outputs = (", ".join(map(_spelled, each)) for each in (self.inputs, self.outputs))
        return f"{self.name}({inputs}) -> {outputs}"


def _tensor(described: Any) -> Tensor:
    shape, dtype = described
    return Tensor(arguments.shape("an array", shape), str(dtype))


def _spelled(parameter: Tensor | str) -> str:
    return parameter if isinstance(parameter, str) else f"{parameter.dtype}{list(parameter.shape)}"
