"""Three-dimensional and transposed convolutions."""

from autotune import ops
from autotune.errors import Error
from autotune.graph.builder import Builder
from autotune.graph.node import Node
from autotune.graph.nodes import lowers
from autotune.graph.view import View
from autotune.ops.convolution_nd import Convolution

_TRANSPOSED = {1: ops.conv1d_transpose, 2: ops.conv2d_transpose, 3: ops.conv3d_transpose}


def transposed(node: Node, *, is_channels_last: bool = False, bias: bool = False) -> Convolution:
    (data, dtype), (weight, _) = node.tensor(0), node.tensor(1)
    if (rank := len(data) - 2) not in _TRANSPOSED:
        raise Error(f"it is {rank}-dimensional; kernels exist for 1 to 3 dimensions")
    strides, dilations = (node.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    extras, mode = node.attribute("output_padding", [0] * rank), node.attribute("auto_pad", "")
    pads = [0] * 2 * rank if mode == "VALID" else node.attribute("pads", [0] * 2 * rank)
    if len(node.result().shape) != len(data) or len(pads) != 2 * rank:
        raise Error("its output_shape or its pads do not fit its input")
    if mode.startswith("SAME") or node.attribute("output_shape"):
        sizes = zip(data[2:], weight[2:], strides, dilations, extras, strict=True)
        wholes = [(size - 1) * s + (taps - 1) * d + 1 + extra for size, taps, s, d, extra in sizes]
        totals = [whole - n for whole, n in zip(wholes, node.result().shape[2:], strict=True)]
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


@lowers("ConvTranspose")
def _conv_transpose(
    b: Builder, node: Node, x: View, weight: View, bias: View | None = None
) -> View:
    is_last = b.target.is_cpu or x.dtype == "float16"
    return convolved(b, transposed(node, is_channels_last=is_last), x, weight, bias)


def convolved(b: Builder, conv: Convolution, x: View, weight: View, bias: View | None) -> View:
    """The operands and the result are in ONNX's order, whatever the workload's layout."""
    image = range(2, x.rank)
    order = (0, *image, 1) if conv.layout else range(x.rank)
    weight = weight.permuted((*image, 1, 0)) if conv.geometry.has_filters_last else weight
    result = b.call(conv, x.permuted(order), weight).unpermuted(order)
    return (
        b.apply("add", result, b.reshape(bias, (bias.size, *[1] * len(image)))) if bias else result
    )
