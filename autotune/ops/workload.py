"""A workload says what to compute, and knows its tensors, its cost and its right answer."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import MISSING, dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from autotune.extent import as_json, is_symbolic
from autotune.tensor import Array, Tensor


@dataclass(frozen=True, repr=False)
class Workload(ABC):
    """A workload is an operator with its shapes and attributes, which are its fields."""

    op: ClassVar[str]
    # The fields that `to_json` gives even at their defaults. Benchmark series are named after
    # that text, so these never change, and a later field appears only where it is used.
    spelled_out: ClassVar[tuple[str, ...]] = ()

    @property
    @abstractmethod
    def inputs(self) -> dict[str, Tensor]:
        """A call takes these arrays, in this order."""

    @property
    @abstractmethod
    def output(self) -> Tensor: ...

    @property
    def outputs(self) -> dict[str, Tensor]:
        """A user's kernel may have several, and one that is also an input is changed in place."""
        return {"out": self.output}

    @property
    def scalars(self) -> Collection[str]:
        """These inputs are passed by value."""
        return ()

    @property
    @abstractmethod
    def flops(self) -> int:
        """Count the operations of the textbook method. A multiply-add counts as two."""

    @abstractmethod
    def reference(self, *arrays: Array) -> Array:
        """Compute the right answer with NumPy, with floats in float64."""

    @property
    def bytes(self) -> int:
        """This is the least memory traffic: each input is read once, and each output written."""
        return sum(each.nbytes for each in (*self.inputs.values(), *self.outputs.values()))

    @property
    def buffer_sizes(self) -> list[int]:
        return [tensor.nbytes for tensor in (self.inputs | self.outputs).values()]

    @property
    def tolerance(self) -> float:
        """This is the largest error allowed, as a share of the reference's largest magnitude."""
        return default_tolerance(self.output)

    @property
    def tolerances(self) -> dict[str, float]:
        return {"out": self.tolerance}

    @property
    def accumulator(self) -> str:
        """The workload adds up its products in this dtype."""
        return "float32"

    def make_inputs(self, random: np.random.Generator) -> list[Array]:
        return [random_array(tensor, random) for tensor in self.inputs.values()]

    @property
    def dispatch_size(self) -> int:
        """Where a step holds several kernels, a call chooses among them by this extent."""
        return self.output.size

    @cached_property
    def is_symbolic(self) -> bool:
        return is_symbolic(self)

    @property
    def computed_as(self) -> "Workload":
        """Templates see this workload: itself, or another that does the same to the same bytes."""
        return self

    def without_epilogue(self) -> Self:
        return self

    def canonical(self) -> "Workload":
        """Return the workload that is tuned and logged in place of this one.

        It keeps only what can change the best config: no epilogue, literal or buffer offset. Both
        must have the same templates and knobs, since they share their records.
        """
        return self.without_epilogue()

    def to_json(self) -> dict[str, Any]:
        return self._described(self.spelled_out)

    @cached_property
    def key(self) -> str:
        """Workloads that share their records have the same key.

        A log holds a record's workload and not its key, so an old record gets today's key when it
        is read. Defaults are left out, so that a new keyword changes no key.
        """
        return json.dumps(self.canonical()._described(()), sort_keys=True)

    @property
    def former_keys(self) -> list[str]:
        """Records under these keys also serve the workload, since an earlier release used them."""
        return []

    def _described(self, even_if_default: Collection[str]) -> dict[str, Any]:
        """A field's metadata may give its "keyword", and a function that makes its "json"."""
        arguments = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name in even_if_default or value != field.default:
                spell = field.metadata.get("json")
                keyword = field.metadata.get("keyword", field.name)
                arguments[keyword] = spell(value) if spell else value
        return {"operator": self.op, **json.loads(json.dumps(arguments, default=as_json))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A saved model may hold what an earlier release had cached, such as its key."""
        vars(self).update({each.name: state.get(each.name, each.default) for each in fields(self)})

    def __repr__(self) -> str:
        """Return the Python expression that makes this workload."""
        arguments = [
            repr(value)
            if field.default is MISSING and not field.kw_only
            else f"{field.metadata.get('keyword', field.name)}={value!r}"
            for field in sorted(fields(self), key=lambda field: field.kw_only is True)
            if (value := getattr(self, field.name)) != field.default
        ]
        return f"ops.{self.op}({', '.join(arguments)})"


def default_tolerance(output: Tensor) -> float:
    return 1e-2 if output.dtype in ("float16", "bfloat16") else 1e-4


def random_array(tensor: Tensor, random: np.random.Generator) -> Array:
    if tensor.is_float:
        return random.standard_normal(tensor.shape, np.float32).astype(tensor.dtype, copy=False)
    if tensor.dtype == "int8":  # whose extremes would show a sum that saturates
        return random.integers(-128, 128, tensor.shape, np.int8)
    return random.integers(-100, 100, tensor.shape, np.int8).astype(tensor.dtype)
