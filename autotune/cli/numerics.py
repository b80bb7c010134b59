"""These flags say how precisely a whole network is computed."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from autotune.cli import array_files, options
from autotune.cli.output import duration, show
from autotune.errors import Error
from autotune.graph.numerics import FLOAT32, Numerics
from autotune.runtime.choice import Choice

_FLAGS = {
    "precision": (str | None, options.PRECISION_HELP),
    "weights": (str | None, "int8 or int4: quantize the constant weights of a model's products."),
    "tolerance": (float | None, "Choose both for each layer, within this error on --samples."),
    "samples": (list[Path] | None, "Real inputs: an .npz file each, or a folder; repeatable."),
}


def numerics_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags that it receives as `numerics`."""
    added = [
        options.parameter(name, Annotated[kind, typer.Option(f"--{name}", help=text)])
        for name, (kind, text) in _FLAGS.items()
    ]

    @functools.wraps(command)
    def wrapper(*workload: Any, **flags: Any) -> None:
        precision, weights, tolerance, paths = map(flags.pop, _FLAGS)
        if (tolerance is None) != (not paths):
            raise Error("--tolerance and --samples go together: it is measured on real inputs")
        samples = {str(file): _sample(file) for file in _sample_files(paths or [])}
        numerics = Numerics.of(precision, weights, tolerance, [] if paths else None)
        numerics = replace(numerics, samples=samples, sample_paths=tuple(paths or ()))
        command(*workload, numerics=numerics, **flags)

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "numerics"]
    return options.with_parameters(wrapper, [*own, *added])


def _sample(file: Path) -> Any:
    found = array_files.load(file)
    if isinstance(found, dict) and array_files.is_unnamed(found):
        return list(found.values())
    return found


def _sample_files(paths: Sequence[Path]) -> list[Path]:
    files = []
    for path in (each.expanduser() for each in paths):
        found = sorted(path.glob("[!.]*.np[yz]")) if path.is_dir() else [path]
        if not found:
            raise Error(f"the folder {path} has no .npz or .npy file")
        files += found
    return files


def require_float32(numerics: Numerics, reason: str) -> None:
    """Refuse these flags where they would do nothing. `reason` follows the name of one."""
    if numerics != FLOAT32:
        raise Error(f"{numerics.flags[0]} {reason}")


def show_choice(choice: Choice | None, width: int) -> None:
    """Show what a tolerance came to, in rows whose labels have this width."""
    if not choice:
        return
    counts = Counter(choice.layers.values()).most_common()
    lowered = ", ".join(f"{count} to {option}" for option, count in counts)
    rows = {"lowered": lowered or "no layer, as none gains time within the tolerance"}
    rows["error"] = (
        f"{choice.error:.1e} against float32 on {choice.samples} samples, and "
        f"{choice.error_aside:.1e} on those kept aside; the tolerance is {choice.tolerance:g}"
    )
    if choice.seconds and choice.float32_seconds:
        rows["sample"] = (
            f"{duration(choice.seconds)} against {duration(choice.float32_seconds)} in float32, "
            f"{choice.float32_seconds / choice.seconds:.2f}× the speed"
        )
    for label, text in rows.items():
        show(f"{label:<{width}}{text}")


def choice_json(choice: Choice | None) -> dict[str, Any]:
    return {"choice": choice._asdict()} if choice else {}
