"""This module puts a network's programs in order, and finds a place for each buffer."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

from autotune.dispatch import Selection
from autotune.graph.network import Call, Network
from autotune.graph.packing import digest, packed_names
from autotune.ops.movement import FAULT, Take
from autotune.ops.workload import Workload
from autotune.runtime.faults import IndexOutOfRange, fault_message
from autotune.runtime.schedule import Schedule, Step, Weights, assemble
from autotune.tensor import Array


def make_schedule(
    network: Network, select: Callable[[Workload], Selection]
) -> tuple[Schedule, Weights]:
    """Make a step of each call. `select` gives the template and config that compute a workload."""
    select = cache(select)
    names = {buffer: _content_name(array) for buffer, array in network.weights.items()}
    weights = {names[buffer]: array for buffer, array in network.weights.items()}
    buffers = {names.get(name, name): tensor for name, tensor in network.buffers.items()}
    steps = []
    for call in network.calls:
        workload = _with_index_check(call, network.weights)
        steps.append(step := _step(replace(call, workload=workload), select(workload), names))
        buffers |= {step.buffers[name]: tensor for name, tensor in step.program.scratch.items()}
    stored = {call.output for call in network.calls}
    values = {name: view for name, view in network.values.items() if view.buffer in stored}
    signed = {
        name: view._replace(buffer=network.signed[view.buffer], dtype="int8")
        for name, view in network.values.items()
        if view.buffer not in stored and network.signed.get(view.buffer) in stored
    }
    ends = network.inputs, network.outputs
    return assemble(steps, buffers, *ends, weights, values, signed), weights


def _step(call: Call, selection: Selection, constants: dict[str, str]) -> Step:
    program = selection.program
    given = dict(zip(call.workload.inputs, call.arguments, strict=True))
    buffers = {name: constants.get(buffer, buffer) for name, buffer in given.items()}
    buffers |= {"out": call.output} | {name: f"{call.output} {name}" for name in program.scratch}
    if FAULT in program.temporaries:
        buffers[FAULT] = FAULT  # All steps share it, so the host reads one word.
    is_weight_fixed = given.get("weight") in constants
    if program.packing and is_weight_fixed:
        buffers |= packed_names(program, selection.template.target, buffers["weight"])
    return selection.step(call.workload, call.nodes, buffers, is_weight_fixed)


def _content_name(array: Array) -> str:
    return digest(f"{array.dtype} {array.size} {digest(array.data)}".encode())


def _with_index_check(call: Call, weights: Mapping[str, Array]) -> Workload:
    """Return the call's workload. Constant indices are checked now, and others as it runs."""
    take = call.workload
    if not isinstance(take, Take):
        return take
    if (known := weights.get(call.arguments[1])) is None:
        return replace(take, checked=True)
    indices, length = known.reshape(-1)[: take.inputs["indices"].size], take.data[1]
    if indices.min() < -length or indices.max() >= length:
        raise IndexOutOfRange(fault_message([call.nodes], length))
    return take
