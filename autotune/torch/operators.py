"""The custom operators and their shape functions. Exported programs hold these signatures.

`logs` is a list of paths, joined as in AUTOTUNE_LOGS; `padding` is top, left, bottom, right.
From `mean` to `epsilon`, the arguments are those of a batch norm that follows.
"""

import torch
from torch import Tensor

from autotune import ops
from autotune.torch.kernels import Weights, run


@torch.library.custom_op("autotune::conv2d", mutates_args=())
def conv2d(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    relu: bool = False,
    logs: str = "",
    require: str = "",
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    epsilon: float = 1e-5,
    freeze: bool = False,
    exact: bool = False,
) -> Tensor:
    if not len(data):
        return _conv2d_shape(data, weight, bias, stride, padding, dilation)
    weights = Weights(weight, bias, mean, variance, scale, shift, epsilon, freeze)
    steps = {"stride": tuple(stride), "padding": tuple(padding), "dilation": tuple(dilation)}
    options = {"groups": groups, **steps, **_fused(weights, relu)}
    return run(ops.conv2d, logs, require, data, weights, exact=exact, **options)


@torch.library.custom_op("autotune::dense", mutates_args=())
def dense(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    relu: bool = False,
    logs: str = "",
    require: str = "",
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    epsilon: float = 1e-5,
    freeze: bool = False,
) -> Tensor:
    if not len(data):
        return _dense_shape(data, weight)
    weights = Weights(weight, bias, mean, variance, scale, shift, epsilon, freeze)
    return run(ops.dense, logs, require, data, weights, **_fused(weights, relu))


@torch.library.custom_op("autotune::softmax", mutates_args=())
def softmax(
    data: Tensor, axis: int, log: bool = False, logs: str = "", require: str = ""
) -> Tensor:
    if not data.numel():
        return _softmax_shape(data)
    return run(ops.softmax, logs, require, data, None, axis=axis, log=log)


def _fused(weights: Weights, relu: bool) -> dict[str, object]:
    has_bias = weights.bias is not None or weights.mean is not None
    return {"bias": has_bias, "activation": "relu" if relu else None}


def _conv2d_shape(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    *others: object,
) -> Tensor:
    image = []
    for axis in (0, 1):
        padded = padding[axis] + data.shape[2 + axis] + padding[2 + axis]
        window = (weight.shape[2 + axis] - 1) * dilation[axis] + 1
        image.append((padded - window) // stride[axis] + 1)
    return data.new_empty((data.shape[0], weight.shape[0], *image))


def _dense_shape(data: Tensor, weight: Tensor, *others: object) -> Tensor:
    return data.new_empty((data.shape[0], weight.shape[0]))


def _softmax_shape(data: Tensor, *others: object) -> Tensor:
    return data.new_empty(data.shape)


conv2d.register_fake(_conv2d_shape)
dense.register_fake(_dense_shape)
softmax.register_fake(_softmax_shape)
