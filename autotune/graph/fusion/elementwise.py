"""This pass merges an elementwise call into the only call that reads its result.

A call that makes a single number is merged into every elementwise call that reads it.
"""

from autotune.graph.network import Call, Network
from autotune.ops.elementwise import Elementwise
from autotune.ops.epilogue import MOST_STEPS
from autotune.ops.functions import Operation, result_name
from autotune.view import View

_MOST_OPERANDS = 12


def fuse_elementwise(network: Network) -> None:
    """Work backwards, so that a result's two readers may already have been merged into one."""
    readers = network.readers()
    producers = {c.output: c for c in network.calls if isinstance(c.workload, Elementwise)}

    def can_merge(call: Call, buffer: str) -> bool:
        if buffer not in producers or _is_round_trip(producers[buffer], call):
            return False
        pair = [_elementwise(each) for each in (call, producers[buffer])]
        is_small = sum(len(each.operands) for each in pair) <= _MOST_OPERANDS
        is_short = sum(len(each.steps) for each in pair) <= MOST_STEPS
        if readers[buffer] == {call} and call.reads_in_order(buffer):
            return is_small and is_short
        # A CPU takes whole vectors only where all is float32.
        keeps_vectors = pair[1].dtypes == {"float32"} or pair[0].dtypes != {"float32"}
        return is_small and is_short and pair[1].output.size == 1 and keeps_vectors

    for call in reversed(network.calls):
        while call.output in producers:
            if not (buffer := next((b for b in call.arguments if can_merge(call, b)), None)):
                break
            producer = producers[buffer]
            readers[buffer].discard(call)
            for argument in producer.arguments:
                readers[argument].add(call)
                if not readers[buffer]:
                    readers[argument].discard(producer)
            if not readers[buffer]:
                del producers[buffer]
            _merge(producer, call)


def _is_round_trip(producer: Call, call: Call) -> bool:
    """Merged steps compute in float32, so a cast to float16 and back must be stored to round."""
    last = [(step.function, step.dtype) for step in _elementwise(producer).steps[-1:]]
    buffers = dict(zip(call.workload.inputs, call.arguments, strict=True))
    casts = (step.operands[0] for step in _elementwise(call).steps if step.function == "cast")
    return last == [("cast", "float16")] and producer.output in map(buffers.get, map(str, casts))


def _merge(producer: Call, call: Call) -> None:
    operands: dict[tuple[str, View], str] = {}
    steps: list[Operation] = []
    size = call.workload.output.size

    def append(source: Call, known: dict[str, str]) -> str:
        """Add a call's operands and steps under new names, and return its result's."""
        workload = _elementwise(source)
        own = workload.operands
        if workload.output.size != size:
            own = tuple(each.expanded([size]) for each in own)
        names = {
            name: known.get(buffer) or operands.setdefault((buffer, operand), f"a{len(operands)}")
            for name, buffer, operand in zip(workload.inputs, source.arguments, own, strict=True)
        }
        for number, step in enumerate(workload.steps):
            given = tuple(names[each] if isinstance(each, str) else each for each in step.operands)
            names[f"v{number}"] = f"v{len(steps)}"
            steps.append(step._replace(operands=given))
        return names[result_name(workload.steps, "a0")]

    append(call, {producer.output: append(producer, {})})
    call.workload = Elementwise(tuple(operand for _, operand in operands), tuple(steps))
    call.arguments = [buffer for buffer, _ in operands]
    call.nodes = list(dict.fromkeys(producer.nodes + call.nodes))


def _elementwise(call: Call) -> Elementwise:
    assert isinstance(call.workload, Elementwise)
    return call.workload
