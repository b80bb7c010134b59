"""Giving a size to every dimension that an ONNX model leaves open."""

from collections.abc import Mapping, Sequence

from onnx import GraphProto, TensorShapeProto, ValueInfoProto

from autotune.errors import Error, unknown
from autotune.ops import arguments

_LARGEST_SIZE = 2**31 - 1


def fix_input_shapes(graph: GraphProto, given: Mapping[str, Sequence[int]]) -> None:
    """A size given for a named dimension holds wherever that name appears."""
    inputs = {each.name: each for each in graph.input if each.type.HasField("tensor_type")}
    for name in sorted(given.keys() - inputs.keys() - {""}):
        raise unknown("input", name, inputs)
    shapes = {name: shape for name, shape in given.items() if name}
    if "" in given:
        unsized = [name for name, each in inputs.items() if _is_open(each)]
        shapes = dict.fromkeys(unsized or inputs, given[""]) | shapes

    symbols: dict[str, int] = {}
    for name, shape in shapes.items():
        _set_shape(inputs[name], arguments.shape(name, shape), symbols)
    for value in (*graph.input, *graph.value_info, *graph.output):
        for dimension in value.type.tensor_type.shape.dim:
            if dimension.dim_param in symbols:
                dimension.dim_value = symbols[dimension.dim_param]
            elif dimension.dim_value < 0:  # how some exporters say "any"
                dimension.ClearField("dim_value")

    if still_open := [each for each in inputs.values() if _is_open(each)]:
        flags = " ".join(f"--input-shape {each.name}={_sizes(each)}" for each in still_open)
        raise Error(f"the model leaves sizes open; give them as numbers in {flags}")


def _set_shape(value: ValueInfoProto, shape: Sequence[int], symbols: dict[str, int]) -> None:
    tensor = value.type.tensor_type
    if max(shape) > _LARGEST_SIZE:
        raise Error(f"--input-shape takes sizes up to {_LARGEST_SIZE:,}, not {max(shape):,}")
    if not tensor.HasField("shape"):
        tensor.shape.dim.extend(TensorShapeProto.Dimension() for _ in shape)
    fits = len(shape) == len(tensor.shape.dim) and all(
        dimension.dim_value in (size, 0, -1)
        for dimension, size in zip(tensor.shape.dim, shape, strict=True)
    )
    if not fits:
        raise Error(
            f"{tuple(shape)} does not fit the input {value.name!r}; "
            f"it takes --input-shape {value.name}={_sizes(value)}"
        )
    for dimension, size in zip(tensor.shape.dim, shape, strict=True):
        if dimension.dim_param:
            symbols.setdefault(dimension.dim_param, size)
        dimension.dim_value = size


def _is_open(value: ValueInfoProto) -> bool:
    tensor = value.type.tensor_type
    return not tensor.HasField("shape") or any(each.dim_value < 1 for each in tensor.shape.dim)


def _sizes(value: ValueInfoProto) -> str:
    dimensions = value.type.tensor_type.shape.dim
    words = [d.dim_value if d.dim_value > 0 else d.dim_param or "SIZE" for d in dimensions]
    return ",".join(map(str, words)) or "SIZES"
