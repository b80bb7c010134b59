"""A network as plain data: programs in order, and a place for every buffer that they name."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from autotune.dispatch import Selection
from autotune.graph import arena
from autotune.graph.index_checks import fault_message, with_index_check
from autotune.graph.network import Call, Network
from autotune.graph.packing import digest, packed_names
from autotune.graph.validation import validate
from autotune.ops.movement import FAULT, Take
from autotune.ops.workload import Workload
from autotune.plan import Launch, Program
from autotune.space import Config
from autotune.tensor import Array, Tensor
from autotune.view import View

Weights = dict[str, Array]


@dataclass(frozen=True)
class Step:
    nodes: list[str]
    workload: Workload
    template: str
    config: Config
    origin: str
    program: Program
    buffers: dict[str, str]  # the schedule's name for each of the program's
    packing: tuple[Launch, ...]  # the program's, where the weight is constant: they run once
    launches: tuple[Launch, ...]  # of each run


@dataclass(frozen=True)
class Schedule:
    """A buffer is an input, an output, in the arena, constant, or the fault word `FAULT`.

    A constant one is named after what it holds, so that schedules can share it. It is a weight,
    or is written by a step's packing.
    """

    steps: list[Step]
    inputs: dict[str, View]  # by ONNX name
    outputs: dict[str, View]
    values: dict[str, View]  # those that the steps store
    buffers: dict[str, Tensor]
    offsets: dict[str, int]
    arena_bytes: int
    constants: list[str]  # that a run reads, which an unpacked weight need not be
    signed: dict[str, View]  # the uint8 values that are stored only as the int8 that is 128 less

    def __post_init__(self) -> None:
        validate(self)

    @property
    def fault_messages(self) -> dict[int, str]:
        """What each value of the fault word means. It is empty if no index is computed."""
        nodes: dict[int, list[list[str]]] = {}
        for step in self.steps:
            if isinstance(step.workload, Take) and step.workload.checked:
                nodes.setdefault(step.workload.data[1], []).append(step.nodes)
        return {length: fault_message(each, length) for length, each in nodes.items()}

    def random_inputs(self) -> dict[str, Array]:
        """Whole numbers are 0 or 1, which suits token ids and masks alike.

        Those that choose from a table of one row are 0.
        """
        random, arrays, only_zero = np.random.default_rng(0), {}, self._indices_of_single_rows()
        for name, view in self.inputs.items():
            whole = partial(random.integers, 1 if view.buffer in only_zero else 2)
            draw = random.standard_normal if view.tensor.is_float else whole
            arrays[name] = np.asarray(draw(size=view.shape), view.dtype)
        return arrays

    def _indices_of_single_rows(self) -> set[str]:
        """Return the buffers that such indices are computed from."""
        found: set[str] = set()
        for step in reversed(self.steps):
            if step.buffers["out"] in found:
                found.update(step.buffers[name] for name in step.workload.inputs)
            if isinstance(step.workload, Take) and step.workload.data[1] == 1:
                found.add(step.buffers["indices"])
        return found


def make_schedule(
    network: Network, select: Callable[[Workload], Selection]
) -> tuple[Schedule, Weights]:
    select = cache(select)
    names = {buffer: _content_name(array) for buffer, array in network.weights.items()}
    weights = {names[buffer]: array for buffer, array in network.weights.items()}
    buffers = {names.get(name, name): tensor for name, tensor in network.buffers.items()}
    steps, constant = [], set(weights)
    for call in network.calls:
        workload = with_index_check(call, network.weights)
        steps.append(step := _step(replace(call, workload=workload), select(workload), names))
        buffers |= {step.buffers[name]: tensor for name, tensor in step.program.scratch.items()}
        constant.update(step.buffers[name] for launch in step.packing for name in launch.arguments)

    uses: dict[str, list[int]] = {}
    for number, step in enumerate(steps):
        for name in (name for launch in step.launches for name in launch.arguments):
            uses.setdefault(step.buffers[name], []).append(number)
    ends = {view.buffer for view in (*network.inputs.values(), *network.outputs.values())}
    lifetimes = {
        name: arena.Lifetime(buffers[name].nbytes, range(numbers[0], numbers[-1] + 1))
        for name, numbers in uses.items()
        if name not in constant and name not in ends and name != FAULT
    }
    stored = {call.output for call in network.calls}
    values = {name: view for name, view in network.values.items() if view.buffer in stored}
    signed = {
        name: view._replace(buffer=network.signed[view.buffer], dtype="int8")
        for name, view in network.values.items()
        if view.buffer not in stored and network.signed.get(view.buffer) in stored
    }
    schedule = Schedule(
        steps,
        network.inputs,
        network.outputs,
        values | network.outputs,
        {name: buffers[name] for name in sorted({*uses, *constant, *ends})},
        *arena.place(lifetimes),
        [name for name in uses if name in constant],
        signed,
    )
    return schedule, weights


def _step(call: Call, selection: Selection, constants: dict[str, str]) -> Step:
    program, template = selection.program, selection.template.name
    given = dict(zip(call.workload.inputs, call.arguments, strict=True))
    buffers = {name: constants.get(buffer, buffer) for name, buffer in given.items()}
    buffers |= {"out": call.output} | {name: f"{call.output} {name}" for name in program.scratch}
    if FAULT in program.temporaries:
        buffers[FAULT] = FAULT  # all steps share it, so the host reads one word
    packing, launches = (), program.packing + program.launches
    if program.packing and given["weight"] in constants:
        buffers |= packed_names(program, selection.template.target, buffers["weight"])
        packing, launches = program.packing, program.launches  # type: ignore[assignment]
    chosen = template, selection.config, selection.origin, program
    return Step(call.nodes, call.workload, *chosen, buffers, packing, launches)


def _content_name(array: Array) -> str:
    return digest(f"{array.dtype} {array.size} {digest(array.data)}".encode())
