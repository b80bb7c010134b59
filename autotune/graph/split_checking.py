"""This module checks a model that leaves some of its nodes to ONNX Runtime.

Each of our parts is checked as a model of its own, on the inputs that it really got. The outputs
are then compared with those of the whole file. That cannot be asked of a model that draws random
numbers, and a last bit may change what a detector selects, or the sine of a vocoder's large phase.
In those, each stage's results are compared with what the file makes of that stage's inputs.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from autotune.graph.checking import Difference, ModelCheck, allowed_drift, between
from autotune.graph.numerics import FLOAT32, Numerics
from autotune.measure.mismatch import error_of, misfit, tensor_fault
from autotune.runtime.executor import NO_SIZES
from autotune.runtime.pipeline import Pipeline, Stage
from autotune.tensor import Array

_TIE = "a near tie went the other way"
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
# A small change to what these read may change their results, or their sizes, altogether.
_SELECTING = """ArgMax ArgMin Compress Hardmax If Loop NonMaxSuppression NonZero OneHot Range
    ScatterElements ScatterND TopK Unique"""


class SplitCheck:
    """After `first_difference`, `note` says why the outputs could not be judged, if so."""

    def __init__(
        self,
        model: Path,
        pipeline: Pipeline,
        inputs: Mapping[str, Array],
        numerics: Numerics = FLOAT32,
    ) -> None:
        self._model, self._pipeline, self._numerics = model, pipeline, numerics
        self._inputs = {name: inputs[name] for name in pipeline.inputs}
        self._kinds = [each.kinds for each in pipeline.stages]
        self._is_random = any(map(_draws, self._kinds))
        schedules = (each.schedule for each in pipeline.executors)
        self._drift = max((allowed_drift(each, numerics) for each in schedules), default=0)
        self._writers: dict[str, Difference] = {}  # It blames each stage's results on their step.
        self._unsteady: dict[str, str] = {}  # These are judged only step by step, for this reason.
        self.steps, self.tensors = 0, 0
        self.note: str | None = None

    def first_difference(self) -> Difference | None:
        values, results, found = dict(self._inputs), dict[str, Any](), []
        for stage, feeds in self._pipeline.walk(values):
            found.append(self._in_stage(stage, feeds))
            results |= zip(stage.outputs, stage.run(feeds), strict=True)
            values |= {name: results[name] for name in stage.outputs}
        if difference := next(filter(None, found), None):
            return difference
        if self._is_random:
            self.note = "It draws random numbers, so each stage was judged on its own inputs."
            return self._stagewise(results)
        names = dict(zip(self._pipeline.outputs, self._pipeline.results, strict=True))
        faults = ((names[name], self._fault(name, values[names[name]])) for name in names)
        name, fault = next((each for each in faults if each[1]), ("", None))
        if not fault:
            return None
        if difference := self._stagewise(results):
            return difference
        selects = not set(_SELECTING.split()).isdisjoint(set().union(*self._kinds))
        if not selects and not self._unsteady:
            return replace(self._writers[name], fault=fault, is_drift=True)
        cause = next(iter(self._unsteady.values()), _TIE)
        self.note = f"Each step agrees on its own inputs. But in the whole run {cause}, so {fault}"
        return None

    def fault_in_outputs(self, outputs: Any) -> str | None:
        """Judge a runtime that shows no steps."""
        arrays = [outputs] if isinstance(outputs, np.ndarray) else outputs
        if len(arrays) != len(self._pipeline.outputs):
            return f"there are {len(arrays)} outputs, not {len(self._pipeline.outputs)}"
        faults = () if self._is_random else map(self._fault, self._pipeline.outputs, arrays)
        return next(filter(None, faults), None)

    def error_in_outputs(self, outputs: Any) -> float:
        arrays = [outputs] if isinstance(outputs, np.ndarray) else outputs
        pairs = [*zip(arrays, (self._whole[name] for name in self._pipeline.outputs), strict=True)]
        if any(np.shape(ours) != np.shape(theirs) for ours, theirs in pairs):
            return math.inf
        return max(error_of(np.asarray(ours), np.asarray(theirs)) for ours, theirs in pairs)

    def _in_stage(self, stage: Stage, feeds: dict[str, Any]) -> Difference | None:
        before, sizes = self.steps, stage.sizes(feeds)
        if not stage.executor or sizes is None:
            self.steps += 1
            blamed = (Difference(self.steps, None, [*stage.nodes], n, "") for n in stage.outputs)
            self._writers |= {each.tensor: each for each in blamed}
            return None
        schedule = stage.executor.schedule.at(sizes) if sizes else stage.executor.schedule
        check = ModelCheck(self._model, schedule, feeds, self._numerics, stage.model())
        self.steps, self.tensors = before + len(schedule.steps), self.tensors + len(check.tensors)
        self._drift = math.inf if check.is_quantized else max(self._drift, check.drifts)
        numbers = {step.buffers["out"]: n for n, step in enumerate(schedule.steps)}
        for name, view in schedule.outputs.items():
            number = numbers.get(view.buffer)  # No step writes an empty output.
            step = None if number is None else schedule.steps[number]
            nodes = step.nodes if step else [*stage.nodes]
            self._writers[name] = Difference(before + (number or 0) + 1, step, nodes, name, "")
        found = check.first_difference(stage.executor, sizes or NO_SIZES)
        self._unsteady |= dict.fromkeys(check.ranked.intersection(stage.outputs), _TIE)
        functions = {f.function for s in schedule.steps for f in getattr(s.workload, "steps", ())}
        if found and found.is_drift and functions & {"sin", "cos"}:
            self._unsteady |= dict.fromkeys(stage.outputs, "sines magnify rounding errors")
            return None
        return found and replace(found, number=before + found.number)

    def _stagewise(self, results: Mapping[str, Any]) -> Difference | None:
        from autotune.graph.reference import Reference

        tensors = {name: each for name, each in results.items() if isinstance(each, np.ndarray)}
        reference = Reference(self._model, tensors, self._pipeline.outputs)
        bounds = [*reference.stepwise(tensors | self._inputs)]
        for stage, kinds in zip(self._pipeline.stages, self._kinds, strict=True):
            for name in () if _draws(kinds) else filter(tensors.__contains__, stage.outputs):
                if name in self._unsteady or name not in bounds[0]:
                    continue
                fault = misfit(name, tensors[name], bounds[0][name])
                if not fault and self._drift < math.inf:
                    alike = (b for b in bounds if b[name].shape == tensors[name].shape)
                    fault = between(*alike)(name, tensors[name], self._drift)
                if fault:
                    return replace(self._writers[name], fault=fault)
        return None

    def _fault(self, name: str, actual: Any) -> str | None:
        if self._drift == math.inf:
            return None
        both: tuple[Any, Any] = actual, self._whole[name]
        ours, theirs = (each if isinstance(each, list) else [each] for each in both)
        if len(ours) != len(theirs):
            return f"{name} has {len(ours)} tensors, not {len(theirs)}"
        faults = (tensor_fault(name, a, b, self._drift) for a, b in zip(ours, theirs, strict=True))
        return next(filter(None, faults), None)

    @cached_property
    def _whole(self) -> dict[str, Any]:
        from autotune.graph.reference import Reference

        return Reference(self._model, (), self._pipeline.outputs).whole(self._inputs)


def _draws(kinds: Sequence[str]) -> bool:
    return any(kind.startswith(_RANDOM) for kind in kinds)
