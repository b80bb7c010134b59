"""`compile` turns a whole network into a model that is ready to run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autotune import devices
from autotune.disk_cache import stamp
from autotune.dispatch import Sources, log_sources
from autotune.dispatch.advice import model_tune_command, notify_untuned
from autotune.dispatch.sources import Logs
from autotune.errors import Error
from autotune.graph import cache
from autotune.graph.linking import Linker
from autotune.graph.network import Network
from autotune.graph.source import Source
from autotune.ops import arguments
from autotune.runtime.executor import Executor, Progress
from autotune.runtime.model import Model
from autotune.runtime.schedule import Schedule
from autotune.target import TargetLike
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
    """Compile as `compile` does, but read only `sources`, and do not warn of untuned steps."""
    if not isinstance(shapes, Mapping | None):
        raise Error(f'shapes takes a dict such as {{"input_ids": (1, 128)}}, not {shapes!r}')
    if precision is not None:
        arguments.one_of("precision", precision, ["exact"])
    given = {name: arguments.shape(name, shape) for name, shape in (shapes or {}).items()}
    source = Source(model)
    linker = Linker(*devices.require_device(target, device), sources, require, progress)
    compiler = Compiler(source, linker, precision)
    executor = compiler.executor(given)
    resized = compiler.resized if source.is_dynamic else None
    return Model(executor, linker.target, resized, compiler.hint(given))


@dataclass
class Compiler:
    """A compiler serves one model at any shapes. It caches the results if the model is a file."""

    source: Source
    linker: Linker
    precision: str | None = None

    def hint(self, shapes: Mapping[str, Shape]) -> str:
        return model_tune_command(self.source.label, shapes, self.linker.target)

    def network(self, shapes: Mapping[str, Shape]) -> Network:
        graph = self.source.read(shapes)
        from autotune.graph.lowering import lower

        return lower(graph, self.linker.target, self.precision)

    def schedule(self, shapes: Mapping[str, Shape]) -> tuple[Schedule, dict[str, Any]]:
        """Return the schedule and the weights that it names. Nothing is compiled."""
        return self.linker.schedule(self.network(shapes), self.hint(shapes))

    def executor(self, shapes: Mapping[str, Shape]) -> Executor:
        source, linker = self.source, self.linker
        logs = [(each.origin, stamp(each.files)) for each in linker.sources]
        options = linker.target, linker.require, self.precision
        key = f"{source.identity} {sorted(shapes.items())} {options} {logs}"
        if source.is_file and (entry := cache.load(key, linker.device, linker.constants)):
            source.weight_stamps = entry.weight_stamps | source.weight_stamps
            source.is_dynamic = entry.is_dynamic
            return linker.started(entry.schedule, {})
        executor = linker.executor(lambda: self.network(shapes), self.hint(shapes))
        if source.is_file:  # The weights of a model in memory stay off the disk.
            source.require_unchanged()  # Otherwise they may be a mix of old and new.
            entry = cache.Entry(executor.schedule, source.is_dynamic, source.weight_stamps)
            cache.save(key, entry, linker.device, linker.constants)
        return executor

    def resized(self, shapes: Mapping[str, Shape]) -> Executor:
        self.source.require_unchanged()
        return self.executor(shapes)
