"""Three-dimensional and transposed convolutions."""

from autotune import ops
from autotune.errors import Error
from autotune.graph.builder import Builder
from autotune.graph.node import Node
from autotune.graph.nodes import lowers, shapes
from autotune.graph.view import View
from autotune.ops.convolution_nd import Convolution
from autotune.tensor import Shape

_TRANSPOSED = {1: ops.conv1d_transpose, 2: ops.conv2d_transpose, 3: ops.conv3d_transpose}


def transposed(node: Node, *, is_channels_last: bool = False, bias: bool = False) -> Convolution:
    (data, dtype), (weight, _) = node.tensor(0), node.tensor(1)
    if (rank := len(data) - 2) not in _TRANSPOSED:
        raise Error(f"it is {rank}-dimensional; kernels exist for 1 to 3 dimensions")
    (strides, dilations, extras), mode = _steps(node), node.attribute("auto_pad", "")
    pads = [0] * 2 * rank if mode == "VALID" else node.attribute("pads", [0] * 2 * rank)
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


def _uncropped(node: Node) -> list[int]:
    """Return the sizes of the image before any pads are taken from it."""
    sizes = zip(node.tensor(0).shape[2:], node.tensor(1).shape[2:], *_steps(node), strict=True)
    return [(size - 1) * s + (taps - 1) * d + 1 + extra for size, taps, s, d, extra in sizes]


@shapes("ConvTranspose")
def _same_shape(node: Node) -> Shape | None:
    """With SAME padding the image grows by its strides, to which ONNX adds output_padding."""
    if not node.attribute("auto_pad", "").startswith("SAME") or node.attribute("output_shape"):
        return None
    (batch, _, *image), filters = node.tensor(0).shape, node.tensor(1).shape[1]
    sizes = zip(image, _steps(node)[0], _uncropped(node), strict=True)
    channels = filters * node.attribute("group", 1)
    return batch, channels, *(min(size * stride, whole) for size, stride, whole in sizes)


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
