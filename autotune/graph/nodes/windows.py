"""This module lowers pooling and LRN, and reads the attributes of any sliding window."""

import math
from collections.abc import Sequence

from autotune.errors import Error
from autotune.graph.builder import Builder
from autotune.graph.node import Node
from autotune.graph.nodes import lowers, shapes
from autotune.graph.nodes.elementwise import cast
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
    last_start = (size - 1) // stride * stride
    return max(last_start + (taps - 1) * dilation + 1 - size, 0)


@shapes("MaxPool", "AveragePool", "LpPool")
def _pooled_shape(node: Node) -> Shape:
    """With ceil_mode, a last window counts only if it starts before the end of the data."""
    shape, taps = node.tensor(0).shape, node.attribute("kernel_shape")
    sizes, steps = [], window_steps(node, taps)
    for size, count, stride, dilation, before, after in zip(shape[2:], taps, *steps, strict=True):
        room = before + size + after - (count - 1) * dilation - 1
        last = -(-room // stride) if node.attribute("ceil_mode") else room // stride
        is_dropped = node.attribute("ceil_mode") and last * stride >= before + size
        sizes.append(max(last if is_dropped else last + 1, 0))
    return *shape[:2], *sizes


@lowers("MaxPool", "AveragePool")
def _pool(b: Builder, node: Node, x: View) -> View:
    taps, shape = node.attribute("kernel_shape"), node.result().shape
    is_counted = node.attribute("count_include_pad", 0)
    windows = [
        Window(outputs, count, stride, dilation, before, is_counted * before, is_counted * after)
        for outputs, count, stride, dilation, before, after in zip(
            shape[2:], taps, *window_steps(node, taps), strict=True
        )
    ]
    for window, length in zip(windows, x.shape[2:], strict=True):
        overhangs = window.places().max() >= length + window.counted_after
        if is_counted and overhangs and window.dilation > 1:
            raise Error("runtimes differ on the mean of a dilated window that passes the padding")
    reducer = "max" if node.kind == "MaxPool" else "mean"
    # A CPU's vectors lie along the channels. A GPU takes each plane of NCHW as an image.
    is_channels_last = b.target.is_cpu or x.order[-1] == 1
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
