"""A model is a compiled network, as the caller holds it."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from autotune.errors import Error, unknown
from autotune.forking import new_lock
from autotune.ops.workload import Workload
from autotune.runtime.arrays import Argument, as_argument, shape_of
from autotune.runtime.entry_point import EntryPoint
from autotune.runtime.executor import Executor
from autotune.target import Target
from autotune.tensor import Array, Shape, Tensor

if TYPE_CHECKING:
    import pandas

_SIZES_KEPT = 32  # Each size holds an arena.
_PROFILED_RUNS = 9


class Model:
    """Call it with the inputs, in order or by name. Several outputs come as a tuple.

    NumPy arrays and host DLPack tensors give NumPy arrays. Device arrays give device arrays, and
    the call returns once the work is queued. Its attributes describe the sizes it was compiled for.
    `out=` takes the arrays to write the outputs to, unless it is needed as the name of an input.
    """

    def __init__(
        self,
        executor: Executor,
        target: Target,
        resize: Callable[[Mapping[str, Shape]], Executor] | None,
        tune_command: str,
    ) -> None:
        self._schedule = schedule = executor.schedule
        self.device, self.target = executor.device, target
        self.inputs = {name: view.tensor for name, view in schedule.inputs.items()}
        self.outputs = {name: view.tensor for name, view in schedule.outputs.items()}
        self.workloads: list[Workload] = [step.workload for step in schedule.steps]
        self.launches = sum(len(step.launches) for step in schedule.steps)
        self.memory = schedule.arena_bytes
        self._executor, self._resize, self._tune_command = executor, resize, tune_command
        self._entry_point = EntryPoint(executor, all)
        self._resized: dict[tuple[Shape, ...], EntryPoint] = {}
        self._resizing = new_lock()

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        is_input = "out" in self.inputs and "out" not in list(self.inputs)[: len(inputs)]
        out = None if is_input else named.pop("out", None)
        entry_point, given, arguments = self._prepared(inputs, named)
        return entry_point(given, arguments, out)

    def trace(self, /, *inputs: Any, **named: Any) -> dict[str, Array]:
        """Return each tensor that a step stores, by its ONNX name and in ONNX's layout."""
        entry_point, _, arguments = self._prepared(inputs, named)
        return entry_point.executor.trace(arguments)

    def profile(self, /, *inputs: Any, **named: Any) -> "pandas.DataFrame":
        """Return a row for each step. Each is waited for alone, so they add up to over a run."""
        import pandas

        entry_point, _, arguments = self._prepared(inputs, named)
        seconds = entry_point.executor.step_seconds(arguments, _PROFILED_RUNS)
        timed = zip(entry_point.executor.schedule.steps, seconds, strict=True)
        rows = [(s.nodes, s.workload, s.template, s.origin, seconds) for s, seconds in timed]
        return pandas.DataFrame(
            rows, columns=["nodes", "workload", "template", "origin", "seconds"]
        )

    def __repr__(self) -> str:
        ends = f"({', '.join(self.inputs)}) -> ({', '.join(self.outputs)})"
        return f"<Model {ends} on {self.device.info.id}: {self.launches} launches>"

    def _prepared(
        self, inputs: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[EntryPoint, list[Any], list[Argument]]:
        """Return the entry point for these inputs' sizes, the inputs in order, and as arguments."""
        given = dict(zip(self.inputs, inputs, strict=False)) | named
        if strangers := named.keys() - self.inputs.keys():
            raise unknown("input", min(strangers), self.inputs)
        if not len(given) == len(inputs) + len(named) == len(self.inputs):
            count = len(inputs) + len(named)
            raise Error(
                f"this model takes ({', '.join(self.inputs)}), each once, but was given {count}"
            )
        arguments, shapes = [], []
        for name, tensor in self.inputs.items():
            shapes.append(shape_of(name, given[name]) if self._resize else tensor.shape)
            argument = as_argument(self.device, name, given[name], Tensor(shapes[-1], tensor.dtype))
            arguments.append(argument)
        return self._entry_point_for(tuple(shapes)), [given[n] for n in self.inputs], arguments

    def _entry_point_for(self, shapes: tuple[Shape, ...]) -> EntryPoint:
        if not self._resize or shapes == tuple(tensor.shape for tensor in self.inputs.values()):
            return self._entry_point
        with self._resizing:
            if not (entry_point := self._resized.pop(shapes, None)):
                executor = self._resize(dict(zip(self.inputs, shapes, strict=True)))
                entry_point = EntryPoint(executor, all)
            self._resized[shapes] = entry_point  # The most recently used is last.
            if len(self._resized) > _SIZES_KEPT:
                del self._resized[next(iter(self._resized))]
            return entry_point
