"""These are the nodes of the quantizer's operator form. Each becomes what its QDQ form has."""

from onnx_ir import DataType, Value

from autotune.errors import Error
from autotune.graph.expansions import Expansion, expands, like, shape_of
from autotune.graph.expansions.layers import Flag, embedding, plus


def _quantized(g: Expansion, x: Value, scale: Value, zero: Value | None, source: Value) -> Value:
    """Without a zero point, the result has the type of the bytes that it came from."""
    return g.QuantizeLinear(x, scale, zero or like(0, source))


@expands("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def _binary(
    g: Expansion,
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    scale: Value,
    zero: Value | None,
) -> Value:
    operands = g.DequantizeLinear(a, a_scale, a_zero), g.DequantizeLinear(b, b_scale, b_zero)
    result = g[g.node.kind.removeprefix("com.microsoft.QLinear")](*operands)
    return _quantized(g, result, scale, zero, a)


@expands("com.microsoft.QLinearSigmoid")
def _sigmoid(
    g: Expansion, x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None
) -> Value:
    return _quantized(g, g.Sigmoid(g.DequantizeLinear(x, x_scale, x_zero)), scale, zero, x)


@expands("com.microsoft.QLinearLeakyRelu")
def _leaky_relu(
    g: Expansion,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None,
    *,
    alpha: float = 0.01,
) -> Value:
    result = g.LeakyRelu(g.DequantizeLinear(x, x_scale, x_zero), alpha=alpha)
    return _quantized(g, result, scale, zero, x)


@expands("com.microsoft.QLinearSoftmax")
def _softmax(
    g: Expansion,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value,
    *,
    axis: int = -1,
    opset: int,
) -> Value:
    """ONNX Runtime multiplies by the whole number below the reciprocal of the result's scale."""
    result = g.Softmax(g.DequantizeLinear(x, x_scale, x_zero), axis=axis, opset=opset)
    return g.QuantizeLinear(g.Mul(result, g.Floor(g.Reciprocal(scale))), like(1, scale), zero)


@expands("com.microsoft.QLinearConcat")
def _concat(g: Expansion, scale: Value, zero: Value, *triples: Value, axis: int) -> Value:
    """Each piece is requantized before they are joined, so that the copy is one of bytes."""
    if not triples or len(triples) % 3:
        raise Error("each of its pieces needs a scale and a zero point")
    pieces = (g.DequantizeLinear(*triples[n : n + 3]) for n in range(0, len(triples), 3))
    return g.Concat(*(g.QuantizeLinear(each, scale, zero) for each in pieces), axis=axis)


@expands("com.microsoft.QLinearAveragePool", "com.microsoft.QLinearGlobalAveragePool")
def _pool(
    g: Expansion,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None,
    *,
    channels_last: Flag = 0,
    auto_pad: str | None = None,
    ceil_mode: int | None = None,
    count_include_pad: int | None = None,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    if ceil_mode and count_include_pad:
        raise Error("unlike AveragePool, it counts what a last window has beyond the padding")
    image, kind = range(1, len(shape_of(x)) - 1), g.node.kind.removeprefix("com.microsoft.QLinear")
    data = g.DequantizeLinear(x, x_scale, x_zero)
    data = g.Transpose(data, perm=[0, len(image) + 1, *image]) if channels_last else data
    window = {"kernel_shape": kernel_shape, "strides": strides, "pads": pads, "auto_pad": auto_pad}
    result = g[kind](data, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **window)
    result = g.Transpose(result, perm=[0, *(n + 1 for n in image), 1]) if channels_last else result
    return _quantized(g, result, scale, zero, x)


@expands("com.microsoft.QGemm")
def _gemm(
    g: Expansion,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None,
    scale: Value | None,
    zero: Value | None,
    *,
    alpha: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Value:
    """The bias is in the units of the sums. Without a scale, the result is floats."""
    if (scale is None) != (zero is None):
        raise Error("its result needs both a scale and a zero point, or neither")
    a_scale = g.Mul(a_scale, like(alpha, a_scale))
    data = g.DequantizeLinear(g.Transpose(a) if transA else a, a_scale, a_zero)
    weight = g.DequantizeLinear(b, b_scale, b_zero, axis=1 - transB)
    bias = bias and g.Mul(g.Cast(bias, to=DataType.FLOAT), g.Mul(a_scale, b_scale))
    result = g.Gemm(data, weight, bias, transB=transB)
    return g.QuantizeLinear(result, scale, zero) if scale else result


@expands("com.microsoft.MatMulIntegerToFloat")
def integer_product(
    g: Expansion,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None,
    b_zero: Value | None,
    bias: Value | None,
) -> Value:
    """The sums are scaled in float32, since they are too large for float16."""
    factors = g.MatMulInteger(a, b, a_zero, b_zero), a_scale, b_scale
    sums, *scales = (g.cast(each, DataType.FLOAT) for each in factors)
    return plus(g, g.cast(g.Mul(sums, g.Mul(*scales)), a_scale.dtype), bias)


@expands("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_product(
    g: Expansion, x: Value, b: Value, b_scale: Value, b_zero: Value | None, bias: Value | None
) -> Value:
    a, a_scale, a_zero = g.add("DynamicQuantizeLinear", x, outputs=3)
    result: Value = integer_product(g, a, b, a_scale, b_scale, a_zero, b_zero, bias)
    return result


@expands("com.microsoft.QEmbedLayerNormalization")
def _embedding(
    g: Expansion, ids: Value, segment_ids: Value | None, *rest: Value | None, epsilon: float = 1e-12
) -> list[Value]:
    """The five tables are followed by the mask, then their scales, and then their zero points."""
    if len(rest) != 16 or None in (*rest[:2], *rest[3:5]):
        raise Error("it needs 18 inputs, of which only the segments' and the mask may be absent")
    triples = zip(rest[:5], rest[6:11], rest[11:], strict=True)
    tables = [table and g.DequantizeLinear(table, scale, zero) for table, scale, zero in triples]
    results: list[Value] = embedding(g, ids, segment_ids, *tables, rest[5], None, epsilon=epsilon)
    return results[:2]
