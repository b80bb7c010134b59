"""A library of kernels has an entry point for each distinct workload."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

from autotune import catalogue
from autotune.dispatch import Selection, log_sources
from autotune.dispatch.advice import tune_command
from autotune.dispatch.selector import Selector
from autotune.dispatch.sources import Logs
from autotune.errors import Error
from autotune.export.project import Project, numbered, placement
from autotune.export.wide import wide_program
from autotune.graph.fusion.precision import permitted
from autotune.graph.numerics import Numerics
from autotune.ops.user.kernel import Custom
from autotune.ops.workload import Workload
from autotune.paths import PathLike
from autotune.plan import Launch, Program
from autotune.target import TargetLike
from autotune.tensor import Tensor


def export(
    workloads: Workload | Sequence[Workload],
    folder: PathLike,
    target: TargetLike | None = None,
    *,
    name: str = "tuned",
    logs: Logs = None,
    only_logs: bool = False,
    device: str | None = None,
    template: str | None = None,
    require: str | None = None,
    precision: str | None = None,
) -> dict[str, Any]:
    """Write the kernels that `build` would choose as a C library, and return its manifest.

    `name` starts every C name. Nothing is compiled here, so no device is needed. `precision` is
    given to each workload that has none, as `compile` gives it to a network's layers.
    """
    listed = list(workloads) if isinstance(workloads, Sequence) else [workloads]
    operators = *catalogue.OPERATORS, Custom.op
    if not listed or any(getattr(each, "op", None) not in operators for each in listed):
        raise Error(f"export takes workloads of {', '.join(operators)}")
    placed, sources = placement(target, device), log_sources(logs, only_logs=only_logs)
    precision = Numerics.of(precision).precision
    listed = [permitted(each, precision, placed.target) for each in listed]
    selector = Selector(placed.target, placed.info, sources, require)
    project = Project("kernels", name, placed.target, target)
    distinct, entries = dict.fromkeys(listed), {}
    labels = numbered(f"custom_{w.name}" if isinstance(w, Custom) else w.op for w in distinct)
    for workload, label in zip(distinct, labels, strict=True):
        if label in project.programs:
            raise Error(f"two kernels would be called {name}_{label}; rename one")
        hint = partial(tune_command, workload, placed.target)
        chosen = next(selector.selections(workload, hint, template))
        file, cuts = project.add(label, chosen.program), [(label, chosen.program)]
        if project.has_wide_cut:
            made_from = workload, chosen.template.name, chosen.config, placed.target
            wide = wide_program(chosen.program, *made_from)
            cuts.append((label if wide == chosen.program else project.add_wide(label, wide), wide))
        entries[workload] = EntryPoint(label, workload, chosen, file, cuts)
    described = {
        "entries": [entry.to_json() for entry in entries.values()],
        "order": [entries[workload].name for workload in listed],
    }
    paths = f"include/{name}/kernels.h", "src/kernels.c", "src/layers.h", "sample.cpp"
    return project.write(folder, described, paths, {"entries": list(entries.values())})


class Parameter(NamedTuple):
    label: str
    identifier: str  # This is the parameter's name in C.
    tensor: Tensor
    is_read: bool
    is_written: bool
    is_scalar: bool


@dataclass(frozen=True)
class EntryPoint:
    name: str
    workload: Workload
    selection: Selection
    file: str
    cuts: list[tuple[str, Program]]  # Each cut of the work (see wide.py) has a named program.

    @property
    def parameters(self) -> list[Parameter]:
        """Return the inputs, and then the outputs that are not also inputs."""
        inputs, outputs = self.workload.inputs, self.workload.outputs
        # A user's name may be a keyword of C++, or one of the library's own.
        suffix, scalars = "_" if isinstance(self.workload, Custom) else "", self.workload.scalars
        return [
            Parameter(name, name + suffix, tensor, name in inputs, name in outputs, name in scalars)
            for name, tensor in (inputs | outputs).items()
        ]

    @property
    def integers(self) -> dict[str, int]:
        """Return the values of the integer scalars that the kernel was tuned at, modulo 2**64."""
        values = self.workload.scalar_values if isinstance(self.workload, Custom) else ()
        return {name: value % 2**64 for name, value in values if isinstance(value, int)}

    @property
    def constants(self) -> list[str]:
        """Return the inputs that can be bound, which are all of an operator's but the first."""
        return [] if isinstance(self.workload, Custom) else list(self.workload.inputs)[1:]

    @property
    def buffers(self) -> dict[str, Tensor]:
        """Return the buffers in the order that the C library numbers them. Cuts share scratch."""
        scratch = {
            name: max((cut.scratch[name] for _, cut in self.cuts), key=lambda each: each.nbytes)
            for name in self.selection.program.scratch
        }
        return self.workload.inputs | self.workload.outputs | scratch

    def places(self, launch: Launch) -> list[int]:
        return [list(self.buffers).index(name) for name in launch.arguments]

    def to_json(self) -> dict[str, Any]:
        program = self.selection.program
        return {
            "name": self.name,
            "workload": self.workload.to_json(),
            "origin": self.selection.origin,
            "template": self.selection.template.name,
            "config": self.selection.config,
            "source": self.file,
            "inputs": {name: each._asdict() for name, each in self.workload.inputs.items()},
            "output": self.workload.output._asdict(),
            "outputs": {name: each._asdict() for name, each in self.workload.outputs.items()},
            "scratch": {name: self.buffers[name]._asdict() for name in program.scratch},
            "packing": [asdict(launch) for launch in program.packing],
            "launches": [asdict(launch) for launch in program.launches],
        }
