"""This module lowers ONNX's ordinary, deformable and transposed convolutions."""

from typing import Any

from autotune import ops
from autotune.errors import Error
from autotune.extent import NeedsSize, is_symbolic
from autotune.graph.builder import Builder
from autotune.graph.node import Node
from autotune.graph.nodes import describes, lowers, shapes, symbolic_shapes
from autotune.graph.nodes.windows import assume_pixels, window_counts, window_steps
from autotune.ops.convolution import Convolution
from autotune.ops.deformable import DeformableConv2d
from autotune.tensor import Shape
from autotune.view import View, same_size

CHANNELS_LAST = (0, 2, 3, 1)
_TRANSPOSED = {1: ops.conv1d_transpose, 2: ops.conv2d_transpose, 3: ops.conv3d_transpose}


def convolution(node: Node, *, is_channels_last: bool = False, bias: bool = False) -> Convolution:
    """Return the node's workload. A signal is taken as an image of one row."""
    (data, dtype), (weight, _) = node.tensor(0), node.tensor(1)
    if (rank := len(data) - 2) not in (1, 2, 3):
        raise Error(f"it is {rank}-dimensional; kernels exist for 1 to 3 dimensions")
    row = [1] if rank == 1 else []
    options, dtype = _window(node, row), "int8" if node.kind == "ConvInteger" else dtype
    data, weight = (*data[:2], *row, *data[2:]), (*weight[:2], *row, *weight[2:])
    if is_channels_last:
        data, weight = (data[0], *data[2:], data[1]), (*weight[2:], weight[1], weight[0])
        options["layout"] = "NDHWC" if rank == 3 else "NHWC"
    return (ops.conv3d if rank == 3 else ops.conv2d)(
        data, weight, bias=bias, dtype=dtype, **options
    )


def _window(node: Node, row: list[int]) -> dict[str, Any]:
    """Return the keywords that place the window. `row` is [1] to add a first axis, or empty."""
    strides, dilations, before, after = window_steps(node, node.tensor(1).shape[2:])
    unpadded = [0] * len(row)
    steps = {"stride": row + strides, "dilation": row + dilations}
    return steps | {
        "padding": unpadded + before + unpadded + after,
        "groups": node.attribute("group", 1),
    }


@symbolic_shapes("Conv", "ConvInteger", "QLinearConv")
def _convolved_shape(node: Node) -> Shape:
    batch, channels, *_ = node.tensor(0).shape
    filters, group_channels, *taps = _fixed_weight(node, 3 if node.kind == "QLinearConv" else 1)
    same_size(channels, group_channels * node.attribute("group", 1))
    return batch, filters, *window_counts(node, taps)


def _fixed_weight(node: Node, position: int) -> Shape:
    if is_symbolic(shape := node.tensor(position).shape):
        raise NeedsSize("the shape of its weight is symbolic")
    return shape


def deformable(node: Node, *, bias: bool = False) -> DeformableConv2d:
    (data, dtype), (weight, _), (offset, _) = map(node.tensor, range(3))
    if len(data) != 4:
        raise Error(f"it is {len(data) - 2}-dimensional; the kernels are for 2 dimensions")
    options, mask = _window(node, []), node.input(4) is not None
    conv = ops.deformable_conv2d(data, offset, weight, mask=mask, bias=bias, dtype=dtype, **options)
    if conv.offset_groups != (groups := node.attribute("offset_group", 1)):
        raise Error(f"its offsets {offset} are not those of offset_group={groups}")
    if conv.mask and node.tensor(4) != conv.inputs["mask"]:
        raise Error(f"its mask needs the shape {conv.inputs['mask'].shape}")
    return conv


@lowers("DeformConv")
def _deform_conv(b: Builder, node: Node, x: View, weight: View, offset: View, *rest: View) -> View:
    bias, mask = (*rest, None, None)[:2]
    result = b.call(deformable(node), x, offset, weight, *filter(None, [mask]))
    return _biased(b, result, bias)


