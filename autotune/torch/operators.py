"""Each custom operator runs a small graph on the backend.

Exported programs hold these signatures. `padding` is top, left, bottom, right. The arguments from
`mean` to `epsilon` are those of a batch norm that follows. `logs` is a list of paths, joined as in
AUTOTUNE_LOGS. `require` is not applied, because its records were for other workloads.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, fx, nn

from autotune.errors import Error
from autotune.torch.runner import Settings

_GRAPHS_KEPT = 512

aten = torch.ops.aten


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
) -> Tensor:
    attributes = tuple(stride), tuple(padding), tuple(dilation), groups, epsilon, relu
    return _run(_trace_conv2d, attributes, logs, data, weight, bias, scale, shift, mean, variance)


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
) -> Tensor:
    return _run(
        _trace_dense, (epsilon, relu), logs, data, weight, bias, scale, shift, mean, variance
    )


@torch.library.custom_op("autotune::softmax", mutates_args=())
def softmax(
    data: Tensor, axis: int, log: bool = False, logs: str = "", require: str = ""
) -> Tensor:
    return _run(_trace_softmax, (axis, log), logs, data)


def _trace_conv2d(attributes: Any, data: Any, weight: Any, bias: Any, *norm: Any) -> Any:
    stride, (top, left, bottom, right), dilation, groups, epsilon, relu = attributes
    if (top, left) != (bottom, right):
        data = aten.constant_pad_nd.default(data, [left, right, top, bottom])
        top = left = 0
    geometry = stride, [top, left], dilation, False, [0, 0], groups
    return _epilogue(aten.convolution.default(data, weight, bias, *geometry), norm, epsilon, relu)


def _trace_dense(attributes: Any, data: Any, weight: Any, bias: Any, *norm: Any) -> Any:
    result = aten.mm.default(data, aten.t.default(weight))
    return _epilogue(result if bias is None else aten.add.Tensor(result, bias), norm, *attributes)


def _trace_softmax(attributes: Any, data: Any) -> Any:
    axis, is_log = attributes
    return (aten._log_softmax if is_log else aten._softmax).default(data, axis, False)


def _epilogue(result: Any, norm: tuple[Any, ...], epsilon: float, relu: bool) -> Any:
    if norm[-1] is not None:
        result = aten._native_batch_norm_legit_no_training.default(result, *norm, 0.0, epsilon)[0]
    return aten.relu.default(result) if relu else result


def _run(trace: Callable[..., Any], attributes: Any, logs: str, *tensors: Any) -> Tensor:
    layer = [each for each in tensors[:3] if each is not None]
    if len({(each.dtype, each.device) for each in layer}) > 1:
        kinds = ", ".join(f"{each.dtype} on {each.device}" for each in layer)
        raise Error(f"a layer's input and weights must be alike, not {kinds}")
    # The key holds what Dynamo would guard. The graph itself tells the sizes of its data apart.
    given = [None if x is None else (x.shape, x.stride(), x.dtype) for x in tensors[1:]]
    layouts = (tensors[0].dtype, tensors[0].device), *given
    # A weight that is no parameter is seldom seen twice, so it is not kept packed.
    is_constant = len(layer) > 1 and all(isinstance(each, nn.Parameter) for each in layer[1:])
    graph = _graph(trace, attributes, logs, layouts, is_constant)
    with torch.no_grad():
        result: Tensor = graph(*(each for each in tensors if each is not None))
    return result.contiguous()


@lru_cache(_GRAPHS_KEPT)
def _graph(
    trace: Callable[..., Any], attributes: Any, logs: str, layouts: Any, is_constant: bool
) -> Callable[..., Any]:
    from autotune.torch.backend.captured import CapturedGraph

    tracer = fx.proxy.GraphAppendingTracer(graph := fx.Graph())
    inputs = [x and fx.Proxy(graph.placeholder(f"x{n}"), tracer) for n, x in enumerate(layouts)]
    weights = list(range(1, len(graph.nodes))) if is_constant else []
    graph.output(trace(attributes, *inputs).node)
    return CapturedGraph(fx.GraphModule({}, graph), weights, Settings.of_joined(logs).options())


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
