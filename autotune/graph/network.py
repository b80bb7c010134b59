"""A network is a list of calls of workloads on named buffers."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from autotune.extent import Sizes
from autotune.graph.decisions import Decisions
from autotune.ops.elementwise import Elementwise
from autotune.ops.workload import Workload
from autotune.tensor import Array, Tensor
from autotune.view import View


@dataclass(eq=False)
class Call:
    workload: Workload
    arguments: list[str]  # a buffer for each of the workload's inputs
    output: str
    nodes: list[str]  # the ONNX nodes that it computes

    def reads_in_order(self, buffer: str) -> bool:
        """Return whether element i of an elementwise call's result reads element i of `buffer`."""
        assert isinstance(self.workload, Elementwise)
        operands = zip(self.arguments, self.workload.operands, strict=True)
        return all(operand.is_whole for name, operand in operands if name == buffer)


@dataclass
class Network:
    calls: list[Call] = field(default_factory=list)  # in order; each writes a buffer of its own
    buffers: dict[str, Tensor] = field(default_factory=dict)
    weights: dict[str, Array] = field(default_factory=dict)  # what the constant buffers hold
    # The keys are ONNX names. Each input and output is the whole of a buffer of its own.
    inputs: dict[str, View] = field(default_factory=dict)
    outputs: dict[str, View] = field(default_factory=dict)
    values: dict[str, View] = field(default_factory=dict)
    # This maps a quantized uint8 buffer to the int8 one that is 128 less, which GEMMs read.
    signed: dict[str, str] = field(default_factory=dict)
    # For the buffer of a decoder's `present`, that of its past and the axis along which it grows.
    caches: dict[str, tuple[str, int]] = field(default_factory=dict)
    # The calls are right only at the sizes where each of these extents is at least 0. Each comes
    # with the reason.
    conditions: dict[int, str] = field(default_factory=dict)
    example: Sizes = field(default_factory=dict)  # Configs are looked up at these typical sizes.
    switches: Mapping[str, bool] = field(default_factory=dict)  # the inputs taken as constant
    decisions: Decisions = field(default_factory=Decisions)
    # Scheduling notes each weight's digest here, so that copies of the network need not hash it.
    digests: dict[str, str] = field(default_factory=dict)

    def readers(self) -> dict[str, set[Call | None]]:
        """Return the calls that read each buffer. None stands for the user, who reads outputs."""
        readers = defaultdict(set, {view.buffer: {None} for view in self.outputs.values()})
        for call in self.calls:
            for buffer in call.arguments:
                readers[buffer].add(call)  # type: ignore[arg-type]
        return readers  # type: ignore[return-value]

    def prune(self) -> None:
        """Drop the calls and the weights that no output depends on."""
        needed, kept = {view.buffer for view in self.outputs.values()}, []
        for call in reversed(self.calls):
            if call.output in needed:
                needed.update(call.arguments)
                kept.append(call)
        self.calls = kept[::-1]
        self.weights = {name: array for name, array in self.weights.items() if name in needed}
