"""These nodes only move values. Most become another view of the same buffer."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from autotune.errors import Error
from autotune.graph.budget import require_table
from autotune.graph.builder import Builder
from autotune.graph.node import Node
from autotune.graph.nodes import lowers
from autotune.view import View


@lowers("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
def _reshape(b: Builder, node: Node, x: View, *_: View) -> View:
    return b.reshape(x, node.result().shape)


@lowers("Dropout")
def _dropout(b: Builder, node: Node, x: View, *_: View) -> list[View]:
    if any(node.numbers(2)) and node.numbers(1) != [0]:
        raise Error("it is in training mode")
    return [x, b.constant(np.array(True)).expanded(x.shape)]


@lowers("Transpose")
def _transpose(b: Builder, node: Node, x: View) -> View:
    return x.permuted(node.attribute("perm", range(x.rank)[::-1]))


@lowers("Expand")
def _expand(b: Builder, node: Node, x: View, *_: View) -> View:
    return x.expanded(node.result().shape)


@lowers("ConstantOfShape")
def _filled(b: Builder, node: Node, _: View) -> View:
    value = node.attribute("value")
    fill = b.constant(np.zeros((), np.float32) if value is None else value.numpy())
    return b.reshape(fill, ()).expanded(node.result().shape)


@lowers("Slice")
def _slice(b: Builder, node: Node, x: View, *_: View) -> View:
    starts, ends = node.numbers(1, "starts"), node.numbers(2, "ends")
    axes = node.numbers(3, "axes") or range(len(starts))
    steps = node.numbers(4) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        first = max(start, -x.shape[axis])  # going backwards, Python would find nothing there
        x = x.sliced(axis, range(x.shape[axis])[first:end:step])
    return x


@lowers("Split")
def _split(b: Builder, node: Node, x: View, *_: View) -> list[View]:
    axis = node.attribute("axis", 0)
    lengths = [node.result(position).shape[axis] for position in range(len(node.outputs))]
    ends = accumulate(lengths)
    return [x.sliced(axis, range(end - n, end)) for n, end in zip(lengths, ends, strict=True)]


@lowers("Concat")
def _concat(b: Builder, node: Node, *pieces: View) -> View:
    return b.concat(list(pieces), node.attribute("axis"))


@lowers("Tile")
def _tile(b: Builder, node: Node, x: View, _: View) -> View:
    spread = b.reshape(x, [n for length in x.shape for n in (1, length)])
    shape = [n for pair in zip(node.numbers(1), x.shape, strict=True) for n in pair]
    return b.reshape(spread.expanded(shape), node.result().shape)


@lowers("DepthToSpace")
def _depth_to_space(b: Builder, node: Node, x: View) -> View:
    (batch, channels, *image), side = x.shape, node.attribute("blocksize")
    if node.attribute("mode") == "CRD":
        blocks = b.reshape(x, (batch, channels // side**2, side, side, *image))
    else:
        blocks = b.reshape(x, (batch, side, side, channels // side**2, *image))
        blocks = blocks.permuted((0, 3, 1, 2, 4, 5))
    return b.reshape(blocks.permuted((0, 1, 4, 2, 5, 3)), node.result().shape)


@lowers("SpaceToDepth")
def _space_to_depth(b: Builder, node: Node, x: View) -> View:
    (*outer, height, width), side = x.shape, node.attribute("blocksize")
    blocks = b.reshape(x, (*outer, height // side, side, width // side, side))
    order = (0, 1, 3, 5, 2, 4) if node.attribute("mode") == "CRD" else (0, 3, 5, 1, 2, 4)
    return b.reshape(blocks.permuted(order), node.result().shape)


@lowers("Trilu")
def _triangle(b: Builder, node: Node, x: View, *_: View) -> View:
    node.require_shape(1, (), (1,))
    rows, columns = np.indices(x.shape[-2:], np.int64, sparse=True)
    [shift] = node.numbers(1) or [0]
    shift = min(max(shift, -rows.size), columns.size)  # so that the sum cannot wrap
    pair = [b.constant(rows + shift), b.constant(columns)]
    kept = b.apply("less_equal", *pair[:: 1 if node.attribute("upper", 1) else -1], dtype="bool")
    return b.apply("where", kept, x, 0)


@lowers("Pad")
def _pad(
    b: Builder, node: Node, x: View, _: object = None, fill: View | None = None, *__: View
) -> View:
    pads, axes = node.numbers(1, "pads"), node.numbers(3) or range(x.rank)
    mode = node.attribute("mode", "constant")
    if not fill or not fill.size:
        fill = b.constant(np.array(node.attribute("value", 0), x.dtype))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        x = x.sliced(axis, range(max(-before, 0), x.shape[axis] + min(after, 0)))
        if not x.size:
            raise Error("its negative pads remove all of its input")
        widths = max(before, 0), max(after, 0)
        if mode == "constant":
            x = padded(b, x, axis, widths, fill)
        elif any(widths):
            require_table(8 * (x.shape[axis] + sum(widths)))
            x = b.take(x, axis, b.constant(np.pad(np.arange(x.shape[axis]), widths, mode)[:, None]))
    return x


def padded(b: Builder, x: View, axis: int, widths: Sequence[int], fill: View) -> View:
    before, after = (b.reshape(fill, ()).expanded(x.sliced(axis, range(n)).shape) for n in widths)
    return b.concat([before, x, after], axis)
