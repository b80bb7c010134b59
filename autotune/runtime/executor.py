"""A schedule on a device."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from autotune.devices import libraries
from autotune.devices.device import Buffer, Command, Device, Launcher
from autotune.forking import new_lock
from autotune.ops.movement import FAULT
from autotune.plan import Launch
from autotune.runtime.faults import FaultWord
from autotune.runtime.schedule import Schedule, Step, Weights
from autotune.target import Target
from autotune.tensor import Array

Progress = Callable[[int, int], None]  # told how many programs are compiled, and of how many


class Executor:
    """`constants` holds constant buffers by name. Executors that share it share their weights."""

    def __init__(
        self,
        schedule: Schedule,
        device: Device,
        target: Target,
        constants: dict[str, Buffer],
        weights: Weights,
        progress: Progress,
    ) -> None:
        """`weights` is emptied as it goes to the device."""
        self.schedule, self._device = schedule, device
        self._lock = new_lock()  # runs share the arena
        self._modules = _compiled(schedule, device, target, progress)
        self._make_constants(constants, weights)
        self._ends = [
            view.buffer for view in (*schedule.inputs.values(), *schedule.outputs.values())
        ]
        self._arena = arena = device.allocate(max(schedule.arena_bytes, 1))
        self._buffers: dict[str, Buffer | int] = {
            **{name: constants[name] for name in schedule.constants},
            **{name: position for position, name in enumerate(self._ends)},
            **{
                name: device.slice(arena, offset, tensor.nbytes)
                if (tensor := schedule.buffers[name]).scope == "global"
                else device.allocate_for(tensor)
                for name, offset in schedule.offsets.items()
            },
        }
        self.checks_indices = True  # a caller that makes up its inputs may turn this off
        # Calls that wait have a word apart, so that no other thread's wait can take their error.
        self._fault: FaultWord | None = None
        self._queued_fault: FaultWord | None = None
        if messages := schedule.fault_messages:
            self._fault = FaultWord(device, messages)
            self._queued_fault = FaultWord(device, messages, "in an earlier call, ")
            self._buffers[FAULT] = len(self._ends)
        self._replay = self._recorded(schedule.steps)

    def run(self, inputs: Sequence[Array | Buffer]) -> list[Any]:
        """New NumPy arrays, or device arrays if every input was a buffer on the device."""
        device, outputs = self._device, self.schedule.outputs.values()
        if inputs and not any(isinstance(each, np.ndarray) for each in inputs):
            results = [device.empty(view.tensor) for view in outputs]
            self.run_into(inputs, [device.buffer_of(each) for each in results])
        else:
            self.run_into(inputs, results := [np.empty(view.shape, view.dtype) for view in outputs])
        return results

    def run_into(self, inputs: Sequence[Array | Buffer], outputs: Sequence[Array | Buffer]) -> None:
        """It waits for the device only if an output is a NumPy array.

        An index that is out of range raises at that wait, or else at the device's next one.
        """
        device = self._device
        with self._lock:
            ends = [
                self._from_host(n, x) if isinstance(x, np.ndarray) else x
                for n, x in enumerate((*inputs, *outputs))
            ]
            results = zip(ends[len(inputs) :], outputs, strict=True)
            copies = [(buffer, output) for buffer, output in results if buffer is not output]
            waits = bool(copies) or not device.is_queued
            if fault := self._fault if waits else self._queued_fault:
                ends.append(fault.buffer)
            device.keep_if_captured(self)
            self._replay(ends)
            for buffer, output in copies:
                device.read(buffer, output)
            if waits:
                self._after_waiting()
            elif fault and self.checks_indices:
                device.check_after_wait(fault.check)

    def trace(self, inputs: Sequence[Array | Buffer]) -> dict[str, Array]:
        stored = {}
        with self._lock:
            for step, launch, ends in self._each_step(inputs):
                launch()
                name = step.buffers["out"]
                buffer, stored[name] = self._buffers[name], np.empty(*self.schedule.buffers[name])
                self._device.read(ends[buffer] if isinstance(buffer, int) else buffer, stored[name])
            self._after_waiting()
        unsigned = {
            name: np.array(view.read(stored[view.buffer]).view(np.uint8) ^ 128)
            for name, view in self.schedule.signed.items()
        }
        return unsigned | {
            name: view.read(stored[view.buffer]).copy()
            for name, view in self.schedule.values.items()
        }

    def step_seconds(self, inputs: Sequence[Array | Buffer], runs: int) -> list[float]:
        """Steps are timed in their order, so that each finds the caches as a run leaves them."""
        with self._lock:
            launches = [launch for _, launch, _ in self._each_step(inputs)]
            samples = [[self._device.time(each, 1) for each in launches] for _ in range(1 + runs)]
            self._after_waiting()
        return [statistics.median(each[1:]) for each in zip(*samples, strict=True)]

    def _after_waiting(self) -> None:
        if self._fault and self.checks_indices:
            self._fault.check()
        self._device.run_pending_checks()  # an input may be the result of a call that failed

    def _each_step(
        self, inputs: Sequence[Array | Buffer]
    ) -> Iterator[tuple[Step, Callable[[], None], list[Buffer]]]:
        given = [
            self._from_host(n, x) if isinstance(x, np.ndarray) else x for n, x in enumerate(inputs)
        ]
        ends = given + self._staging[len(given) :]
        if self._fault:
            ends.append(self._fault.buffer)
        for step, replay in zip(self.schedule.steps, self._single_steps, strict=True):
            yield step, partial(replay, ends), ends

    @cached_property
    def _single_steps(self) -> list[Launcher]:
        return [self._recorded([step]) for step in self.schedule.steps]

    @cached_property
    def _staging(self) -> list[Buffer]:
        return [self._device.allocate(self.schedule.buffers[name].nbytes) for name in self._ends]

    def _from_host(self, position: int, array: Array) -> Buffer:
        """A CPU works on the array itself."""
        is_input = position < len(self.schedule.inputs)
        if self._device.info.target.is_cpu:
            return self._device.mirror(array, copy=is_input)
        if is_input:
            self._device.write(self._staging[position], array)
        return self._staging[position]

    def _recorded(self, steps: Iterable[Step]) -> Launcher:
        commands = [c for s in steps for c in self._commands(s, s.launches, self._buffers)]
        return libraries.interleaved(self._device, commands, self._device.record)

    def _commands(
        self, step: Step, launches: Iterable[Launch], buffers: dict[str, Any]
    ) -> list[Command]:
        module = self._modules.get(step.program.source)
        return [
            Command(module, launch, [buffers[step.buffers[name]] for name in launch.arguments])
            for launch in launches
        ]

    def _make_constants(self, constants: dict[str, Buffer], weights: Weights) -> None:
        """Pack a layer at a time, so that few unpacked weights are held at once."""
        device, schedule = self._device, self.schedule
        last_use = {step.buffers["weight"]: step for step in schedule.steps if step.packing}

        def new(name: str) -> Buffer:
            buffer = device.allocate_for(schedule.buffers[name])
            if name in weights:
                device.write(buffer, weights[name])
            return buffer

        for name in schedule.constants:
            if name in weights and name not in constants:
                constants[name] = new(name)
        for step in schedule.steps:
            packed = [step.buffers[name] for name in step.program.constants] if step.packing else []
            if any(name not in constants for name in packed):
                made = {name: new(name) for name in (step.buffers["weight"], *packed)}
                device.record(self._commands(step, step.packing, made))([])
                device.synchronize()
                constants.update({name: made[name] for name in packed})
            if packed and last_use[step.buffers["weight"]] is step:
                weights.pop(step.buffers["weight"], None)
        weights.clear()


def require_room(schedule: Schedule, device: Device) -> None:
    outside = schedule.buffers.keys() - schedule.offsets.keys()
    sizes = [schedule.arena_bytes, *(schedule.buffers[name].nbytes for name in outside)]
    device.info.require_room("the model", sizes)


def _compiled(
    schedule: Schedule, device: Device, target: Target, progress: Progress
) -> dict[str, Any]:
    programs = {s.program.source: s.program for s in schedule.steps if s.program.kernel_launches}
    counts = iter(range(1, len(programs) + 1))
    modules = device.compile_all(
        list(programs.values()), target, lambda: progress(next(counts), len(programs))
    )
    return dict(zip(programs, modules, strict=True))
