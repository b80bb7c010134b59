"""This pass moves elementwise steps into the epilogue of the call that makes their operand."""

import math

from autotune.graph.network import Call, Network
from autotune.ops.elementwise import Elementwise
from autotune.ops.epilogue import PER_CHANNEL, PER_ELEMENT, PER_TENSOR, Fusable
from autotune.view import View

_COMMUTATIVE = ("add", "mul", "max", "min")


def fuse_epilogues(network: Network) -> None:
    """The fused call takes the elementwise one's place, where all its operands are ready."""
    readers = network.readers()
    producers: dict[str, Call] = {}
    for call in network.calls:
        if isinstance(call.workload, Elementwise) and len(call.workload.steps) == 1:
            for buffer in call.arguments:
                is_ours = buffer in producers and readers[buffer] == {call}
                if is_ours and call.reads_in_order(buffer) and _fuse(producers[buffer], call):
                    break
        if isinstance(call.workload, Fusable):
            producers[call.output] = call


def _fuse(producer: Call, call: Call) -> bool:
    main, workload = producer.workload, call.workload
    assert isinstance(main, Fusable) and isinstance(workload, Elementwise)
    [(function, given, dtype)] = workload.steps
    buffers = dict(zip(workload.inputs, call.arguments, strict=True))
    operands = dict(zip(workload.inputs, workload.operands, strict=True))
    if function in _COMMUTATIVE and buffers.get(str(given[0])) != producer.output:
        given = given[::-1]
    read = [buffers.get(str(each)) for each in given]
    kinds = [_kind(operands[each], main) if isinstance(each, str) else each for each in given[1:]]
    is_chain = read[0] == producer.output and producer.output not in read[1:]
    if not is_chain or "" in kinds or not (fused := main.followed_by(function, *kinds)):
        return False
    taken = [tensor.dtype for tensor in fused.inputs.values()][len(producer.arguments) :]
    dtypes = [operands[each].dtype for each in given[1:] if isinstance(each, str)]
    if (fused.output.dtype, taken) != (dtype, dtypes):
        return False
    call.workload = fused
    call.arguments = producer.arguments + [buffer for buffer in read[1:] if buffer]
    call.nodes = list(dict.fromkeys(producer.nodes + call.nodes))
    return True


def _kind(operand: View, main: Fusable) -> str:
    """Return the kind of epilogue operand that reads the same elements, or "" if none does."""
    shape = main.output.shape
    before, (channels, *after) = shape[: main.channel_axis], shape[main.channel_axis :]
    axes = [(math.prod(before), 0), (channels, 1), (math.prod(after), 0)]
    if operand.buffer_size == channels and operand == operand.with_axes(axes).merged():
        return PER_CHANNEL
    if operand.buffer_size == 1:
        return PER_TENSOR
    return PER_ELEMENT if operand.is_whole else ""
