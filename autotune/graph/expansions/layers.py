"""These are the products, norms and activations that ONNX Runtime's optimizers fuse."""

from typing import Literal

from onnx_ir import DataType, Value

from autotune.errors import Error
from autotune.graph.expansions import Expansion, expands, like, shape_of

Flag = Literal[0, 1]
# The names of each activation's parameters, in the order that the fused nodes list them.
_ACTIVATIONS = {
    **dict.fromkeys(["Relu", "Tanh", "Sigmoid", "HardSwish", "Softplus", "Softsign"], ()),
    **dict.fromkeys(["LeakyRelu", "Elu"], ("alpha",)),
    **{"HardSigmoid": ("alpha", "beta"), "Selu": ("alpha", "gamma"), "Clip": ("min", "max")},
}


def plus(g: Expansion, x: Value, addend: Value | None) -> Value:
    return x if addend is None else g.Add(x, addend)


@expands("com.microsoft.Gelu")
def _gelu(g: Expansion, x: Value) -> Value:
    return g.Gelu(x)


@expands("com.microsoft.BiasGelu")
def _bias_gelu(g: Expansion, x: Value, bias: Value) -> Value:
    return g.Gelu(g.Add(x, bias))


@expands("com.microsoft.FastGelu")
def _fast_gelu(g: Expansion, x: Value, bias: Value | None) -> Value:
    return g.Gelu(plus(g, x, bias), approximate="tanh")


@expands("com.microsoft.QuickGelu")
def _quick_gelu(g: Expansion, x: Value, *, alpha: float = 1.702) -> Value:
    return g.Swish(x, alpha=alpha, opset=24)


@expands("com.microsoft.FusedMatMul")
def _matmul(
    g: Expansion,
    left: Value,
    right: Value,
    *,
    alpha: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
    transBatchA: Flag = 0,
    transBatchB: Flag = 0,
) -> Value:
    def laid(x: Value, is_transposed: int, has_rows_first: int) -> Value:
        axes = list(range(len(shape_of(x))))
        axes = [*axes[1:-1], 0, axes[-1]] if has_rows_first and len(axes) > 2 else axes
        axes = axes[:-2] + axes[-2:][::-1] if is_transposed else axes
        return x if axes == sorted(axes) else g.Transpose(x, perm=axes)

    result = g.MatMul(laid(left, transA, transBatchA), laid(right, transB, transBatchB))
    return result if alpha == 1 else g.Mul(result, like(alpha, result))


@expands("com.microsoft.FusedGemm")
def _gemm(
    g: Expansion,
    left: Value,
    right: Value,
    addend: Value | None,
    *,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Value:
    result = g.Gemm(left, right, addend, alpha=alpha, beta=beta, transA=transA, transB=transB)
    given = activation_alpha, activation_beta, activation_gamma
    return _activated(g, result, activation, [each for each in given if each is not None])


@expands("com.microsoft.FusedConv")
def _conv(
    g: Expansion,
    x: Value,
    weight: Value,
    bias: Value | None,
    residual: Value | None,
    *,
    activation: str | None = None,
    activation_params: list[float] | None = None,
    auto_pad: str | None = None,
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Value:
    window = {"kernel_shape": kernel_shape, "strides": strides, "dilations": dilations}
    result = g.Conv(x, weight, bias, auto_pad=auto_pad, pads=pads, group=group, **window)
    result = plus(g, result, residual)
    return _activated(g, result, activation, activation_params or []) if activation else result


def _activated(g: Expansion, x: Value, kind: str, parameters: list[float]) -> Value:
    if kind not in _ACTIVATIONS or len(parameters) != len(_ACTIVATIONS[kind]):
        raise Error(f"its activation {kind}, with {len(parameters)} parameters, is not supported")
    if kind == "Clip":
        return g.Clip(x, *(like(each, x) for each in parameters))
    return g[kind](x, **dict(zip(_ACTIVATIONS[kind], parameters, strict=True)))


@expands("SimplifiedLayerNormalization")  # ONNX Runtime puts this one in the standard domain.
def _rms_norm(
    g: Expansion,
    x: Value,
    scale: Value,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Value:
    return g.RMSNormalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)


@expands("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    g: Expansion, x: Value, skip: Value, scale: Value, bias: Value | None, *, epsilon: float = 1e-12
) -> list[Value | None]:
    total = g.Add(plus(g, x, bias), skip)
    return [g.RMSNormalization(total, scale, epsilon=epsilon), None, None, total]


@expands("com.microsoft.SkipLayerNormalization")
def _skip_layer_norm(
    g: Expansion,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None,
    bias: Value | None,
    *,
    epsilon: float = 1e-12,
) -> list[Value | None]:
    total = g.Add(plus(g, x, bias), skip)
    return [g.LayerNormalization(total, scale, shift, epsilon=epsilon), None, None, total]


@expands("com.microsoft.EmbedLayerNormalization")
def embedding(
    g: Expansion,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None,
    position_ids: Value | None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Flag = 1,  # Only ONNX Runtime's shape inference reads it.
) -> list[Value]:
    """The second result is the length of each sequence, which is 0 if there is no mask."""
    batch, length = shape_of(ids, 2)
    if (segment_ids is None) != (segments is None):
        raise Error("it needs both segment ids and their embeddings, or neither")
    places = g.Gather(positions, position_ids or g.Range(0, length, 1))
    total = plus(
        g, g.Add(g.Gather(words, ids), places), segments and g.Gather(segments, segment_ids)
    )
    if mask is None:
        lengths = g.Expand(0, [batch])
    else:
        ones = g.Cast(g.Equal(mask, like(1, mask)), to=DataType.FLOAT)
        lengths = g.ReduceSum(ones, [1], keepdims=0)
    result = g.LayerNormalization(total, scale, shift, epsilon=epsilon)
    return [result, g.Cast(lengths, to=DataType.INT32), total]
