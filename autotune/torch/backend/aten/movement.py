"""These functions translate the operators that only move values."""

import math
import operator
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from onnx_ir import DataType, Value

from autotune.errors import Error
from autotune.extent import at, is_symbolic, maximum
from autotune.graph.builder import Builder
from autotune.graph.node import Node
from autotune.graph.nodes import lowers
from autotune.graph.reading import constant
from autotune.torch.backend.aten import translates
from autotune.torch.backend.writer import Writer, numpy_dtype, shape_of
from autotune.view import View

_PAD_MODES = {
    f"{name}_pad{rank}d": mode
    for name, mode in (("reflection", "reflect"), ("replication", "edge"))
    for rank in (1, 2, 3)
}


@translates("_unsafe_view", "squeeze", "unsqueeze", "alias", "detach")
def _reshape(w: Writer, x: Value, sizes_or_axes: Any = None) -> Value:
    return w.reshape(x, w.result.shape)


@translates("view")
def _view(w: Writer, x: Value, size: Any) -> Value:
    if isinstance(size, torch.dtype):
        raise Error("it reads one type's bits as another's")
    return w.reshape(x, w.result.shape)


@translates("as_strided")
def _as_strided(w: Writer, x: Value, size: list[int], strides: list[int], offset: Any) -> Value:
    """Pooling a channels-last image to one pixel restates the strides of the axes of length 1."""
    steps = zip(size, strides, w.operand.strides, strict=False)
    if (
        offset is not None
        or shape_of(x) != tuple(size)
        or any(n != 1 and a != b for n, a, b in steps)
    ):
        raise Error("there is no kernel for it")
    return x


@translates("permute")
def _permute(w: Writer, x: Value, order: list[int]) -> Value:
    return w.permute(x, order)


@translates("t", "transpose")
def transpose(w: Writer, x: Value, first: int = 0, second: int = -1) -> Value:
    if order := list(range(len(shape_of(x)))):
        order[first], order[second] = order[second], order[first]
    return w.permute(x, order)


@translates("expand")
def _expand(w: Writer, x: Value, sizes: Any, *, implicit: bool) -> Value:
    return w.expand(x, w.result.shape)


def _narrowed(w: Writer, x: Value, axis: int, start: int, length: int, step: int = 1) -> Value:
    shape, end = list(shape_of(x)), start + (length - 1) * step + 1
    if (whole := shape[axis]) == length:
        return x
    shape[axis] = length
    if not is_symbolic(whole, start, length, step):
        return w.shaped(w.op("Slice", x, [start], [max(end, start)], [axis], [step]), shape)
    for margin in start, length, whole - end:
        w.require(margin)
    result = w.op("autotune.Narrow", x, [axis, start, length, operator.index(step)])
    result.dtype = x.dtype or DataType.from_numpy(numpy_dtype(w.result.dtype))
    return w.shaped(result, shape)


@lowers("autotune.Narrow")
def _narrow(b: Builder, node: Node, x: View, _: View) -> View:
    """A Slice would clamp its bounds, and so write its length in another way than PyTorch does."""
    return x.narrowed(*node.numbers(1))


def _start(w: Writer, x: Value, axis: int, index: int | None) -> int:
    """Return where a slice starts, if it is not empty."""
    index = index or 0
    return index if w.is_at_least(index, 0) else maximum(shape_of(x)[axis] + index, 0)


@translates("slice")
def _slice(w: Writer, x: Value, axis: int, start: Any, end: Any, step: int = 1) -> Value:
    return _narrowed(w, x, axis, _start(w, x, axis, start), w.result.shape[axis], step)


@translates("select")
def _select(w: Writer, x: Value, axis: int, place: int) -> Value:
    return w.reshape(_narrowed(w, x, axis, _start(w, x, axis, place), 1), w.result.shape)


@translates("unbind")
def _unbind(w: Writer, x: Value, axis: int) -> list[Value]:
    return [_select(w, x, axis, place) for place in range(shape_of(x)[axis])]


