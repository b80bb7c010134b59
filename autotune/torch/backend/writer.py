"""A writer appends nodes to an ONNX graph."""

import math
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from autotune.errors import Error
from autotune.extent import Extent, NeedsSize, Sizes, at, is_at_least, is_symbolic
from autotune.graph.dimensions import as_onnx, from_onnx
from autotune.graph.reading import constant_value
from autotune.tensor import Array
from autotune.torch.backend.recording import Layout

_OPSET = 23


def held_as(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype that stands for this one in a schedule. See `autocast`."""
    return torch.float32 if dtype == torch.bfloat16 else dtype


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(str(held_as(dtype)).removeprefix("torch."))


def shape_of(value: ir.Value) -> tuple[int, ...]:
    """Shapes are known for an operator's arguments, and after `reshape` and `permute`."""
    shape = None if value.shape is None else from_onnx(value.shape)
    assert shape is not None
    return shape


class Writer:
    # These describe the operator that is being translated. `operand` is its first input.
    name = kind = ""
    result: Layout
    operand: Layout

    def __init__(self, example: Sizes) -> None:
        self.example = example
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": _OPSET})
        self._names = (f"v{number}" for number in count())

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """A number becomes a constant of the result's type, and a list one of whole numbers."""
        if is_symbolic(attributes):
            raise NeedsSize(f"a {kind} needs numbers in {attributes}")
        values = [self._operand(each) for each in inputs]
        # A file's attributes are float32, and a layer must have the same key as it has from a file.
        attributes |= {n: float(np.float32(x)) for n, x in attributes.items() if type(x) is float}
        output = ir.Value(name=next(self._names))
        domain, _, kind = kind.rpartition(".")
        node = ir.node(kind, values, attributes, domain=domain, outputs=[output], name=self.name)
        self.graph.append(node)
        return output

    def constant(self, array: Array) -> ir.Value:
        value = constant_value(array)
        value.name = next(self._names)
        return value

    def whole_numbers(self, given: int | Sequence[int]) -> ir.Value:
        """Return an int64 scalar or list. Extents are held as the graph's passes hold them."""
        listed, shape = (given, [len(given)]) if isinstance(given, Sequence) else ([given], [])
        if not is_symbolic(listed):
            return self.constant(np.array(given, np.int64))
        value = ir.Value(name=next(self._names), type=ir.TensorType(ir.DataType.INT64))
        value.meta["extents"] = np.fromiter(listed, object).reshape(shape)
        return self.shaped(value, shape)

    def is_at_least(self, extent: int, least: int) -> bool:
        """Answer for the example, and make the schedule serve only sizes with the same answer."""
        holds = at(extent - least, self.example) >= 0
        self.require(extent - least if holds else least - 1 - extent)
        return holds

    def require(self, margin: int) -> None:
        """Make the schedule serve only the sizes at which this is not negative."""
        if not is_at_least(margin, 0):
            reason = f"{self.kind}: it needs {margin!r} to be at least 0"
            self.graph.meta.setdefault("conditions", {}).setdefault(margin, reason)

    def cast(self, given: Any, dtype: torch.dtype | None = None) -> ir.Value:
        """Convert a value or a number to `dtype`, which by default is the result's."""
        wanted = numpy_dtype(dtype or self.result.dtype)
        if isinstance(given, Extent):
            given = self.whole_numbers(given)
        if not isinstance(given, ir.Value):
            is_large = wanted.kind == "f" and float(np.finfo(wanted).max) < abs(given) < math.inf
            if is_large or isinstance(given, complex):
                raise Error(f"{given} does not fit in {wanted}")
            return self.constant(np.array(given).astype(wanted))
        if given.dtype in (None, onnx_type := ir.DataType.from_numpy(wanted)):
            return given
        result = self.op("Cast", given, to=int(onnx_type))
        result.shape, result.dtype = given.shape, onnx_type
        return result

    def reshape(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        """Reshapes that undo each other vanish, so that passes find their patterns."""
        value = self.unreshaped(value)
        if value.shape is not None and shape_of(value) == tuple(shape):
            return value
        return self.shaped(self.op("Reshape", value, shape), shape)

    def unreshaped(self, value: ir.Value) -> ir.Value:
        node = value.producer()
        source = node.inputs[0] if node is not None and node.op_type == "Reshape" else None
        return value if source is None else source

    def permute(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        shape = shape_of(value)
        if (order := [axis % len(shape) for axis in order]) == sorted(order):
            return value
        return self.shaped(self.op("Transpose", value, perm=order), [shape[a] for a in order])

    def expand(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        if value.shape is not None and shape_of(value) == tuple(shape):
            return value
        return self.shaped(self.op("Expand", value, shape), shape)

    def shaped(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        value.shape = as_onnx(shape)
        return value

    def typed(self, value: ir.Value, layout: Layout) -> ir.Value:
        value.dtype = ir.DataType.from_numpy(numpy_dtype(layout.dtype))
        return self.shaped(value, layout.shape)

    def empty(self, layout: Layout) -> ir.Value:
        shape = at(layout.shape, self.example)  # Only a `cat` reads it, and leaves it out.
        return self.constant(np.empty(shape, numpy_dtype(layout.dtype)))

    def input(self, layout: Layout) -> ir.Value:
        value = self.typed(ir.Value(name=next(self._names)), layout)
        self.graph.inputs.append(self.shaped(value, [layout.shape[a] for a in layout.order]))
        return self.typed(self.permute(value, np.argsort(layout.order).tolist()), layout)

    def output(self, value: ir.Value, layout: Layout) -> None:
        self.graph.outputs.append(self.op("Identity", self.permute(value, layout.order)))

    def _operand(self, given: Any) -> ir.Value | None:
        if given is None or isinstance(given, ir.Value):
            return given
        if isinstance(given, Sequence):
            return self.whole_numbers(given)
        return self.cast(given)
