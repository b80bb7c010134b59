"""These nodes choose elements by their places, or find those places.

Each gather and scatter is lowered to a `take`, whose indices are checked at run time.
"""

import math
from collections.abc import Sequence

import numpy as np

from autotune.errors import Error
from autotune.extent import is_at_least, is_symbolic
from autotune.graph.builder import Builder
from autotune.graph.node import Node
from autotune.graph.nodes import lowers, symbolic_shapes
from autotune.graph.nodes.elementwise import cast
from autotune.ops.sampling import grid_sample
from autotune.ops.selection import top_k
from autotune.tensor import Shape
from autotune.view import View, same_size


@lowers("Gather")
def _gather(b: Builder, node: Node, x: View, indices: View) -> View:
    axis = node.attribute("axis", 0)
    known, length = b.known(indices), x.shape[axis]
    index = known.item() if known is not None and known.size == 1 else None
    if index is not None and not is_at_least(max(index, -index - 1), length):
        node.assume_at_least(length, max(index + 1, -index))
        taken = x.narrowed(axis, index if index >= 0 else length + index, 1)
    else:
        taken = b.take(x, axis, b.reshape(cast(b, indices, "int64"), (indices.size, 1)))
    return b.reshape(taken, node.result().shape)


@lowers("GatherElements", "GatherND")
def _gather_by_coordinates(b: Builder, node: Node, x: View, indices: View) -> View:
    rows, places = _addressed(b, node, x, indices)
    return b.reshape(b.take(rows, 0, b.reshape(places, (places.size, 1))), node.result().shape)


@lowers("Scatter", "ScatterElements", "ScatterND")
def _scatter(b: Builder, node: Node, x: View, indices: View, updates: View) -> View:
    """Only constant indices are supported, with which exporters write an assignment to a slice."""
    if node.attribute("reduction", "none") != "none":
        raise Error("it has a reduction")
    rows, places = _addressed(b, node, x, indices)
    if (written := b.known(places)) is None:
        raise Error("its indices must be constant")
    count, width = rows.shape
    if written.max() >= count:
        raise Error("an index is out of range")
    sources = np.arange(count, dtype=np.int64)
    sources[written.ravel()] = count + np.arange(written.size)
    both = b.concat([rows, b.reshape(updates, (written.size, width))], 0)
    return b.reshape(b.take(both, 0, b.constant(sources[:, None])), x.shape)


@lowers("TopK")
def _top_k(b: Builder, node: Node, x: View, *_: View) -> list[View]:
    """The results are sorted, whether or not the node asks for that."""
    axis, k = node.axis(node.attribute("axis", -1)), _k(node)
    order = [*(each for each in x.order if each != axis), axis]
    *others, length = (laid := x.permuted(order)).shape
    if is_symbolic(length, k):
        node.assume_at_least(length, k)
    rows = b.dense(b.reshape(laid, (math.prod(others), length)))
    dtype = "float32" if x.tensor.is_float else "int64" if x.dtype == "int64" else "int32"
    workload = top_k(rows.shape, k, largest=node.attribute("largest", 1), dtype=dtype)
    indices = places = b.call(workload, cast(b, rows, dtype))
    if rows.shape[0] != 1:
        starts = b.arange(rows.shape[0], step=length)
        places = b.apply("add", indices, b.reshape(starts, (starts.size, 1)))
    values = b.take(b.reshape(rows, (rows.size,)), 0, b.reshape(places, (places.size, 1)))
    return [b.reshape(each, (*others, k)).unpermuted(order) for each in (values, indices)]


@symbolic_shapes("TopK")
def _top_k_shape(node: Node) -> Shape:
    shape, axis = node.tensor(0).shape, node.axis(node.attribute("axis", -1))
    return *shape[:axis], _k(node), *shape[axis + 1 :]


def _k(node: Node) -> int:
    if len(numbers := node.numbers(1, "k")) != 1:
        raise Error("its k must be one number")
    return numbers[0]  # type: ignore[no-any-return]


@lowers("GridSample")
def _grid_sample(b: Builder, node: Node, x: View, grid: View) -> View:
    if x.rank < 3 or grid.rank != x.rank:
        raise Error(f"a grid of shape {grid.shape} does not suit data of shape {x.shape}")
    order, (batch, *points, coordinates) = [0, *range(2, x.rank), 1], grid.shape
    same_size(batch, x.shape[0])
    same_size(coordinates, len(points))
    workload = grid_sample(
        x.permuted(order).shape,
        math.prod(points),
        mode=node.attribute("mode", "linear").removeprefix("bi"),
        padding=node.attribute("padding_mode", "zeros"),
        align_corners=node.attribute("align_corners", 0),
        dtype=x.dtype,
    )
    result = b.call(workload, x.permuted(order), cast(b, grid, "float32"))
    return b.reshape(result, (batch, *points, x.shape[1])).unpermuted(order)


def _addressed(b: Builder, node: Node, x: View, indices: View) -> tuple[View, View]:
    """Return `x` as a matrix, and the row that each index names."""
    indices = cast(b, indices, "int64")
    if not node.kind.endswith("ND"):
        coordinates = _own_places(b, indices.shape)
        coordinates[node.attribute("axis", 0)] = indices
    else:
        *shape, count = indices.shape
        coordinates = _own_places(b, shape)[: node.attribute("batch_dims", 0)]
        coordinates += [b.reshape(indices.sliced(-1, range(n, n + 1)), shape) for n in range(count)]
    lengths = x.shape[: len(coordinates)]
    rows = b.reshape(x, (math.prod(lengths), x.size // math.prod(lengths)))
    return rows, _flattened(b, coordinates, lengths)


def _own_places(b: Builder, shape: Sequence[int]) -> list[View]:
    return [b.places(shape, axis) for axis in range(len(shape))]


def _flattened(b: Builder, coordinates: list[View], lengths: Shape) -> View:
    """Return row-major positions. If any coordinate is out of range, the position is too."""
    flat, is_inside = b.constant(np.zeros((), np.int64)), b.constant(np.array(True))
    for given, length in zip(coordinates, lengths, strict=True):
        is_negative = b.apply("less", given, 0, dtype="bool")
        place = b.apply("where", is_negative, b.apply("add", given, length), given)
        bounded = b.apply("min", b.apply("max", place, 0), length - 1)
        is_inside = b.apply("and", is_inside, b.apply("equal", place, bounded, dtype="bool"))
        flat = b.apply("add", b.apply("mul", flat, length), bounded)
    return b.apply("where", is_inside, flat, math.prod(lengths))