@translates("split", "split_with_sizes")
def split(w: Writer, x: Value, sizes: int | list[int], axis: int) -> list[Value]:
    if not isinstance(sizes, list | tuple):  # Dynamo guards the number of pieces.
        others = at(((whole := shape_of(x)[axis]) - 1) // sizes, w.example)
        sizes = [*[sizes] * others, whole - sizes * others]
    ends = zip(sizes, accumulate(sizes), strict=True)
    return [_narrowed(w, x, axis, end - size, size) for size, end in ends]


@translates("cat")
def _cat(w: Writer, pieces: list[Value], axis: int) -> Value:
    pieces = [w.cast(each) for each in pieces if 0 not in shape_of(each)]
    return pieces[0] if len(pieces) == 1 else w.op("Concat", *pieces, axis=axis)


@translates("stack")
def _stack(w: Writer, pieces: list[Value], axis: int) -> Value:
    shape = list(w.result.shape)
    shape[axis] = 1
    return _cat(w, [w.reshape(w.cast(each), shape) for each in pieces], axis)


@translates("slice_scatter")
def _slice_scatter(
    w: Writer, x: Value, piece: Value, axis: int, start: Any, end: Any, step: int = 1
) -> Value:
    """An assignment to a slice arrives as this operator."""
    if step != 1 or not (length := shape_of(piece)[axis]):
        raise Error("there is no kernel for a slice that is stepped or empty")
    end = (start := _start(w, x, axis, start)) + length
    sides = _narrowed(w, x, axis, 0, start), _narrowed(w, x, axis, end, shape_of(x)[axis] - end)
    return _cat(w, [sides[0], piece, sides[1]], axis)


@translates("select_scatter")
def _select_scatter(w: Writer, x: Value, piece: Value, axis: int, place: int) -> Value:
    shape = list(shape_of(x))
    shape[axis] = 1
    return _slice_scatter(w, x, w.reshape(w.cast(piece), shape), axis, place, None)


@translates("roll")
def _roll(w: Writer, x: Value, shifts: list[int], axes: list[int]) -> Value:
    if not axes:
        raise Error("it names no dims")
    for shift, axis in zip(shifts, axes, strict=True):
        cut = -shift % (length := shape_of(x)[axis])
        pieces = [_narrowed(w, x, axis, cut, length - cut), _narrowed(w, x, axis, 0, cut)]
        x = w.shaped(_cat(w, pieces, axis), w.result.shape)
    return x


@translates("constant_pad_nd", *_PAD_MODES)
def _pad(w: Writer, x: Value, widths: list[int], fill: float = 0) -> Value:
    if w.kind in _PAD_MODES and min(widths) < 0:
        raise Error("there is no kernel for negative padding")
    if not any(widths):
        return x
    axes = [len(shape_of(x)) - 1 - n for n in range(len(widths) // 2)]
    pads = [*widths[::2], *widths[1::2]]
    return w.op("Pad", x, pads, fill, axes, mode=_PAD_MODES.get(w.kind, "constant"))


@translates("pixel_shuffle")
def _pixel_shuffle(w: Writer, x: Value, factor: int) -> Value:
    *outer, channels, height, width = shape_of(x)
    images = math.prod(outer) * channels // factor**2
    blocks = w.reshape(x, (images, factor, factor, height, width))
    return w.reshape(w.permute(blocks, (0, 3, 1, 4, 2)), w.result.shape)


def _known(indices: Value) -> Any:
    if (array := constant(indices)) is None or array.dtype != np.int64:
        raise Error("PyTorch checks its indices, which a kernel cannot")
    return array


@translates("embedding")
def _embedding(
    w: Writer, table: Value, indices: Value, padding: int, scales: bool, sparse: bool
) -> Value:
    """The last three arguments affect only gradients."""
    return _index_select(w, table, 0, indices)


@translates("index_select")
def _index_select(w: Writer, x: Value, axis: int, indices: Value) -> Value:
    return w.reshape(w.op("Gather", x, _known(indices).ravel().tolist(), axis=axis), w.result.shape)


@translates("index", "_unsafe_index")
def _index(w: Writer, x: Value, indices: list[Value | None]) -> Value:
    given = {axis: _known(each) for axis, each in enumerate(indices) if each is not None}
    first, count, shape = min(given), len(given), shape_of(x)
    if max(given) - first >= count:
        raise Error("there is no kernel for indices of axes that are not adjacent")
    tables = [(1,) * (count - array.ndim) + array.shape for array in given.values()]
    # In interpolation each index varies along its own axis, so a short table for each will do.
    if not all(len(s) == count and s[n] == math.prod(s) for n, s in enumerate(tables)):
        lengths = [*map(operator.index, shape[first : first + count])]
        x = w.reshape(x, (*shape[:first], math.prod(lengths), *shape[first + count :]))
        given = {first: np.ravel_multi_index(tuple(given.values()), lengths, mode="wrap")}
    for axis, array in reversed(given.items()):
        x = w.op("Gather", x, array.ravel().tolist(), axis=axis)
    return w.reshape(x, w.result.shape)