@lowers("Conv")
def _conv(b: Builder, node: Node, x: View, weight: View, bias: View | None = None) -> View:
    """Call the workload `ops.conv2d` or `ops.conv3d`, or `ops.dense` for a channels-last 1×1.

    The bias is a separate addition here, which `fuse_epilogues` later joins to the call.
    """
    is_last = _is_channels_last(b, x)
    conv = convolution(node, is_channels_last=is_last)
    if x.rank == 3:
        x, weight = (b.reshape(v, (*v.shape[:2], 1, v.shape[2])) for v in (x, weight))
    is_pointwise = {*weight.shape[2:], *conv.stride, conv.groups} == {1} and not any(conv.padding)
    if is_last and x.rank == 4 and is_pointwise:
        channels = x.shape[1]
        gemm = ops.dense((x.size // channels, channels), weight.shape[:2], dtype=x.dtype)
        result = b.call(gemm, x.permuted(CHANNELS_LAST), weight)
        result = b.reshape(result, conv.output.shape).unpermuted(CHANNELS_LAST)
    else:
        result = _convolved(b, conv, x, weight)
    return b.reshape(_biased(b, result, bias), node.result().shape)


@describes("Conv", "ConvInteger", "ConvTranspose", "DeformConv")
def _layer(node: Node) -> Convolution | DeformableConv2d:
    """Return the node as a workload of its own, for `export`. `compile` does not come this way."""
    if node.kind == "ConvInteger":
        return convolution(node)
    if node.kind == "DeformConv":
        return deformable(node, bias=node.input(3) is not None)
    return (convolution if node.kind == "Conv" else transposed)(
        node, bias=node.input(2) is not None
    )


def transposed(node: Node, *, is_channels_last: bool = False, bias: bool = False) -> Convolution:
    (data, dtype), (weight, _) = node.tensor(0), node.tensor(1)
    if (rank := len(data) - 2) not in _TRANSPOSED:
        raise Error(f"it is {rank}-dimensional; kernels exist for 1 to 3 dimensions")
    (strides, dilations, extras), mode = _steps(node), node.attribute("auto_pad", "")
    pads = _pads(node)
    if len(node.result().shape) != len(data) or len(pads) != 2 * rank:
        raise Error("its output_shape or its pads do not fit its input")
    if mode.startswith("SAME") or node.attribute("output_shape"):
        sizes = zip(_uncropped(node), node.result().shape[2:], strict=True)
        totals = [whole - size for whole, size in sizes]
        extras = [extra + max(-total, 0) for extra, total in zip(extras, totals, strict=True)]
        less, more = ([(max(total, 0) + odd) // 2 for total in totals] for odd in (0, 1))
        pads = less + more if mode == "SAME_UPPER" else more + less
    return _TRANSPOSED[rank](
        (data[0], *data[2:], data[1]) if is_channels_last else data,
        weight,
        stride=strides,
        padding=pads,
        output_padding=extras,
        dilation=dilations,
        groups=node.attribute("group", 1),
        layout=f"N{'DHW'[-rank:]}C" if is_channels_last else None,
        bias=bias,
        dtype=dtype,
    )


def _steps(node: Node) -> list[list[int]]:
    """Return the strides, the dilations and the output padding."""
    rank, defaults = len(node.tensor(0).shape) - 2, {"strides": 1, "dilations": 1}
    names = "strides", "dilations", "output_padding"
    steps = [node.attribute(name, [defaults.get(name, 0)] * rank) for name in names]
    if any(len(each) != rank for each in steps):
        raise Error(f"its strides, dilations and output_padding need {rank} dimensions")
    return steps


def _pads(node: Node) -> list[int]:
    zeros = [0] * 2 * (len(node.tensor(0).shape) - 2)
    return zeros if node.attribute("auto_pad") == "VALID" else list(node.attribute("pads", zeros))


def _uncropped(node: Node) -> list[int]:
    """Return the sizes of the image before any pads are taken from it."""
    sizes = zip(node.tensor(0).shape[2:], node.tensor(1).shape[2:], *_steps(node), strict=True)
    return [(size - 1) * s + (taps - 1) * d + 1 + extra for size, taps, s, d, extra in sizes]


@shapes("ConvTranspose")
def _transposed_shape(node: Node) -> Shape | None:
    """With SAME padding the image grows by its strides, to which ONNX adds output_padding."""
    is_same = node.attribute("auto_pad", "").startswith("SAME")
    if node.attribute("output_shape") or not (is_same or node.is_symbolic):
        return None
    (batch, channels, *image), (taken, filters, *_) = node.tensor(0).shape, _fixed_weight(node, 1)
    if node.is_symbolic:
        same_size(channels, taken)
    wholes, strides, pads = _uncropped(node), _steps(node)[0], _pads(node)
    sizes = [
        min(image[n] * strides[n], whole) if is_same else whole - sum(pads[n :: len(image)])
        for n, whole in enumerate(wholes)
    ]
    assume_pixels(node, sizes)
    return batch, filters * node.attribute("group", 1), *sizes


@lowers("ConvTranspose")
def _conv_transpose(
    b: Builder, node: Node, x: View, weight: View, bias: View | None = None
) -> View:
    conv = transposed(node, is_channels_last=_is_channels_last(b, x))
    return _biased(b, _convolved(b, conv, x, weight), bias)


def _is_channels_last(b: Builder, x: View) -> bool:
    """A GPU has Winograd and AutoTVM's records only for NCHW, and tensor cores only for NHWC."""
    return b.is_channels_last(x, by_rule=b.target.is_cpu or x.dtype == "float16")


def _convolved(b: Builder, conv: Convolution, x: View, weight: View) -> View:
    """The operands and the result are in ONNX's order, whatever the workload's layout."""
    image = range(2, x.rank)
    order = (0, *image, 1) if conv.is_channels_last else range(x.rank)
    weight = weight.permuted((*image, 1, 0)) if conv.geometry.has_filters_last else weight
    return b.call(conv, x.permuted(order), weight).unpermuted(order)


def _biased(b: Builder, result: View, bias: View | None) -> View:
    if bias is None:
        return result
    return b.apply("add", result, b.reshape(bias, (bias.size, *[1] * (result.rank - 2))))
