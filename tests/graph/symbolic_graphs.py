"""Gives a model's inputs symbolic dimensions, and computes its calls at any size with NumPy."""

import numpy as np
import onnx

from autotune.extent import NeedsSize, at, evaluator
from autotune.graph.scheduling import _needs_elements
from autotune.runtime.signature import by_shape, sizes_matching
from tests.graph.networks import compiler


def opened(proto, name_of):
    """Return a copy whose input dimensions are named by `name_of(input, axis, size)`, if at all."""
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    weights = {each.name for each in copy.graph.initializer}
    for value in (each for each in copy.graph.input if each.name not in weights):
        for axis, size in enumerate(value.type.tensor_type.shape.dim):
            if size.dim_value and (name := name_of(value.name, axis, size.dim_value)):
                size.dim_param = name
    return copy


def symbolic_network(proto, feeds, target):
    """Return None if the model would be compiled for each size."""
    maker = compiler(proto, target)
    maker.preferred_sizes = maker.signature.sizes({n: np.shape(x) for n, x in feeds.items()})
    try:
        return maker.network(maker.signature.shapes)
    except NeedsSize:
        return None


def results_at(network, feeds):
    """Return the outputs, or None if the network says that it does not serve these sizes."""
    if (
        sizes := sizes_matching(
            by_shape(network.inputs), {n: np.shape(x) for n, x in feeds.items()}
        )
    ) is None:
        return None
    conditions = [
        *network.conditions,
        *(c for call in network.calls for c in _needs_elements(call)),
    ]
    if min(map(evaluator(sizes), conditions), default=0) < 0:
        return None
    held = {
        name: np.empty(*at(t, sizes))
        for name, t in network.buffers.items()
        if not at(t.size, sizes)
    }
    held |= network.weights | {network.inputs[name].buffer: x for name, x in feeds.items()}
    for call in network.calls:
        if (workload := at(call.workload, sizes)).output.size:
            for view in getattr(workload, "input_views", ()) or _operand_views(workload):
                view.check()
            given = zip(call.arguments, workload.inputs.values(), strict=True)
            arrays = [np.ravel(held[n])[: each.size].reshape(each.shape) for n, each in given]
            with np.errstate(all="ignore"):
                held[call.output] = workload.reference(*arrays).astype(workload.output.dtype)
    views = at(list(network.outputs.values()), sizes)
    return [view.read(np.asarray(held[view.buffer])) for view in views]


def _operand_views(workload):
    return workload.operands if workload.op == "elementwise" else ()
