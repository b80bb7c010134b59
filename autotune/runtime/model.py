"""A model is a compiled network, as the caller holds it."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from autotune.errors import Error, unknown
from autotune.extent import Sizes, evaluator
from autotune.forking import new_lock
from autotune.runtime.arrays import Argument, as_argument, shape_of
from autotune.runtime.choice import Choice
from autotune.runtime.entry_point import EntryPoint
from autotune.runtime.executor import Executor
from autotune.runtime.signature import Signature
from autotune.target import Target
from autotune.tensor import Array, Shape, Tensor

if TYPE_CHECKING:
    import pandas

    from autotune.ops.workload import Workload

Resize = Callable[[Mapping[str, Shape], Mapping[str, bool]], Executor]

_SIZES_KEPT = 32  # Each size that has a schedule of its own holds an arena.
_PROFILED_RUNS = 9


class _Call(NamedTuple):
    entry_point: EntryPoint
    sizes: Sizes
    given: list[Any]  # the inputs in order
    arguments: list[Argument]


class Model:
    """Call it with the inputs, in order or by name. Several outputs come as a tuple.

    NumPy arrays and host DLPack tensors give NumPy arrays. Device arrays give device arrays, and
    the call returns once the work is queued. `out=` takes the arrays to write the outputs to,
    unless it is needed as the name of an input. The attributes describe the size given in
    `shapes=`, and otherwise hold symbols. `choice` says what a tolerance came to, if one was given.
    """

    def __init__(
        self,
        signature: Signature,
        executors: Sequence[Executor],
        target: Target,
        resize: Resize | None,
        tune_command: str,
        has_share: bool = False,
        choice: Choice | None = None,
    ) -> None:
        """A call takes the first executor that suits it, or else one that `resize` makes.

        `has_share` says that the user wrote the target's `-compute_units`.
        """
        self._has_share, self.choice = has_share, choice
        self._executor = executors[0]
        self._schedule = schedule = self._executor.schedule
        self.device, self.target = self._executor.device, target
        self.inputs = {name: view.tensor for name, view in schedule.inputs.items()}
        self.outputs = {name: view.tensor for name, view in schedule.outputs.items()}
        evaluate = evaluator(schedule.example)
        steps = [step for step in schedule.steps if evaluate(step.runs)]
        self.workloads: list[Workload] = [step.workload for step in steps]
        self.launches = sum(len(step.launches) for step in steps)
        self._signature, self._resize, self._tune_command = signature, resize, tune_command
        self._is_dynamic = bool(signature.dynamic_inputs)
        self._entry_points = [EntryPoint(each, all) for each in executors]
        self._last: tuple[Any, EntryPoint, Sizes] | None = None  # the last call's key and choice
        self._resized: dict[Any, EntryPoint] = {}
        self._compiling, self._keeping = new_lock(), new_lock()

    @property
    def memory(self) -> int:
        """The bytes of the arena. With symbolic sizes, it is that of the largest call so far."""
        return self._executor.arena_bytes

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        is_input = "out" in self.inputs and "out" not in list(self.inputs)[: len(inputs)]
        out = None if is_input else named.pop("out", None)
        call = self._prepared(inputs, named)
        return call.entry_point(call.given, call.arguments, out, call.sizes)

    def trace(self, /, *inputs: Any, **named: Any) -> dict[str, Array]:
        """Return each tensor that a step stores, by its ONNX name and in ONNX's layout."""
        if not self._schedule.values:
            raise Error("a loaded model cannot be traced; trace the one that `compile` returns")
        call = self._prepared(inputs, named)
        return call.entry_point.executor.trace(call.arguments, call.sizes)

    def profile(self, /, *inputs: Any, **named: Any) -> "pandas.DataFrame":
        """Return a row for each step. Each is waited for alone, so they add up to over a run."""
        import pandas

        entry_point, sizes, _, arguments = self._prepared(inputs, named)
        seconds = entry_point.executor.step_seconds(arguments, _PROFILED_RUNS, sizes)
        timed = zip(entry_point.executor.schedule.at(sizes).steps, seconds, strict=True)
        rows = [(s.nodes, s.workload, s.template, s.origin, seconds) for s, seconds in timed]
        return pandas.DataFrame(
            rows, columns=["nodes", "workload", "template", "origin", "seconds"]
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the code and the packed weights to one file, for `autotune.load`.

        A model that is compiled again for each size is saved with the sizes that it has now.
        """
        from autotune.runtime.saved.saving import save

        if not isinstance(path, str | os.PathLike):
            raise Error(f"save takes a path, not {type(path).__name__}")
        with self._keeping:
            executors = [each.executor for each in (*self._entry_points, *self._resized.values())]
        file = Path(path).expanduser()
        save(file, self._signature, executors, self.target, self._has_share, self.choice)

    def __repr__(self) -> str:
        ends = f"({', '.join(self.inputs)}) -> ({', '.join(self.outputs)})"
        return f"<Model {ends} on {self.device.info.id}: {self.launches} launches>"

    def _prepared(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> _Call:
        given = dict(zip(self.inputs, inputs, strict=False)) | named
        if strangers := named.keys() - self.inputs.keys():
            raise unknown("input", min(strangers), self.inputs)
        if not len(given) == len(inputs) + len(named) == len(self.inputs):
            count = len(inputs) + len(named)
            raise Error(
                f"this model takes ({', '.join(self.inputs)}), each once, but was given {count}"
            )
        arguments, shapes = {}, {}
        for name, (shape, dtype) in self.inputs.items():
            shapes[name] = shape_of(name, given[name]) if self._is_dynamic else shape
            arguments[name] = as_argument(
                self.device, name, given[name], Tensor(shapes[name], dtype)
            )
        switches = {name: self._is_on(arguments[name]) for name in self._signature.switches}
        if not (last := self._last) or last[0] != (shapes, switches):
            last = self._last = (shapes, switches), *self._chosen(shapes, switches)
        return _Call(last[1], last[2], [given[n] for n in self.inputs], [*arguments.values()])

    def _is_on(self, switch: Argument) -> bool:
        if not isinstance(value := switch, np.ndarray):
            self.device.read(switch, value := np.empty(1, bool))
        return bool(value.item())

    def _chosen(
        self, shapes: dict[str, Shape], switches: dict[str, bool]
    ) -> tuple[EntryPoint, Sizes]:
        reason = None
        for entry_point in self._entry_points:
            schedule = entry_point.executor.schedule
            if schedule.switches == switches and (sizes := entry_point.sizes(shapes)) is not None:
                if not (unmet := schedule.unmet_condition(sizes)):
                    return entry_point, sizes
                reason = unmet
        self._signature.sizes(shapes)  # It raises if the fault is in the inputs.
        if not self._resize:
            call = f"{shapes} with {switches}" if switches else shapes
            reason = reason or f"it was saved with code only for {self._compiled_shapes()}"
            raise Error(f"this model cannot take inputs of the shapes {call}: {reason}")
        key = *shapes.values(), *switches.values()
        if not (found := self._kept(key)):
            with self._compiling:  # Calls at sizes that are ready do not wait for this lock.
                found = self._kept(key) or EntryPoint(self._resize(shapes, switches), all)
                self._kept(key, found)
        return found, {}

    def _compiled_shapes(self) -> str:
        schedules = [each.executor.schedule for each in self._entry_points]
        return " and ".join(
            str({name: view.shape for name, view in each.inputs.items()} | {**each.switches})
            for each in schedules
        )

    def _kept(self, key: Any, new: EntryPoint | None = None) -> EntryPoint | None:
        """Return the entry point for a key, and put it last, as the most recently used."""
        with self._keeping:
            if entry_point := self._resized.pop(key, new):
                self._resized[key] = entry_point
            if len(self._resized) > _SIZES_KEPT:
                del self._resized[next(iter(self._resized))]
            return entry_point
