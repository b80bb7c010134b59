"""This pass stores the constant weights of dense layers in 8 or 4 bits."""

from collections.abc import Collection
from dataclasses import fields, replace

import numpy as np

from autotune.extent import is_symbolic
from autotune.graph.network import Call, Network
from autotune.graph.quantizer import quantized
from autotune.ops import arguments
from autotune.ops.movement import Take
from autotune.ops.products import Dense
from autotune.ops.quantization import IN_SCALE, Quantization
from autotune.ops.quantized_dense import QuantizedDense
from autotune.target import Target
from autotune.tensor import Array

KINDS = {"int8": Quantization(8, 64, IN_SCALE), "int4": Quantization(4, 32, IN_SCALE)}
_LARGEST = 2.0**126  # A level may stand for a little more than the largest weight of its block.


def quantize_weights(
    network: Network, kind: str, target: Target, calls: Collection[Call] | None = None
) -> None:
    """Quantize the weights of these calls in place, or else of all that `can_quantize` allows.

    An embedding table that is tied to one of them is then read from the same narrow copy.
    """
    quantization = KINDS[arguments.one_of("weights", kind, KINDS)]
    tables = [call for call in network.calls if _table(network, call) is not None]
    for call in network.calls if calls is None else calls:
        if not can_quantize(network, call, kind):
            continue
        dense, weight = call.workload, _weight(network, call)
        assert weight is not None
        if (name := f"{call.arguments[1]} {weight.shape} {kind}") not in network.weights:
            levels = quantized(weight, quantization.bits, quantization.block)
            network.weights[name] = quantization.packed(levels)
            network.buffers[name] = quantization.tensor(weight.shape)
        given = {each.name: getattr(dense, each.name) for each in fields(dense)}
        call.workload = QuantizedDense(**given, quantization=quantization)
        call.arguments = [call.arguments[0], name, *call.arguments[2:]]
        for gather in tables:
            if (table := _table(network, gather)) is not None and np.array_equal(table, weight):
                assert isinstance(gather.workload, Take)
                gather.workload = replace(gather.workload, quantization=quantization)
                gather.arguments = [name, *gather.arguments[1:]]
    network.prune()


def can_quantize(network: Network, call: Call, kind: str) -> bool:
    """A weight stays as it is if no level stands for one of its values, or if it is too thin."""
    if (weight := _weight(network, call)) is None:
        return False
    is_smaller = KINDS[kind].tensor(weight.shape).nbytes < weight.nbytes * 3 // 4
    return is_smaller and float(weight.min()) > -_LARGEST and float(weight.max()) < _LARGEST


def _weight(network: Network, call: Call) -> Array | None:
    dense = call.workload
    if not isinstance(dense, Dense) or dense.accumulator != "float32":
        return None
    return _constant(network, call.arguments[1], *dense.weight)


def _table(network: Network, call: Call) -> Array | None:
    take = call.workload
    if not isinstance(take, Take) or (take.data[0], take.taps, take.quantization) != (1, 1, None):
        return None
    return _constant(network, call.arguments[0], *take.data[1:])


def _constant(network: Network, buffer: str, rows: int, columns: int) -> Array | None:
    """Return the matrix at the start of a constant buffer, unless its shape is symbolic."""
    array = network.weights.get(buffer)
    if array is None or is_symbolic(rows, columns):
        return None
    return array.ravel()[: rows * columns].reshape(rows, columns)
