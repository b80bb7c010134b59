"""A network as plain data: programs in order, and a place for every buffer that they name."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from autotune.ops.movement import Take
from autotune.ops.workload import Workload
from autotune.plan import Launch, Program
from autotune.runtime.faults import fault_message
from autotune.runtime.validation import validate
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
