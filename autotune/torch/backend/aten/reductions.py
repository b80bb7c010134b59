"""These functions translate reductions, softmax and the norms."""

import math
from typing import Any

import numpy as np
import torch
from onnx_ir import Value

from autotune.errors import Error
from autotune.torch.backend.aten import UNREAD, translates
from autotune.torch.backend.aten.elementwise import rsqrt
from autotune.torch.backend.writer import Writer, numpy_dtype, shape_of

_REDUCERS = {"sum": "ReduceSum", "mean": "ReduceMean", "amax": "ReduceMax", "amin": "ReduceMin"}


@translates(*_REDUCERS)
def _reduce(
    w: Writer, x: Value, axes: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Value:
    return w.op(_REDUCERS[w.kind], w.cast(x), axes or None, keepdims=int(keepdim))


@translates("linalg_vector_norm")
def _vector_norm(
    w: Writer, x: Value, power: float, axes: Any, keepdim: bool, *, dtype: Any
) -> Value:
    if power != 2:
        raise Error("there is a kernel only for the Euclidean norm")
    wide = w.cast(x, torch.float32)
    total = w.op("ReduceSum", w.op("Mul", wide, wide), axes or None, keepdims=int(keepdim))
    return w.op("CastLike", w.op("Sqrt", total), 0)


@translates("_softmax", "_log_softmax")
def _softmax(w: Writer, x: Value, axis: int, half_to_float: bool) -> Value:
    return w.op("Softmax" if w.kind == "_softmax" else "LogSoftmax", w.cast(x), axis=axis)


@translates("_safe_softmax")
def safe_softmax(w: Writer, x: Value, axis: int, dtype: Any = None) -> Value:
    """A row that is all -inf gives zeros, but a row that has a NaN gives NaN."""
    scores = w.cast(x)
    is_masked = w.op("Equal", w.op("ReduceMax", scores, [axis]), -math.inf)
    return w.op("Where", is_masked, 0, w.op("Softmax", scores, axis=axis))


@translates("native_layer_norm")
def layer_norm(w: Writer, x: Value, shape: list[int], weight: Any, bias: Any, eps: float) -> Value:
    scale, shift = w.cast(1 if weight is None else weight), bias and w.cast(bias)
    return w.op("LayerNormalization", x, scale, shift, axis=-len(shape), epsilon=float(eps))


@translates("_fused_rms_norm")
def _rms_norm(w: Writer, x: Value, shape: list[int], weight: Any, eps: float | None) -> Value:
    wide, axes = w.cast(x, torch.float32), list(range(-len(shape), 0))
    small = w.cast(torch.finfo(torch.float32).eps if eps is None else eps, torch.float32)
    mean = w.op("Add", w.op("ReduceMean", w.op("Mul", wide, wide), axes), small)
    result = w.op("CastLike", w.op("Mul", wide, rsqrt(w, mean)), 0)
    return result if weight is None else w.op("Mul", result, w.cast(weight))


@translates("native_group_norm")
def _group_norm(
    w: Writer,
    x: Value,
    weight: Any,
    bias: Any,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> Value:
    grouped = w.reshape(x, (batch, groups, channels // groups, pixels))
    result = layer_norm(w, grouped, [channels // groups, pixels], None, None, eps)
    return _affine(w, w.reshape(result, shape_of(x)), weight, bias)


@translates("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
def _batch_norm(
    w: Writer,
    x: Value,
    weight: Any,
    bias: Any,
    mean: Value,
    variance: Value,
    momentum: float,
    eps: float,
) -> Value:
    dtype = numpy_dtype(w.result.dtype)
    scale = weight or w.constant(np.ones(shape_of(mean), dtype))
    shift = bias or w.constant(np.zeros(shape_of(mean), dtype))
    return w.op("BatchNormalization", x, scale, shift, mean, variance, epsilon=float(eps))


@translates("native_batch_norm", "cudnn_batch_norm", "_native_batch_norm_legit")
def _any_batch_norm(w: Writer, x: Value, weight: Any, bias: Any, *rest: Any) -> Value:
    """An instance norm arrives as one in training mode, with a batch of 1 and no statistics."""
    if len(rest) not in (3, 5):
        raise Error(UNREAD)
    given: list[Any] = [None, None, *rest]  # One overload has no statistics.
    mean, variance, is_training, momentum, eps = given[-5:]
    if not is_training:
        return _batch_norm(w, x, weight, bias, mean, variance, momentum, eps)
    if mean or variance or shape_of(x)[0] != 1:
        raise Error("it is in training mode")
    result = layer_norm(w, x, list(shape_of(x)[2:]), None, None, eps)
    return _affine(w, result, weight, bias)


def _affine(w: Writer, x: Value, weight: Value | None, bias: Value | None) -> Value:
    by_channel = (w.result.shape[1], *[1] * (len(w.result.shape) - 2))
    for kind, operand in ("Mul", weight), ("Add", bias):
        x = x if operand is None else w.op(kind, x, w.reshape(w.cast(operand), by_channel))
    return x
