"""This module compiles a model for the inputs that a command is given."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from autotune import devices
from autotune.cli.model import Shapes, one_shape_set
from autotune.cli.progress import ProgressBar
from autotune.dispatch import Sources
from autotune.errors import Error
from autotune.extent import at, is_symbolic
from autotune.graph import samples
from autotune.graph.compiler import Compiler
from autotune.graph.compiling import compile_from
from autotune.graph.linking import Linker
from autotune.graph.numerics import Numerics
from autotune.graph.source import Source
from autotune.runtime import arrays
from autotune.runtime.executor import Executor
from autotune.runtime.model import Model
from autotune.runtime.saved.archive import is_saved_model
from autotune.runtime.saved.loading import load
from autotune.runtime.schedule import Schedule
from autotune.target import TargetLike
from autotune.tensor import Array, Tensor

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL.onnx", help="The network.")]
InputOption = Annotated[
    list[str] | None, typer.Option("--input", help="NAME=FILE.npy; the others are random.")
]


def compile_with_inputs(
    model: str,
    files: list[str] | None,
    input_shape: list[str] | None,
    target: TargetLike | None,
    device: str | None,
    sources: Sources,
    numerics: Numerics,
) -> tuple[Model, dict[str, Array]]:
    """Return the model and all its inputs. Those that no file gives are random.

    A tolerance holds only for real inputs, so with neither files nor shapes a sample is taken.
    """
    given, shapes = _arrays_and_shapes(files, input_shape)
    if numerics.tolerance and not shapes:
        linker = Linker(*devices.require_device(target, device), sources)
        signature = Compiler(Source(model), linker).signature
        *_, given = samples.distinct(numerics.samples, signature).values()
        shapes = {name: array.shape for name, array in given.items()}
    with ProgressBar() as bar:
        compiled = compile_from(
            model, target, device, sources, shapes, progress=bar.compiled, numerics=numerics
        )
    return compiled, _completed(_named(given, compiled), compiled._schedule)


def load_with_inputs(
    path: Path, files: list[str] | None, input_shape: list[str] | None, device: str | None
) -> tuple[Model, dict[str, Array]]:
    """Do the same for a saved model. A size that nothing gives is the one it was compiled for."""
    given, shapes = _arrays_and_shapes(files, input_shape)
    model = load(path, device=device)
    given, declared = _named(given, model), model._signature.specialised(shapes)
    fixed = {n: s for n, s in declared.items() if s is not None and not is_symbolic(s)}
    sizes = model._signature.sizes(fixed)
    for schedule in (each.executor.schedule for each in model._entry_points):
        example = {name: sizes.get(name, size) for name, size in schedule.example.items()}
        fits = all(at(schedule.inputs[name].shape, example) == fixed[name] for name in fixed)
        if fits and all(np.all(given.get(n, on) == on) for n, on in schedule.switches.items()):
            return model, _completed(given, replace(schedule, example=example))
    raise Error(f"{path} has no code for the shapes {fixed}, only for {model._compiled_shapes()}")


def _arrays_and_shapes(
    files: list[str] | None, input_shape: list[str] | None
) -> tuple[dict[str, Array], Shapes]:
    given = dict(map(_input, files or []))
    if len(given) < len(files or []):
        raise Error("--input gives an input more than once; name each, as in NAME=FILE.npy")
    stated = one_shape_set(input_shape)
    for name in given.keys() & stated.keys():
        arrays.checked(name or "--input", given[name], Tensor(stated[name], given[name].dtype.name))
    return given, stated | {name: array.shape for name, array in given.items()}


def _named(given: dict[str, Array], model: Model) -> dict[str, Array]:
    if "" not in given:
        return given
    if len(model.inputs) > 1:
        raise Error(f"--input takes NAME=FILE.npy; the inputs are {', '.join(model.inputs)}")
    return dict.fromkeys(model.inputs, given[""])


def _completed(given: dict[str, Array], schedule: Schedule) -> dict[str, Array]:
    inputs = schedule.random_inputs() | given
    return {
        name: arrays.contiguous(arrays.checked(name, inputs[name], view.tensor))
        for name, view in at(schedule.inputs, schedule.example).items()
    }


def selected(model: Model, inputs: dict[str, Array]) -> Executor:
    """Return the executor that these inputs run on. Each branch of an If on an input has one."""
    return model._prepared((), inputs).entry_point.executor


def files_read(model: str, files: list[str] | None) -> list[Path]:
    """Return the model's files and the inputs', which nothing that a command writes may replace."""
    given = (Path(_name_and_file(flag)[1]).expanduser() for flag in files or [])
    path = Path(model).expanduser()
    return [*([path] if is_saved_model(path) else Source(model).files), *given]


def _name_and_file(flag: str) -> tuple[str, str]:
    if "=" not in flag or Path(flag).is_file():
        return "", flag
    name, _, file = flag.partition("=")
    return name, file


def _input(flag: str) -> tuple[str, Array]:
    name, file = _name_and_file(flag)
    try:
        with Path(file).expanduser().open("rb") as opened:
            array = np.lib.format.read_array(opened)
    except OSError as error:
        raise Error(f"cannot read the input {file}: {error.strerror}") from None
    except ValueError as error:
        raise Error(f"{file} is not an array as numpy.save writes one: {error}") from None
    return name, array.astype(array.dtype.newbyteorder("="), copy=False)
