"""These functions translate attention, and PyTorch's own layers around it."""

import math
from typing import Any

import torch
from onnx_ir import Value

from autotune.errors import Error
from autotune.extent import is_symbolic
from autotune.torch.backend.aten import UNREAD, translates
from autotune.torch.backend.aten.movement import split, transpose
from autotune.torch.backend.aten.products import linear
from autotune.torch.backend.aten.reductions import layer_norm
from autotune.torch.backend.writer import Writer, shape_of
from autotune.view import broadcast, same_size


@translates("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    w: Writer,
    query: Value,
    key: Value,
    value: Value,
    dropout: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> Value:
    same_size(shape_of(key)[2], shape_of(value)[2])  # PyTorch does not check this as it traces.
    if is_symbolic(batches := [shape_of(each)[0] for each in (query, key, value)]):
        same_size(*batches)
    if attn_mask and is_symbolic(shape_of(attn_mask)):
        broadcast(shape_of(attn_mask), (*shape_of(query)[:3], shape_of(key)[2]))
    # ONNX would hide the keys past the end of a mask, where PyTorch broadcasts it.
    mask = attn_mask and w.expand(attn_mask, (*shape_of(attn_mask)[:-1], shape_of(key)[2]))
    scale = shape_of(query)[3] ** -0.5 if scale is None else float(scale)
    result = w.op("Attention", query, key, value, mask, scale=scale, is_causal=int(is_causal))
    return w.shaped(result, (*shape_of(query)[:3], shape_of(value)[3]))


@translates("_scaled_dot_product_flash_attention")
def _flash(
    w: Writer,
    query: Value,
    key: Value,
    value: Value,
    dropout: float,
    is_causal: bool,
    returns_mask: bool,
    *,
    scale: Any,
) -> Value:
    """CUDA's flash attention aligns a causal mask at the lower right, unlike all the others."""
    if is_causal and shape_of(query)[2] != shape_of(key)[2]:
        raise Error("there is no kernel for a causal mask that is aligned at the lower right")
    return _attention(w, query, key, value, dropout, is_causal, scale=scale)


@translates("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def _biased(
    w: Writer,
    query: Value,
    key: Value,
    value: Value,
    bias: Any,
    returns_sums: bool,
    dropout: float,
    is_causal: bool,
    returns_mask: bool = False,
    *,
    scale: Any,
) -> Value:
    return _attention(w, query, key, value, dropout, is_causal, attn_mask=bias, scale=scale)


@translates("_native_multi_head_attention")
def _multi_head(
    w: Writer, query: Value, key: Value, value: Value, size: int, heads: int, *rest: Any
) -> Value:
    """Translate the fast path of `nn.MultiheadAttention`."""
    if len(rest) != 8:
        raise Error(UNREAD)
    # The two flags are about the second result, which PyTorch must compute if it is used.
    weight, bias, out_weight, out_bias, mask, _, _, mask_type = rest
    batch, length, _ = shape_of(query)
    if query is key is value:
        projected = split(w, linear(w, query, weight, bias), size, -1)
    else:
        thirds = (split(w, each, size, 0) for each in (weight, bias))
        projected = [linear(w, *each) for each in zip((query, key, value), *thirds, strict=True)]
    by_head = (batch, length, heads, size // heads)
    query, key, value = (transpose(w, w.reshape(each, by_head), 1, 2) for each in projected)
    scores = w.op("Mul", w.op("MatMul", query, transpose(w, key, -1, -2)), by_head[3] ** -0.5)
    if mask is not None:
        scores = w.op("Add", scores, _masking(w, mask, mask_type))
    result = w.op("MatMul", w.op("Softmax", scores, axis=-1), value)
    result = transpose(w, w.shaped(result, shape_of(value)), 1, 2)
    return linear(w, w.reshape(result, (batch, length, size)), out_weight, out_bias)


def _masking(w: Writer, mask: Value, mask_type: int | None) -> Value:
    """Type 1 is a mask of each batch's keys. Whatever is not zero is masked."""
    if mask_type is None:
        raise Error("its mask has no type")
    if mask_type == 1:
        batch, keys = shape_of(mask)
        mask = w.reshape(w.cast(mask, torch.bool), (batch, 1, 1, keys))
    return w.op("Where", w.cast(mask, torch.bool), -math.inf, 0)


@translates("_transformer_encoder_layer_fwd")
def _encoder_layer(w: Writer, x: Value, size: int, heads: int, *rest: Any) -> Value:
    """Translate the fast path of `nn.TransformerEncoderLayer`."""
    if len(rest) != 17:
        raise Error(UNREAD)
    projections, (is_gelu, is_norm_first, epsilon) = rest[:4], rest[4:7]
    first_norm, second_norm, widening, narrowing = (rest[n : n + 2] for n in (7, 9, 11, 13))
    mask, mask_type = rest[15:]

    def attend(x: Value) -> Value:
        return _multi_head(w, x, x, x, size, heads, *projections, mask, False, False, mask_type)

    def feed_forward(x: Value) -> Value:
        wide = linear(w, x, *widening)
        active = w.op("Gelu" if is_gelu else "Relu", wide)
        return linear(w, w.shaped(active, shape_of(wide)), *narrowing)

    def normalized(x: Value, norm: tuple[Any, ...]) -> Value:
        return w.shaped(layer_norm(w, x, [size], norm[0], norm[1], epsilon), w.result.shape)

    for block, norm in (attend, first_norm), (feed_forward, second_norm):
        if is_norm_first:
            x = w.op("Add", x, block(normalized(x, norm)))
        else:
            x = normalized(w.op("Add", x, block(x)), norm)
    return x
