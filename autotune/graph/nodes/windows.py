"""Nodes that slide a window: convolution, pooling and LRN."""

import math
from collections.abc import Sequence

from autotune import ops
from autotune.errors import Error
from autotune.graph.builder import Builder
from autotune.graph.node import Node
from autotune.graph.nodes import lowers, shapes
from autotune.graph.nodes.convolutions import convolved
from autotune.graph.nodes.elementwise import cast
from autotune.graph.view import View
from autotune.ops import arguments
from autotune.ops.convolution import Conv2d
from autotune.ops.convolution_nd import Convolution
from autotune.ops.deformable import DeformableConv2d
from autotune.ops.pooling import Window, pool
from autotune.tensor import Shape

CHANNELS_LAST = (0, 2, 3, 1)


def convolution(node: Node, layout: str = "NCHW", *, bias: bool = False) -> Conv2d:
    """A signal is an image of one row."""
    (data, dtype), (weight, _) = node.tensor(0), node.tensor(1)
    if (rank := len(data) - 2) not in (1, 2):
        raise Error(f"it is {rank}-dimensional; kernels exist for 1 to 3 dimensions")
    strides, dilations, before, after = window_steps(node, weight[2:])
    one, zero = ([1], [0]) if rank == 1 else ([], [])
    data, weight = (*data[:2], *one, *data[2:]), (*weight[:2], *one, *weight[2:])
    if layout == "NHWC":
        data, weight = (data[0], *data[2:], data[1]), (*weight[2:], weight[1], weight[0])
    return ops.conv2d(
        data,
        weight,
        stride=one + strides,
        padding=zero + before + zero + after,
        dilation=one + dilations,
        groups=node.attribute("group", 1),
        layout=layout,
        bias=bias,
        dtype="int8" if node.kind == "ConvInteger" else dtype,
    )


def window_steps(node: Node, taps: Sequence[int]) -> tuple[list[int], ...]:
    """For each axis of the image: stride, dilation, and the padding before and after it."""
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


def convolution_3d(
    node: Node, *, is_channels_last: bool = False, bias: bool = False
) -> Convolution:
    (data, dtype), (weight, _) = node.tensor(0), node.tensor(1)
    strides, dilations, before, after = window_steps(node, weight[2:])
    if is_channels_last:
        data, weight = (data[0], *data[2:], data[1]), (*weight[2:], weight[1], weight[0])
    return ops.conv3d(
        data,
        weight,
        stride=strides,
        padding=before + after,
        dilation=dilations,
        groups=node.attribute("group", 1),
        layout="NDHWC" if is_channels_last else None,
        bias=bias,
        dtype=dtype,
    )


def deformable(node: Node, *, bias: bool = False) -> DeformableConv2d:
    (data, dtype), (weight, _), (offset, _) = map(node.tensor, range(3))
    if len(data) != 4:
        raise Error(f"it is {len(data) - 2}-dimensional; the kernels are for 2 dimensions")
    strides, dilations, before, after = window_steps(node, weight[2:])
    conv = ops.deformable_conv2d(
        *(data, offset, weight),
        mask=node.input(4) is not None,
        stride=strides,
        padding=before + after,
        dilation=dilations,
        groups=node.attribute("group", 1),
        bias=bias,
        dtype=dtype,
    )
    if conv.offset_groups != (groups := node.attribute("offset_group", 1)):
        raise Error(f"its offsets {offset} are not those of offset_group={groups}")
    if conv.mask and node.tensor(4) != conv.inputs["mask"]:
        raise Error(f"its mask needs the shape {conv.inputs['mask'].shape}")
    return conv


@lowers("DeformConv")
def _deform_conv(b: Builder, node: Node, x: View, weight: View, offset: View, *rest: View) -> View:
    bias, mask = (*rest, None, None)[:2]
    result = b.call(deformable(node), x, offset, weight, *filter(None, [mask]))
    return b.apply("add", result, b.reshape(bias, (bias.size, 1, 1))) if bias else result


@lowers("Conv")
def _conv(b: Builder, node: Node, x: View, weight: View, bias: View | None = None) -> View:
    # A GPU has Winograd and AutoTVM's records only for NCHW, and tensor cores only for NHWC.
    is_last = b.target.is_cpu or x.dtype == "float16"
    if x.rank == 5:
        return convolved(b, convolution_3d(node, is_channels_last=is_last), x, weight, bias)
    conv = convolution(node, "NHWC" if is_last else "NCHW")
    x, weight = (
        b.reshape(v, (*v.shape[:2], *[1] * (4 - v.rank), *v.shape[2:])) for v in (x, weight)
    )
    s = conv.sizes
    if conv.layout == "NCHW":
        result = b.call(conv, x, weight)
    elif (*weight.shape[2:], *conv.stride, conv.groups) == (1,) * 5 and not any(conv.padding):
        product = ops.dense((x.size // s.channels, s.channels), weight.shape[:2], dtype=x.dtype)
        result = b.call(product, x.permuted(CHANNELS_LAST), weight)
        result = b.reshape(result, conv.output.shape).unpermuted(CHANNELS_LAST)
    else:
        result = b.call(conv, x.permuted(CHANNELS_LAST), weight.permuted((2, 3, 1, 0)))
        result = result.unpermuted(CHANNELS_LAST)
    if bias:
        result = b.apply("add", result, b.reshape(bias, (s.filters, 1, 1)))
    return b.reshape(result, node.result().shape)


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
        before, image, after = (
            x.shape[:axis],
            x.shape[axis:][: len(pair)],
            x.shape[axis + len(pair) :],
        )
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
