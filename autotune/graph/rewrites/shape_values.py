"""This module follows sizes through the small integer tensors that exporters compute from Shape.

Such a tensor is held as an array of extents, so that a Reshape or a Range that reads it has a
symbolic shape. Only a node that reads it as data makes the kernels compute it.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from autotune.extent import Extent, NeedsSize, is_symbolic, maximum, minimum
from autotune.graph.dimensions import require_short
from autotune.graph.node import Node, extents_of, tensor_of
from autotune.graph.nodes.movement import slices
from autotune.tensor import Array

_MOST_ELEMENTS = 64
_DTYPES = ("int64", "int32", "bool")
_RESHAPES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")


def computed_sizes(node: Node) -> Array | None:
    """Return the node's result as an array of extents, if it follows from sizes and constants."""
    result = tensor_of(node.outputs[0])
    if len(node.outputs) > 1 or not result or is_symbolic(result) or result.dtype not in _DTYPES:
        return None
    if node.kind in ("Shape", "Size"):
        if not (data := tensor_of(node.input(0))) or not node.is_symbolic:
            return None
        start, end = node.attribute("start"), node.attribute("end")
        return _array([data.size] if node.kind == "Size" else data.shape[start:end], result.shape)
    given = [value for value in node.inputs if value is not None]
    if result.size > _MOST_ELEMENTS or not any("extents" in value.meta for value in given):
        return None
    tensors = [tensor_of(value) for value in given]
    if not all(t and t.dtype in _DTYPES and not is_symbolic(t) for t in tensors):
        return None
    inputs = [each for each in map(extents_of, given) if each is not None]
    try:
        values = _computed(node, inputs) if len(inputs) == len(given) else None
    except (NeedsSize, IndexError, ZeroDivisionError):  # It is then left to the kernels.
        return None
    if values is None:
        return None
    require_short(sizes := np.ravel(np.array(values, object)))
    return _array(sizes, result.shape)


def _computed(node: Node, inputs: list[Array]) -> Any:
    x, axis = inputs[0], node.attribute("axis", 0)
    if node.kind in _RESHAPES or (node.kind == "Cast" and node.result().dtype != "bool"):
        return x
    match node.kind:
        case "Gather":
            return np.take(x, inputs[1].astype(np.int64), axis)
        case "Concat":
            return np.concatenate(inputs, axis)
        case "Expand":
            return np.broadcast_to(x, node.result().shape)
        case "Transpose":
            return x.transpose(node.attribute("perm"))
        case "Slice":
            for axis, start, length, step in slices(node):
                x = np.take(x, [operator.index(start) + n * step for n in range(length)], axis)
            return x
        case "ReduceProd" if node.result().size == 1 and not node.attribute("noop_with_empty_axes"):
            return math.prod(x.flat)
    if (function := _elementwise(node)) is None:
        return None
    return np.frompyfunc(function, len(inputs), 1)(*inputs)


def _elementwise(node: Node) -> Callable[..., Any] | None:
    def quotient(a: int, b: int) -> int:
        """ONNX rounds towards zero, which is the floor where neither is negative."""
        if not is_symbolic(a, b):
            return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
        node.assume_at_least(a, 0)
        node.assume_at_least(b, 0 if isinstance(b, Extent) else 1)
        return a // b

    def remainder(a: int, b: int) -> int:
        if not node.attribute("fmod"):
            if isinstance(b, Extent):  # An extent is divided only by what is not negative.
                node.assume_at_least(b, 0)
            return a % b
        return a - quotient(a, b) * b

    def equal(a: int, b: int) -> bool:
        """Exporters compare a size with -1, to see whether it was left open."""
        if isinstance(a, Extent) and not isinstance(b, Extent) and b < 0:
            node.assume_at_least(a, 0)
            return False
        return a == b or not (a < b or a > b)

    functions: dict[str, Callable[..., Any]] = {
        **{"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": quotient},
        **{"Neg": operator.neg, "Abs": abs, "Min": minimum, "Max": maximum, "Equal": equal},
        **{"Less": operator.lt, "LessOrEqual": operator.le},
        **{"Greater": operator.gt, "GreaterOrEqual": operator.ge},
        "Mod": remainder,
        "Where": lambda condition, a, b: a if condition else b,
    }
    return functions.get(node.kind)


def _array(values: Any, shape: tuple[int, ...]) -> Array:
    return np.fromiter(values, object).reshape(shape)
