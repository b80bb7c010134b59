"""A writer appends nodes to an ONNX graph."""

import math
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from autotune.errors import Error
from autotune.graph.reading import constant_value
from autotune.tensor import Array
from autotune.torch.backend.recording import Layout

_OPSET = 23


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(str(dtype).removeprefix("torch."))


def shape_of(value: ir.Value) -> tuple[int, ...]:
    """Shapes are known for an operator's arguments, and after `reshape` and `permute`."""
    assert value.shape is not None
    return value.shape.numpy()


class Writer:
    # These describe the operator that is being translated. `operand` is its first input.
    name = kind = ""
    result: Layout
    operand: Layout

    def __init__(self) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": _OPSET})
        self._names = (f"v{number}" for number in count())

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """A number becomes a constant of the result's type, and a list one of whole numbers."""
        values = [self._operand(each) for each in inputs]
        # A file's attributes are float32, and a layer must have the same key as it has from a file.
        attributes |= {n: float(np.float32(x)) for n, x in attributes.items() if type(x) is float}
        output = ir.Value(name=next(self._names))
        self.graph.append(ir.node(kind, values, attributes, outputs=[output], name=self.name))
        return output

    def constant(self, array: Array) -> ir.Value:
        value = constant_value(array)
        value.name = next(self._names)
        return value

    def cast(self, given: Any, dtype: torch.dtype | None = None) -> ir.Value:
        """Convert a value or a number to `dtype`, which by default is the result's."""
        wanted = numpy_dtype(dtype or self.result.dtype)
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
        value.shape = ir.Shape(shape)
        return value

    def typed(self, value: ir.Value, layout: Layout) -> ir.Value:
        value.dtype = ir.DataType.from_numpy(numpy_dtype(layout.dtype))
        return self.shaped(value, layout.shape)

    def empty(self, layout: Layout) -> ir.Value:
        return self.constant(np.empty(layout.shape, numpy_dtype(layout.dtype)))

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
            return self.constant(np.array(given, np.int64))
        return self.cast(given)
