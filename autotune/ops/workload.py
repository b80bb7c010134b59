"""What every workload knows about itself."""

import json
from abc import ABC, abstractmethod
from dataclasses import MISSING, dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from autotune.tensor import Array, Tensor


@dataclass(frozen=True, repr=False)
class Workload(ABC):
    """An operator with its shapes and attributes. The fields are its function's arguments."""

    op: ClassVar[str]

    @property
    @abstractmethod
    def inputs(self) -> dict[str, Tensor]:
        """The arrays of a call, in order."""

    @property
    @abstractmethod
    def output(self) -> Tensor: ...

    @property
    @abstractmethod
    def flops(self) -> int:
        """Operations by the textbook method, a multiply-add counting as two."""

    @abstractmethod
    def reference(self, *arrays: Array) -> Array:
        """The right answer by NumPy, floats in float64."""

    @property
    def bytes(self) -> int:
        """The least memory traffic: each input read once and the output written once."""
        return sum(tensor.nbytes for tensor in (*self.inputs.values(), self.output))

    @property
    def tolerance(self) -> float:
        """The largest error allowed, as a share of the reference's largest magnitude."""
        return 1e-2 if self.output.dtype == "float16" else 1e-4

    def make_inputs(self, random: np.random.Generator) -> list[Array]:
        return [random_array(tensor, random) for tensor in self.inputs.values()]

    def bare(self) -> Self:
        """The part that is tuned: the operator without its epilogue."""
        return self

    def to_json(self) -> dict[str, Any]:
        arguments = {field.name: getattr(self, field.name) for field in fields(self)}
        return {"operator": self.op, **json.loads(json.dumps(arguments))}

    @cached_property
    def key(self) -> str:
        """Equal for workloads that share their records."""
        return json.dumps(self.bare().to_json(), sort_keys=True)

    def __repr__(self) -> str:
        """The Python expression that makes this workload."""
        arguments = [
            repr(value) if field.default is MISSING else f"{field.name}={value!r}"
            for field in sorted(fields(self), key=lambda field: field.kw_only is True)
            if (value := getattr(self, field.name)) != field.default
        ]
        return f"ops.{self.op}({', '.join(arguments)})"


@dataclass(frozen=True, repr=False, kw_only=True)
class Fusable(Workload):
    """A workload that can add a bias and apply an activation before it stores."""

    bias: bool = False
    activation: str | None = None

    def bare(self) -> Self:
        return replace(self, bias=False, activation=None)

    def _activated(self, result: Array) -> Array:
        return np.maximum(result, 0) if self.activation == "relu" else result


def random_array(tensor: Tensor, random: np.random.Generator) -> Array:
    if np.dtype(tensor.dtype).kind == "f":
        return random.standard_normal(tensor.shape, np.float32).astype(tensor.dtype, copy=False)
    return random.integers(-100, 100, tensor.shape, np.int8).astype(tensor.dtype)
