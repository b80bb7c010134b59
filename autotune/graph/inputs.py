"""This module gives a number or a symbol to each dynamic dimension of an ONNX model."""

import keyword
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from autotune.errors import Error
from autotune.extent import is_symbolic, symbol
from autotune.graph.dimensions import as_onnx
from autotune.ops import arguments
from autotune.runtime.signature import Signature, spelled

# By input name. The name "" stands for every input that has a dynamic shape.
Shapes = Mapping[str, Sequence[int]]

_ANONYMOUS = (None, "", "?", "None")  # Dimensions with these names need not be equal.
_MOST_SWITCHES = 3  # Each doubles the number of schedules.


def signature_of(graph: ir.Graph) -> Signature:
    """Each dimension that has a name becomes a symbol of that name, as far as C allows it."""
    inputs, defaults = _tensor_inputs(graph), _defaults(graph)
    symbols = _symbols(inputs | defaults)

    def shape_of(name: str, value: ir.Value) -> Any:
        sizes = enumerate(value.shape or ())
        shape = tuple(symbols.get(_key(name, axis, size), size) for axis, size in sizes)
        return None if value.shape is None else shape

    return Signature(
        {name: shape_of(name, value) for name, value in inputs.items()},
        {name: v.dtype.numpy().name for name, v in (inputs | defaults).items() if v.dtype},
        _switches(graph),
        {name: shape_of(name, value) for name, value in defaults.items()},
    )


def fix_inputs(graph: ir.Graph, given: Shapes, switches: Mapping[str, bool]) -> None:
    """Set the inputs' shapes, and the values of switches. Only a given shape may be symbolic.

    An input that has an initializer loses it, if its shape is given.
    """
    for name, value in _defaults(graph).items():
        if name in given:
            graph.initializers.pop(name).const_value = None
            graph.inputs.append(value)
    signature, inputs = signature_of(graph), _tensor_inputs(graph)
    shapes = signature.specialised(checked_shapes(given))
    if unfixed := {
        name: shape
        for name, shape in shapes.items()
        if shape is None or (name not in given and is_symbolic(shape))
    }:
        flags = " ".join(f"--input-shape {name}={spelled(each)}" for name, each in unfixed.items())
        raise Error(f"the model has dynamic shapes; give them as numbers in shapes=, or {flags}")

    sizes = signature.sizes({name: shape or () for name, shape in shapes.items()})
    named = {key: sizes[repr(each)] for key, each in _symbols(inputs).items()}
    for value in (each for node in graph for each in node.outputs if each.shape is not None):
        # Sizes stored beside dynamic inputs may be those of the exporter's example.
        is_suspect = signature.dynamic_inputs and value.shape.is_static()  # type: ignore[union-attr]
        stored = (named.get(str(n), n) for n in value.shape or ())
        value.shape = None if is_suspect else as_onnx(stored)
    for name, value in inputs.items():
        value.shape = as_onnx(shapes[name] or ())
    for name, is_on in switches.items():
        shape = shapes[name] or ()
        fixed = ir.Value(name=name, shape=as_onnx(shape), type=inputs[name].type)
        fixed.const_value = ir.tensor(np.full(shape, is_on))
        ir.convenience.replace_all_uses_with(inputs[name], fixed)


def checked_shapes(given: Shapes) -> dict[str, tuple[int, ...]]:
    return {n: arguments.integers(f"the shape of {n}", s, minimum=0) for n, s in given.items()}


def _tensor_inputs(graph: ir.Graph) -> dict[str, ir.Value]:
    return {str(each.name): each for each in graph.inputs if isinstance(each.type, ir.TensorType)}


def _defaults(graph: ir.Graph) -> dict[str, ir.Value]:
    listed = graph.meta.get("defaults", ())
    return {str(each.name): each for each in listed if each.const_value is not None}


def _key(name: str, axis: int, size: object) -> object:
    """Return what identifies a dimension: its name, or else its place."""
    if isinstance(size, int) and size > 0:  # Some exporters say "any" with -1 or 0.
        return None
    return (name, axis) if (text := getattr(size, "value", None)) in _ANONYMOUS else text


def _symbols(inputs: Mapping[str, ir.Value]) -> dict[object, int]:
    names: dict[object, str] = {}
    for name, value in inputs.items():
        for axis, size in enumerate(value.shape or ()):
            if (key := _key(name, axis, size)) is None or key in names:
                continue
            words = re.findall(r"[A-Za-z0-9]+", key if isinstance(key, str) else f"{name} {axis}")
            text = "_".join(words)[:48]
            text = text if text.isidentifier() else f"size_{text}"
            while keyword.iskeyword(text) or text in names.values():
                text += "_"
            names[key] = text
    return {key: symbol(text) for key, text in names.items()}


def _switches(graph: ir.Graph) -> tuple[str, ...]:
    """Return the inputs that are one boolean each, and that an If reads directly or nearly so."""
    conditions = [n.inputs[0] for n in graph.all_nodes() if n.op_type == "If" and n.inputs]
    found = set[ir.Value]()
    while conditions:
        if (value := conditions.pop()) is not None and value not in found:
            found.add(value)
            conditions += node.inputs if (node := value.producer()) is not None else []
    switches = [
        name
        for name, value in _tensor_inputs(graph).items()
        if value in found and value.dtype == ir.DataType.BOOL and value.shape is not None
        if all(size == 1 for size in value.shape)
    ]
    return tuple(switches[:_MOST_SWITCHES])
