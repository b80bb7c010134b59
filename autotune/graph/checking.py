"""Judging a compiled model by ONNX Runtime.

Each step is judged on the inputs that it really got, so that the step at fault is the one named.
The outputs are also judged from the model's inputs, unless it quantizes its activations. There a
last bit can change one rounding, which changes many in the next layer, so two right runtimes
drift apart.
"""

import importlib.util
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import numpy as np

from autotune.errors import Error
from autotune.graph.executor import Executor
from autotune.graph.schedule import Schedule, Step
from autotune.measure.check import misfit, tensor_fault
from autotune.tensor import Array


@dataclass(frozen=True)
class Difference:
    number: int  # of the step, counted from 1
    step: Step
    tensor: str
    fault: str

    def __str__(self) -> str:
        return f"{self.fault}, in step {self.number} ({', '.join(self.step.nodes)})"


class ModelCheck:
    """It judges any schedule that stores the tensors of this one, whatever its configs."""

    def __init__(self, model: Path, schedule: Schedule, inputs: Mapping[str, Array]) -> None:
        if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
            raise Error("checking a model needs ONNX Runtime: in the clone, pip install '.[onnx]'")
        from autotune.graph.reference import Reference

        self._inputs = {name: inputs[name] for name in schedule.inputs}
        stored = _writers(schedule)
        self._reference = Reference(model, stored, schedule.outputs)
        self._whole = self._reference.whole(self._inputs)
        self.tensors = [name for name in stored if name in self._whole]  # in the steps' order
        self.outputs = {name: self._whole[name] for name in schedule.outputs}
        functions = (
            each for step in schedule.steps for each in getattr(step.workload, "steps", ())
        )
        self.is_quantized = any(each.function == "quantize" for each in functions)

    def first_difference(self, executor: Executor) -> Difference | None:
        schedule, inputs = executor.schedule, list(self._inputs.values())
        # A trace runs the steps one by one, so the outputs are taken from a real run.
        ours = executor.trace(inputs) | dict(
            zip(schedule.outputs, executor.run(inputs), strict=True)
        )
        writers = _writers(schedule)

        def first(expected: Mapping[str, Array], names: Iterable[str]) -> Difference | None:
            for name in names:
                step = schedule.steps[writers[name]]
                if fault := tensor_fault(name, ours[name], expected[name], _reads_halves(step)):
                    return Difference(writers[name] + 1, step, name, fault)
            return None

        if misfits := [n for n in self.tensors if misfit(n, ours[n], self._whole[n])]:
            return first(self._whole, misfits)  # ONNX Runtime cannot go on from such a tensor
        results = self._reference.stepwise(ours | self._inputs)
        if first(expected := next(results), self.tensors):
            bounds = [expected, *results]
            nearest = {n: _nearest(ours[n], [each[n] for each in bounds]) for n in self.tensors}
            if difference := first(nearest, self.tensors):
                return difference
        if self.is_quantized or not first(self._whole, schedule.outputs):
            return None
        return first(self._whole, self.tensors)  # small errors have added up


def _writers(schedule: Schedule) -> dict[str, int]:
    """For each stored tensor, the index of the step that writes it. They are in that order."""
    steps = {step.buffers["out"]: number for number, step in enumerate(schedule.steps)}
    stored = {
        name: steps[view.buffer] for name, view in (schedule.signed | schedule.values).items()
    }
    return dict(sorted(stored.items(), key=lambda item: item[1]))


def _reads_halves(step: Step) -> bool:
    return any(each.dtype in ("float16", "bfloat16") for each in step.workload.inputs.values())


def _nearest(actual: Array, bounds: list[Array]) -> Array:
    """Return the values within the bounds that are nearest to `actual`."""
    low, high = reduce(np.minimum, bounds), reduce(np.maximum, bounds)
    return np.where(low < high, np.fmin(np.fmax(actual, low), high), bounds[0])
