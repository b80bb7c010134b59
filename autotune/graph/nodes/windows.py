"""This module lowers pooling and LRN, and reads the attributes of any sliding window."""

import math
from collections.abc import Sequence
from functools import partial

from autotune.errors import Error
from autotune.extent import is_at_least, is_positive, is_symbolic, maximum
from autotune.graph.builder import Builder
from autotune.graph.node import Node
from autotune.graph.nodes import lowers, shapes
from autotune.graph.nodes.elementwise import cast
from autotune.graph.nodes.signs import selected
from autotune.ops import arguments
from autotune.ops.pooling import Window, pool
from autotune.tensor import Shape
from autotune.view import View


def window_steps(node: Node, taps: Sequence[int]) -> tuple[list[int], ...]:
    """Return the strides, the dilations, and the padding before and after each image axis."""
    sizes, rank = node.tensor(0).shape[2:], len(taps)
    strides = list(arguments.integers("strides", node.attribute("strides", [1] * rank), minimum=1))
    dilations, mode = node.attribute("dilations", [1] * rank), node.attribute("auto_pad", "NOTSET")
    pads = [0] * 2 * rank if mode == "VALID" else node.attribute("pads", [0] * 2 * rank)
    if {len(sizes), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise Error(f"its window, strides, dilations and pads need {len(sizes)} dimensions")
    if node.attribute("kernel_shape", list(taps)) != list(taps):
        raise Error(f"its kernel_shape is not that of its weight, {list(taps)}")
    if mode in ("SAME_UPPER", "SAME_LOWER"):
        totals = list(map(_same_padding, sizes, taps, strides, dilations))
        less, more = [n // 2 for n in totals], [n - n // 2 for n in totals]
        pads = less + more if mode == "SAME_UPPER" else more + less
    return strides, dilations, pads[:rank], pads[rank:]


def _same_padding(size: int, taps: int, stride: int, dilation: int) -> int:
    """A window that spans one input, or a whole stride, needs no comparison with the size."""
    last_start, span = (size - 1) // stride * stride, (taps - 1) * dilation + 1
    overhang = last_start + span - size
    return 0 if span == 1 else overhang if span >= stride else maximum(overhang, 0)


def assume_pixels(node: Node, sizes: Sequence[int]) -> None:
    """Symbolic sizes serve only where neither the image nor the result, of `sizes`, is empty."""
    for size in filter(is_symbolic, (*node.tensor(0).shape[2:], *sizes)):
        node.assume_at_least(size, 1)


@shapes("MaxPool", "AveragePool", "LpPool")
def _pooled_shape(node: Node) -> Shape:
    return *node.tensor(0).shape[:2], *window_counts(node, node.attribute("kernel_shape"))


def window_counts(node: Node, taps: Sequence[int]) -> list[int]:
    """With ceil_mode, a last window counts only if it starts before the end of the data."""
    sizes, steps = [], window_steps(node, taps)
    for size, count, stride, dilation, before, after in zip(
        node.tensor(0).shape[2:], taps, *steps, strict=True
    ):
        span = (count - 1) * dilation + 1
        room = before + size + after - span
        windows = (room + (stride - 1 if node.attribute("ceil_mode") else 0)) // stride + 1
        if node.attribute("ceil_mode") and not is_at_least(span, after + stride):
            windows -= is_positive((windows - 1) * stride - before - size + 1)
        sizes.append(windows if is_symbolic(windows) else max(windows, 0))
    assume_pixels(node, sizes)
    return sizes


@lowers("MaxPool", "AveragePool")
def _pool(b: Builder, node: Node, x: View) -> View:
    return selected(b, partial(_pooled, b, node), x)


def _pooled(b: Builder, node: Node, x: View) -> View:
    taps, shape = node.attribute("kernel_shape"), node.result().shape
    is_counted = node.attribute("count_include_pad", 0)
    windows = [
        Window(outputs, count, stride, dilation, before, is_counted * before, is_counted * after)
        for outputs, count, stride, dilation, before, after in zip(
            shape[2:], taps, *window_steps(node, taps), strict=True
        )
    ]
    for window, length in zip(windows, x.shape[2:], strict=True):
        last = (window.outputs - 1) * window.stride + (window.taps - 1) * window.dilation
        may_differ = is_counted and node.attribute("ceil_mode") and window.dilation > 1
        if may_differ and last >= window.before + length + window.counted_after:
            raise Error("runtimes differ on the mean of a dilated window that passes the padding")
    reducer = "max" if node.kind == "MaxPool" else "mean"
    # A CPU's vectors lie along the channels. A GPU takes each plane of NCHW as an image.
    is_channels_last = x.order[-1] == 1 or b.is_channels_last(x, by_rule=b.target.is_cpu)
    order = [0, *range(2, x.rank), 1] if is_channels_last else list(range(x.rank))
    x, first = x.permuted(order), order.index(2)
    for start in range(0, len(windows), 2):  # windows are separable, so two axes go at a time
        pair, axis = windows[start : start + 2], first + start
        end = axis + len(pair)
        before, image, after = x.shape[:axis], x.shape[axis:end], x.shape[end:]
        data = (math.prod(before), *[1] * (2 - len(pair)), *image, math.prod(after))
        workload = pool(data, *[Window(1, 1), *pair][-2:], reducer=reducer, dtype=x.dtype)
        x = b.reshape(b.call(workload, x), (*before, *(each.outputs for each in pair), *after))
    return x.unpermuted(order)


@lowers("LRN")
def _lrn(b: Builder, node: Node, x: View) -> View:
    taps = node.attribute("size")
    window = Window(x.shape[1], taps, 1, 1, (taps - 1) // 2, taps, taps)

    def means(squares: View) -> View:
        data = (*squares.shape[:2], 1, squares.shape[2])
        return b.call(pool(data, window, Window(1, 1), reducer="mean"), squares)

    wide = cast(b, x, "float32")  # the squares of 16-bit floats would overflow
    squares = b.apply("mul", wide, wide)
    scaled = b.apply("mul", b.along(squares, 1, means), node.attribute("alpha", 1e-4))
    base = b.apply("add", scaled, node.attribute("bias", 1))
    return b.apply("div", wide, b.apply("pow", base, node.attribute("beta", 0.75)), dtype=x.dtype)
