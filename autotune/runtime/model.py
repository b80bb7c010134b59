"""A compiled network, as the caller holds it."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from autotune.devices import Device
from autotune.errors import Error, unknown
from autotune.forking import new_lock
from autotune.ops.workload import Workload
from autotune.runtime import arrays
from autotune.runtime.executor import Executor
from autotune.target import Target
from autotune.tensor import Array, Shape, Tensor

if TYPE_CHECKING:
    import pandas

_SIZES_KEPT = 32  # each has an arena
_PROFILED_RUNS = 9


class Model:
    """Call it with the inputs, in order or by name. Several outputs come as a tuple.

    NumPy arrays and host DLPack tensors give NumPy arrays. Device arrays give device arrays, and
    the call returns once the work is queued. Its attributes describe the sizes it was compiled for.
    """

    def __init__(
        self,
        executor: Executor,
        device: Device,
        target: Target,
        resize: Callable[[Mapping[str, Shape]], Executor] | None,
        tune_command: str,
    ) -> None:
        self._schedule = schedule = executor.schedule
        self.device, self.target = device, target
        self.inputs = {name: view.tensor for name, view in schedule.inputs.items()}
        self.outputs = {name: view.tensor for name, view in schedule.outputs.items()}
        self.workloads: list[Workload] = [step.workload for step in schedule.steps]
        self.launches = sum(len(step.launches) for step in schedule.steps)
        self.memory = schedule.arena_bytes
        self._executor, self._resize, self._tune_command = executor, resize, tune_command
        self._resized: dict[tuple[Shape, ...], Executor] = {}
        self._resizing = new_lock()

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        executor, given = self._prepared(inputs, named)
        results = executor.run(given)
        return results[0] if len(results) == 1 else tuple(results)

    def trace(self, /, *inputs: Any, **named: Any) -> dict[str, Array]:
        """Each tensor that a step stores, by its ONNX name and in ONNX's layout."""
        executor, given = self._prepared(inputs, named)
        return executor.trace(given)

    def profile(self, /, *inputs: Any, **named: Any) -> "pandas.DataFrame":
        """A row for each step. Each is launched and waited for alone, which a run is spared."""
        import pandas

        executor, given = self._prepared(inputs, named)
        timed = zip(
            executor.schedule.steps, executor.step_seconds(given, _PROFILED_RUNS), strict=True
        )
        rows = [(s.nodes, s.workload, s.template, s.origin, seconds) for s, seconds in timed]
        return pandas.DataFrame(
            rows, columns=["nodes", "workload", "template", "origin", "seconds"]
        )

    def __repr__(self) -> str:
        ends = f"({', '.join(self.inputs)}) -> ({', '.join(self.outputs)})"
        return f"<Model {ends} on {self.device.info.id}: {self.launches} launches>"

    def _prepared(
        self, inputs: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[Executor, list[Any]]:
        """The executor for these inputs' sizes, and each as a NumPy array or a device's buffer."""
        given = dict(zip(self.inputs, inputs, strict=False)) | named
        for name in named.keys() - self.inputs.keys():
            raise unknown("input", name, self.inputs)
        if not len(given) == len(inputs) + len(named) == len(self.inputs):
            count = len(inputs) + len(named)
            raise Error(
                f"this model takes ({', '.join(self.inputs)}), each once, but was given {count}"
            )
        prepared, shapes = [], []
        for name, tensor in self.inputs.items():
            buffer = self.device.buffer_of(given[name])
            array = arrays.as_numpy(name, given[name]) if buffer is None else given[name]
            shapes.append(arrays.shape_and_dtype(array)[0] if self._resize else tensor.shape)
            arrays.checked(name, array, Tensor(shapes[-1], tensor.dtype))
            prepared.append(arrays.contiguous(array) if buffer is None else buffer)
        if shapes == [tensor.shape for tensor in self.inputs.values()]:
            return self._executor, prepared
        return self._executor_for(tuple(shapes)), prepared

    def _executor_for(self, shapes: tuple[Shape, ...]) -> Executor:
        assert self._resize
        with self._resizing:
            executor = self._resized.pop(shapes, None)
            executor = executor or self._resize(dict(zip(self.inputs, shapes, strict=True)))
            self._resized[shapes] = executor  # the most recently used is last
            if len(self._resized) > _SIZES_KEPT:
                del self._resized[next(iter(self._resized))]
            return executor
