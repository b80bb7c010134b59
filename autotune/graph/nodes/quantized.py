"""This module lowers the quantized nodes.

GEMMs take only int8. A uint8 is the int8 that is 128 less, with its zero point moved likewise,
and zero points are taken out of the finished sums:

    Σ (x - zx)(w - zw) = Σ x w - zx Σ w - zw Σ (x - zx)
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from autotune import ops
from autotune.errors import Error
from autotune.graph.builder import Builder
from autotune.graph.node import Node
from autotune.graph.nodes import lowers
from autotune.graph.nodes.convolutions import CHANNELS_LAST
from autotune.graph.nodes.elementwise import cast
from autotune.graph.nodes.movement import padded
from autotune.graph.nodes.products import product
from autotune.graph.nodes.reductions import reduced
from autotune.graph.nodes.signs import as_signed, as_unsigned
from autotune.graph.nodes.windows import window_steps
from autotune.view import View

# Depthwise layers have no channels to pack into words. On a GPU, or where a weight's zero point
# would take a second pass, they go to the float32 kernels, whose sums of so many taps are exact.
_EXACT_TAPS = 2**24 // 255**2


class Signed(NamedTuple):
    values: View  # int8
    zero: View | None  # int32; None for 0


@lowers("QuantizeLinear")
def _quantize(b: Builder, node: Node, x: View, scale: View, zero: View | None = None) -> View:
    ratio = b.apply("div", cast(b, x, "float32"), _spread(b, node, scale, x))
    return _quantized(b, ratio, zero and _spread(b, node, zero, x), node.result().dtype)


@lowers("DequantizeLinear")
def _dequantize(b: Builder, node: Node, x: View, scale: View, zero: View | None = None) -> View:
    zero = zero and _spread(b, node, zero, x)
    values, zero = (x, zero) if x.dtype == "int32" else _signed(b, x, zero)
    values = _difference(b, values, zero)
    return b.apply("mul", values, _spread(b, node, scale, x), dtype=node.result().dtype)


@lowers("DynamicQuantizeLinear")
def _quantize_dynamically(b: Builder, node: Node, x: View) -> list[View]:
    low, high = (
        b.reshape(b.apply(end, reduced(b, x, end, range(x.rank)), 0), ()) for end in ("min", "max")
    )
    scale = b.apply("unless_zero", b.apply("div", b.apply("sub", high, low), 255), 1)
    zero = _quantized(b, b.apply("div", b.apply("neg", low), scale), None, "uint8")
    return [_quantized(b, b.apply("div", x, scale), zero, "uint8"), scale, zero]


@lowers("MatMulInteger", "ConvInteger")
def _integer(b: Builder, node: Node, x: View, w: View, *zeros: View | None) -> View:
    x_zero, w_zero, *_ = *zeros, None, None
    return _sums(b, node, _signed(b, x, x_zero), _signed(b, w, w_zero))


@lowers("QLinearMatMul", "QLinearConv")
def _requantized(b: Builder, node: Node, *inputs: View) -> View:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias, *_ = *inputs, None
    assert x and x_scale and w and w_scale and scale and zero
    sums = _sums(b, node, _signed(b, x, x_zero), _signed(b, w, w_zero))
    sums = b.apply("add", sums, _by_output(b, node, bias)) if bias else sums
    scale = cast(b, _by_row(b, scale), "float32")  # or the sums would be rounded to its 16 bits
    factor = b.apply("div", _factor(b, node, x_scale, w_scale), scale)
    ratio = b.apply("mul", cast(b, sums, "float32"), factor)
    return _quantized(b, ratio, _by_row(b, zero), zero.dtype)


@lowers("autotune.DequantizedConv", "autotune.DequantizedMatMul")
def _dequantized(b: Builder, node: Node, *inputs: View) -> View:
    x, x_scale, x_zero, w, w_scale, w_zero, bias = inputs
    w = w.transposed() if node.attribute("transB") else w
    sums = _sums(b, node, _signed(b, x, x_zero), _signed(b, w, w_zero))
    result = b.apply("mul", cast(b, sums, "float32"), _factor(b, node, x_scale, w_scale))
    return b.apply("add", result, _by_output(b, node, bias)) if bias else result


def _quantized(b: Builder, ratio: View, zero: View | None, dtype: str) -> View:
    _require_bytes(dtype)
    zero = as_signed(b, zero or b.constant(np.zeros((), dtype)))
    result = b.apply("quantize", ratio, cast(b, zero, "float32"), dtype="int8")
    return result if dtype == "int8" else as_unsigned(b, result)


def _difference(b: Builder, values: View, zero: View | None) -> View:
    values = cast(b, values, "float32")
    return b.apply("sub", values, cast(b, zero, "float32")) if zero else values


def _signed(b: Builder, x: View, zero: View | None) -> Signed:
    _require_bytes(x.dtype)
    zero = cast(b, as_signed(b, zero or b.constant(np.zeros((), x.dtype))), "int32")
    is_needless = (known := b.known(zero)) is not None and not known.any()
    return Signed(as_signed(b, x), None if is_needless else zero)


def _require_bytes(dtype: str) -> None:
    if dtype not in ("int8", "uint8"):
        raise Error(f"kernels exist for int8 and uint8, not {dtype}")


def _spread(b: Builder, node: Node, values: View, x: View) -> View:
    """Shape a scale or zero point to broadcast over x: per tensor, per axis or per block."""
    values = cast(b, values, "float32") if values.tensor.is_float else values
    if values.size == 1:
        return b.reshape(values, ())
    axis = range(x.rank)[node.attribute("axis", 1)]
    if block := node.attribute("block_size"):
        return b.take(values, axis, b.constant(np.arange(x.shape[axis])[:, None] // block))
    return b.reshape(values, (values.size, *[1] * (x.rank - axis - 1)))


def _by_row(b: Builder, values: View) -> View:
    if values.size == 1:
        return b.reshape(values, ())
    return b.reshape(values, (values.size, 1)) if values.rank == 1 else values


def _by_output(b: Builder, node: Node, values: View) -> View:
    image = len(node.result().shape) - 2 if "Conv" in node.kind else 0
    if values.size == 1:
        return b.reshape(values, ())
    return b.reshape(values, (*values.shape, *[1] * image))


def _factor(b: Builder, node: Node, x_scale: View, w_scale: View) -> View:
    scales = _by_row(b, x_scale), _by_output(b, node, w_scale)
    return b.apply("mul", *(cast(b, each, "float32") for each in scales))


def _sums(b: Builder, node: Node, x: Signed, w: Signed) -> View:
    compute = _convolution if "Conv" in node.kind else _matrix_product
    return b.reshape(compute(b, node, x, w), node.result().shape)


def _matrix_product(b: Builder, node: Node, x: Signed, w: Signed) -> View:
    data, weight = x.values, w.values
    data = data.expanded((1, *data.shape)) if data.rank == 1 else data
    weight = weight.expanded((1, *weight.shape)) if weight.rank == 1 else weight.transposed()
    totals = _totals(b, weight, [-1]).transposed()
    ones = b.constant(np.ones((1, weight.shape[-1]), np.int8))
    multiply = partial(_product, b, data)
    return _centred(b, multiply, weight, totals, ones, x.zero and _by_row(b, x.zero), w.zero)


def _product(b: Builder, data: View, weight: View) -> View:
    """Multiply (..., M, K) by (..., N, K). A batch of weights becomes a grouped convolution."""
    (m, k), n = data.shape[-2:], weight.shape[-2]
    if weight.size == n * k:
        return product(b, data, weight)
    batch = np.broadcast_shapes(data.shape[:-2], weight.shape[:-2])
    count = math.prod(batch)
    shapes = (1, count * k, 1, m), (count * n, k, 1, 1)
    conv = ops.conv2d(*shapes, groups=count, dtype="int8")
    sums = b.call(conv, data.expanded((*batch, m, k)).transposed(), weight.expanded((*batch, n, k)))
    return b.reshape(sums, (*batch, n, m)).transposed()


def _convolution(b: Builder, node: Node, x: Signed, w: Signed) -> View:
    data, weight, groups = x.values, w.values, node.attribute("group", 1)
    if (rank := data.rank - 2) not in (1, 2):
        raise Error(f"it is {rank}-dimensional; int8 kernels exist for 1 and 2 dimensions")
    strides, dilations, before, after = window_steps(node, weight.shape[2:])
    if rank == 1:
        data, weight = (b.reshape(v, (*v.shape[:2], 1, v.shape[2])) for v in (data, weight))
        strides, dilations = [1, *strides], [1, *dilations]
        before, after = [0, *before], [0, *after]
    data, padding, (filters, *window) = data.permuted(CHANNELS_LAST), before + after, weight.shape
    w_zero = w.zero and b.reshape(w.zero, (w.zero.size, 1, 1))
    steps = {"stride": strides, "dilation": dilations, "groups": groups, "layout": "NHWC"}

    def multiply(weight: View) -> View:
        weight = weight.permuted((2, 3, 1, 0))
        conv = ops.conv2d(data.shape, weight.shape, padding=padding, dtype=data.dtype, **steps)
        return b.call(conv, data, weight).unpermuted(CHANNELS_LAST)

    is_depthwise = groups > 1 and window[0] == 1
    if is_depthwise and (w_zero or not b.target.is_cpu) and math.prod(window) <= _EXACT_TAPS:
        data = _difference(b, data, x.zero)
        weight = _difference(b, weight, w_zero and b.reshape(w_zero, (*w_zero.shape, 1)))
        return cast(b, multiply(weight), "int32")
    if x.zero:  # which is what the padding holds
        data = padded(b, b.dense(data), 1, padding[::2], fill := cast(b, x.zero, "int8"))
        data, padding = padded(b, data, 2, padding[1::2], fill), [0]
    totals = b.reshape(_totals(b, weight, [1, 2, 3]), (filters, 1, 1))
    ones = b.constant(np.ones((1 if groups == 1 else filters, *window), np.int8))
    return _centred(b, multiply, weight, totals, ones, x.zero and b.reshape(x.zero, ()), w_zero)


def _totals(b: Builder, weight: View, axes: Sequence[int]) -> View:
    if (known := b.known(weight)) is not None:
        return b.constant(known.sum(tuple(axes), np.int32, keepdims=True))
    return reduced(b, cast(b, weight, "int32"), "sum", axes)


def _centred(
    b: Builder,
    multiply: Callable[[View], View],
    weight: View,
    totals: View,
    ones: View,
    x_zero: View | None,
    w_zero: View | None,
) -> View:
    """Apply the module's formula. `multiply` multiplies the data by a weight; `totals` is Σ w."""

    def less(sums: View, zero: View | None, factor: View) -> View:
        return b.apply("sub_product", sums, zero, factor) if zero else sums

    sums = less(multiply(weight), x_zero, totals)
    if not w_zero:
        return sums
    depth = b.constant(np.array(ones.size // ones.shape[0], np.int32))
    return less(sums, w_zero, less(multiply(ones), x_zero, depth))
