"""`compile`: a whole network, ready to run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from autotune import devices
from autotune.devices import Device, DeviceInfo
from autotune.devices.device import Buffer
from autotune.disk_cache import stamp
from autotune.dispatch import Lookup, Selection, Sources, log_sources
from autotune.dispatch.advice import model_tune_command, notify_untuned
from autotune.dispatch.building import acceptable, compiled
from autotune.dispatch.sources import Logs
from autotune.errors import CompileError, Error, InvalidConfig
from autotune.graph import cache
from autotune.graph.executor import Executor, Progress, require_room
from autotune.graph.model import Model
from autotune.graph.network import Network
from autotune.graph.schedule import Schedule, make_schedule
from autotune.graph.source import Source
from autotune.ops import arguments
from autotune.ops.workload import Workload
from autotune.target import Target, TargetLike
from autotune.tensor import Shape

Shapes = Mapping[str, Sequence[int]]


def compile(
    model: Any,
    target: TargetLike | None = None,
    *,
    shapes: Shapes | None = None,
    device: str | None = None,
    logs: Logs = None,
    only_logs: bool = False,
    require: str | None = None,
    precision: str | None = None,
) -> Model:
    """Compile an ONNX file, an `onnx.ModelProto` or a `torch.export.ExportedProgram`.

    `shapes` fixes the inputs' symbolic dimensions, by input name. Each step gets the kernel that
    `build` would choose, and `device`, `logs`, `only_logs` and `require` are as for that.
    With `precision="exact"` no convolution uses Winograd's algorithm or the FFT.
    """
    sources = log_sources(logs, only_logs=only_logs)
    result = compile_from(model, target, device, sources, shapes, require, precision=precision)
    if untuned := [s for s in result._schedule.steps if s.origin in ("adapted", "default")]:
        notify_untuned(f"{len(untuned)} of the model's steps are untuned", result._tune_command)
    return result


def compile_from(
    model: Any,
    target: TargetLike | None,
    device: str | None,
    sources: Sources,
    shapes: Shapes | None = None,
    require: str | None = None,
    progress: Progress = lambda done, total: None,
    *,
    precision: str | None = None,
) -> Model:
    """As `compile`, reading only `sources` and giving no notice."""
    if not isinstance(shapes, Mapping | None):
        raise Error(f'shapes takes a dict such as {{"input_ids": (1, 128)}}, not {shapes!r}')
    if precision is not None:
        arguments.one_of("precision", precision, ["exact"])
    given = {name: arguments.shape(name, shape) for name, shape in (shapes or {}).items()}
    source, (target, info) = Source(model), devices.require_device(target, device)
    compiler = Compiler(source, target, info, sources, require, progress, precision)
    executor, is_open = compiler.executor(given)
    command = model_tune_command(source.label, given, target)
    return Model(executor, compiler.device, target, compiler.resized if is_open else None, command)


@dataclass
class Compiler:
    """Compiles one model for any sizes. What it makes shares the weights."""

    source: Source
    target: Target
    info: DeviceInfo | None  # without a device, it can only make schedules
    sources: Sources
    require: str | None = None
    progress: Progress = lambda done, total: None
    precision: str | None = None
    _constants: dict[str, Buffer] = field(default_factory=dict)

    @property
    def device(self) -> Device:
        assert self.info
        return devices.open_device(self.info)

    def schedule(self, shapes: Mapping[str, Shape]) -> tuple[Schedule, dict[str, Any]]:
        """With the weights that it names. Nothing is compiled."""
        return make_schedule(self.network(shapes), lambda w: next(self._selections(w, shapes)))

    def network(self, shapes: Mapping[str, Shape]) -> Network:
        graph = self.source.read(shapes)
        from autotune.graph.lowering import lower

        return lower(graph, self.target, self.precision)

    def executor(self, shapes: Mapping[str, Shape]) -> tuple[Executor, bool]:
        """Return the executor, and whether the model takes other sizes too."""
        source = self.source
        logs = [(each.origin, stamp(each.files)) for each in self.sources]
        options = self.target, self.require, self.precision
        key = f"{source.identity} {sorted(shapes.items())} {options} {logs}"
        if source.is_file and (entry := cache.load(key, self.device, self._constants)):
            source.weight_stamps = entry.weight_stamps | source.weight_stamps
            return self.started(entry.schedule, {}), entry.is_open
        graph = source.read(shapes)
        from autotune.graph.lowering import lower

        is_open, network = graph.meta["open"], lower(graph, self.target, self.precision)
        del graph  # and with it the weights as the file has them
        schedule, weights = make_schedule(network, lambda w: next(self._selections(w, shapes)))
        network.weights.clear()
        try:
            executor = self.started(schedule, weights)
        except (CompileError, InvalidConfig):  # so find, one by one, the first that each can run
            network = self.network(shapes)
            schedule, weights = make_schedule(network, lambda w: self._proven(w, shapes))
            executor = self.started(schedule, weights)
        if source.is_file:  # the weights of a model in memory stay off the disk
            source.require_unchanged()  # or they may be a mix of old and new
            entry = cache.Entry(schedule, is_open, source.weight_stamps)
            cache.save(key, entry, self.device, self._constants)
        return executor, is_open

    def resized(self, shapes: Mapping[str, Shape]) -> Executor:
        self.source.require_unchanged()
        return self.executor(shapes)[0]

    def started(self, schedule: Schedule, weights: dict[str, Any]) -> Executor:
        require_room(schedule, self.device)
        return Executor(schedule, self.device, self.target, self._constants, weights, self.progress)

    def _selections(self, workload: Workload, shapes: Mapping[str, Shape]) -> Iterator[Selection]:
        lookup = Lookup(workload, self.target, self.info, self.sources)
        return acceptable(
            lookup,
            lookup,
            self.require,
            lambda: model_tune_command(self.source.label, shapes, self.target),
        )

    def _proven(self, workload: Workload, shapes: Mapping[str, Shape]) -> Selection:
        return compiled(self._selections(workload, shapes), self.device)[0]
