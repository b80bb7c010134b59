"""This module gives a size to each dynamic dimension of an ONNX model."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from autotune.errors import Error, unknown
from autotune.ops import arguments

# By input name. The name "" stands for every input that has a dynamic shape.
Shapes = Mapping[str, Sequence[int]]

_LARGEST_SIZE = 2**31 - 1


def fix_input_shapes(graph: ir.Graph, given: Shapes) -> bool:
    """Return whether any shape was dynamic. A named dimension gets its size wherever it appears."""
    inputs = {str(each.name): each for each in graph.inputs if isinstance(each.type, ir.TensorType)}
    if extra := given.keys() - inputs.keys() - {""}:
        raise unknown("input", min(extra), inputs)
    unsized = [name for name, each in inputs.items() if _is_dynamic(each)]
    shapes = {name: shape for name, shape in given.items() if name}
    if "" in given:
        shapes = dict.fromkeys(unsized or inputs, given[""]) | shapes

    symbols: dict[str, int] = {}
    for name, shape in shapes.items():
        _set_shape(inputs[name], arguments.shape(name, shape), symbols)
    for value in (*inputs.values(), *(each for node in graph for each in node.outputs)):
        if value.shape is not None:
            # Sizes stored beside dynamic inputs may be those of the exporter's example.
            is_suspect = unsized and value.producer() and value.shape.is_static()
            sizes = [symbols.get(str(size), size) for size in value.shape]
            value.shape = None if is_suspect else ir.Shape(sizes)

    if unfixed := [each for each in inputs.values() if _is_dynamic(each)]:
        flags = " ".join(f"--input-shape {each.name}={_sizes(each)}" for each in unfixed)
        raise Error(f"the model has dynamic shapes; give them as numbers in shapes=, or {flags}")
    return bool(unsized)


def _set_shape(value: ir.Value, shape: Sequence[int], symbols: dict[str, int]) -> None:
    if (largest := max(shape, default=0)) > _LARGEST_SIZE:
        raise Error(f"an input takes sizes up to {_LARGEST_SIZE:,}, not {largest:,}")
    declared = list(shape if value.shape is None else value.shape)
    pairs = list(zip(declared, shape, strict=False))
    if len(declared) != len(shape) or any(_is_fixed(old) and old != new for old, new in pairs):
        raise Error(
            f"{tuple(shape)} does not fit the input {value.name!r}, of shape ({_sizes(value)})"
        )
    for old, new in pairs:
        if isinstance(old, ir.SymbolicDim) and old.value:
            symbols.setdefault(str(old), new)
    value.shape = ir.Shape(shape)


def _is_fixed(size: object) -> bool:
    return isinstance(size, int) and size > 0  # some exporters say "any" with -1 or 0


def _is_dynamic(value: ir.Value) -> bool:
    return value.shape is None or not all(map(_is_fixed, value.shape))


def _sizes(value: ir.Value) -> str:
    words = [s if _is_fixed(s) else getattr(s, "value", None) or "SIZE" for s in value.shape or []]
    return ",".join(map(str, words)) or "SIZES"
