"""This pass joins a depthwise convolution to the 1×1 one that alone reads it, on CPUs only."""

import numpy as np

from autotune.extent import at, symbols_in
from autotune.graph.network import Call, Network
from autotune.ops.convolution import Conv2d
from autotune.ops.epilogue import PER_CHANNEL
from autotune.ops.products import Dense
from autotune.ops.separable import separable_conv2d
from autotune.target import Target
from autotune.tensor import Tensor

_ROWS_PER_CORE = 3  # with fewer, the cores cannot share the rows evenly
_LONGEST_ROW = 32 * 1024  # floats, which leaves most of a core's cache to the weights
# The joined kernel computes in float32. With more filters than this, a matrix unit saves more than
# it costs to store the depthwise result.
_MOST_FILTERS = 32
_TYPICAL_SIZE = 256  # for a symbolic batch, height or width


def fuse_separable(network: Network, target: Target) -> None:
    readers, takes = network.readers(), network.decisions.takes
    for first in network.calls:
        second, *others = readers[first.output]
        if not second or others or not _is_pair(first, second):
            continue
        fills_a_vector = first.workload.output.shape[-1] >= max(target.vector_width, 4)
        if fills_a_vector and takes("fuse_separable", _pays(first, second, target)):
            _fuse(first, second, network)


def _is_pair(first: Call, second: Call) -> bool:
    conv, product = first.workload, second.workload
    return (
        isinstance(conv, Conv2d)
        and isinstance(product, Dense)
        and conv.is_depthwise
        and (conv.layout, conv.dtype) == ("NHWC", "float32")
        and conv.sizes.channels == conv.sizes.filters == product.sizes.k
        and product.main_inputs["data"].size == conv.output.size  # a crop reads only its start
        and not (conv.bias or conv.activation or product.bias or product.activation)
        and len(conv.operands) == _has_bias(conv)
        and first.output not in second.arguments[1:]
    )


def _pays(first: Call, second: Call, target: Target) -> bool:
    product = second.workload
    assert isinstance(product, Dense)
    if product.precision and product.sizes.n > _MOST_FILTERS:
        return False
    shape = first.workload.output.shape
    batch, height, width, channels = at(shape, dict.fromkeys(symbols_in(shape), _TYPICAL_SIZE))
    is_shared_evenly = batch * height >= _ROWS_PER_CORE * target.compute_units
    return is_shared_evenly and channels * width <= _LONGEST_ROW


def _has_bias(conv: Conv2d) -> bool:
    return conv.epilogue[:1] == (("add", PER_CHANNEL),)


def _fuse(first: Call, second: Call, network: Network) -> None:
    conv, product = first.workload, second.workload
    assert isinstance(conv, Conv2d) and isinstance(product, Dense)
    data, taps, *bias = first.arguments
    if not bias:
        bias = [name := f"{conv.groups} zeros"]
        network.weights[name] = np.zeros(conv.groups, np.float32)
        network.buffers[name] = Tensor((conv.groups,), "float32")
    second.workload = separable_conv2d(
        conv.data,
        conv.weight[:2],
        product.sizes.n,
        stride=conv.stride,
        padding=conv.padding,
        dilation=conv.dilation,
        between=conv.epilogue[_has_bias(conv) :],
        epilogue=product.epilogue,
    )
    second.arguments = [data, second.arguments[1], taps, *bias, *second.arguments[2:]]
    second.nodes = first.nodes + second.nodes
