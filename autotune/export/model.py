"""A model's library is the schedule that Python runs, printed as C."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from autotune.dispatch import Sources
from autotune.export.project import Project, numbered, placement
from autotune.export.tables import Tables, distinct_packing
from autotune.export.weights import WeightsFile
from autotune.export.wide import wide_schedule
from autotune.graph.compiler import Compiler
from autotune.graph.linking import Linker
from autotune.graph.source import Source
from autotune.paths import PathLike
from autotune.target import TargetLike
from autotune.tensor import Shape
from autotune.view import View

_LONGEST_STEM = 200  # A file's whole name may have 255 bytes.
# This matches what a file's name cannot hold, and a dot that would make an input look like output.
_ESCAPED = re.compile(r"[\x00-\x1f\x7f/\\%]|\.(?=(out|trace)\Z)")


def export_model(
    model: Any,
    folder: PathLike,
    target: TargetLike | None,
    device: str | None,
    sources: Sources,
    shapes: Mapping[str, Shape],
    name: str,
    require: str | None,
) -> dict[str, Any]:
    """Write the library and return its manifest. Nothing is compiled, so no device is needed."""
    source, placed = Source(model), placement(target, device)
    project = Project("model", name, placed.target, target)
    compiler = Compiler(source, Linker(placed.target, placed.info, sources, require))
    schedule, arrays = compiler.schedule(shapes)

    distinct = {step.program.source: step for step in schedule.steps}
    names = dict(zip(distinct, numbered(s.workload.op for s in distinct.values()), strict=True))
    paths = {text: project.add(names[text], step.program) for text, step in distinct.items()}
    cuts = [schedule]
    if project.has_wide_cut:
        cuts.append(wide_schedule(schedule, placed.target))
        for step, wide in zip(schedule.steps, cuts[1].steps, strict=True):
            names[wide.program.source] = project.add_wide(names[step.program.source], wide.program)
    tables = Tables(cuts[-1])
    in_file = {c.buffer: arrays[c.buffer] for c in tables.constants if c.buffer in arrays}
    weights = WeightsFile(f"{name}.weights", in_file)
    tensors = {
        "inputs": _described(schedule.inputs, "bin"),
        "outputs": _described(schedule.outputs, "out.bin"),
        "stored": _described({label: view for label, _, view in tables.stored}, "trace.bin"),
    }
    steps = [
        {
            "nodes": step.nodes,
            "workload": step.workload.to_json(),
            "origin": step.origin,
            "template": step.template,
            "config": step.config,
            "source": paths[step.program.source],
        }
        for step in schedule.steps
    ]
    return project.write(
        folder,
        {"weights": weights.name, "memory": cuts[-1].arena_bytes, **tensors, "steps": steps},
        [
            *(f"include/{name}/{file}" for file in ("model.h", "model.hpp")),
            *("src/model.c", "src/schedule.h", "src/weights.h", "sample.cpp"),
        ],
        {
            "schedule": cuts[-1],
            "cuts": cuts,
            "packings": [each for cut in cuts for each in distinct_packing(cut)],
            "tables": tables,
            "program_names": names,
            "weights": weights,
            "tensors": tensors,
        },
        {weights.name: weights},
        source.files,
    )


def _described(views: Mapping[str, View], suffix: str) -> list[dict[str, Any]]:
    return [
        {"name": name, **view.tensor._asdict(), "file": f"{_stem(name)}.{suffix}"}
        for name, view in views.items()
    ]


def _stem(name: str) -> str:
    """Return a tensor's file name, escaped and shortened if need be. No two names collide."""
    stem = _ESCAPED.sub(lambda found: f"%{ord(found[0]):02X}", name).encode()
    if len(stem) > _LONGEST_STEM:
        stem = stem[:_LONGEST_STEM] + f"%-{hashlib.sha256(stem).hexdigest()[:16]}".encode()
    return stem.decode(errors="ignore")
