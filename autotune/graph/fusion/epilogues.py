"""Moves elementwise steps into the epilogue of the call that makes their operand."""

import math
from dataclasses import replace

from autotune.graph.network import Call, Network
from autotune.ops.elementwise import Elementwise, Operand
from autotune.ops.epilogue import MOST_STEPS, PER_CHANNEL, PER_ELEMENT, PER_TENSOR, Fusable
from autotune.ops.functions import ARITHMETIC, RESCALING
from autotune.tensor import Tensor
from autotune.view import merged_axes

_COMMUTATIVE = ("add", "mul", "max", "min")


def fuse_epilogues(network: Network) -> None:
    """The fused call takes the elementwise one's place, where all its operands are ready."""
    readers = network.readers()
    producers: dict[str, Call] = {}
    for call in network.calls:
        if isinstance(call.workload, Elementwise) and len(call.workload.steps) == 1:
            for buffer in call.arguments:
                is_ours = buffer in producers and readers[buffer] == {call}
                if (
                    is_ours
                    and network.reads_in_order(call, buffer)
                    and _fuse(producers[buffer], call)
                ):
                    break
        if isinstance(call.workload, Fusable) and len(call.workload.epilogue) < MOST_STEPS:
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
    is_offered = function in ARITHMETIC or (main.accumulator == "int32" and function in RESCALING)
    if not is_chain or not is_offered or None in kinds or main.output.dtype == "int8":
        return False
    fused = replace(main, epilogue=(*main.epilogue, (function, *kinds)))
    taken = [tensor.dtype for tensor in fused.inputs.values()][len(producer.arguments) :]
    dtypes = [operands[each].dtype for each in given[1:] if isinstance(each, str)]
    if (fused.output.dtype, taken) != (dtype, dtypes):
        return False
    call.workload = fused
    call.arguments = producer.arguments + [buffer for buffer in read[1:] if buffer]
    call.nodes = list(dict.fromkeys(producer.nodes + call.nodes))
    return True


def _kind(operand: Operand, main: Fusable) -> str | None:
    shape, dtype = main.output.shape, operand.dtype
    before, (channels, *after) = shape[: main.channel_axis], shape[main.channel_axis :]
    by_channel = merged_axes([math.prod(before), channels, math.prod(after)], [0, 1, 0])
    if operand == Operand(dtype, channels, 0, by_channel):
        return PER_CHANNEL
    if operand.size == 1:
        return PER_TENSOR
    return PER_ELEMENT if operand == Operand.whole(Tensor(shape, dtype)) else None
