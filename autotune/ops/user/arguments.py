"""`ops.custom` checks what the user says of their kernel, and makes a workload of it."""

import json
import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np

from autotune.errors import Error, unknown
from autotune.ops import arguments
from autotune.ops.user.includes import Includer, line_directive, read_source
from autotune.ops.user.kernel import Custom
from autotune.paths import PathLike
from autotune.space import Config, Split
from autotune.tensor import MAX_ELEMENTS, Tensor

_DTYPES = (
    *("float16", "bfloat16", "float32", "float64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_KNOB_TEXT = re.compile(r"[A-Za-z0-9_.+\- ]+")  # cannot end a #define or open a comment
_OPTION = re.compile(r"-[\w=+,.:/-]+|-D\w+=[\w.+\- ()]*", re.ASCII)  # nor can these
_MOST_SPLITS = 200_000
_BACKENDS = ("cuda", "hip", "opencl", "llvm")
_SAME_LANGUAGE = {"hip": "cuda", "llvm": "opencl"}  # The first can take the second's source.

T = TypeVar("T")
ByTarget: TypeAlias = T | Mapping[str, T]
TensorLike = tuple[Sequence[int], str]
Tensors = Mapping[str, TensorLike]


def custom(
    *,
    name: str,
    source: ByTarget[str | os.PathLike[str]],
    inputs: Mapping[str, TensorLike | str | np.generic],
    output: TensorLike | None = None,
    outputs: Tensors | None = None,
    knobs: Mapping[str, Iterable[Any] | Split],
    reference: Callable[..., Any] | None,
    launch: ByTarget[Callable[[Config], Any]],
    temporaries: Tensors | Callable[[Config], Tensors] | None = None,
    restrict: Callable[[Config], bool] | None = None,
    make_inputs: Callable[[np.random.Generator], Any] | None = None,
    tolerance: float | Mapping[str, float] | None = None,
    flops: float | None = None,
    include_dirs: PathLike | Iterable[PathLike] = (),
    options: ByTarget[str | Iterable[str]] = (),
) -> Custom:
    """Describe the kernel `name` in `source`, which is a text or a `Path`.

    It takes the inputs in order, then the outputs that are not inputs. An input given as a bare
    dtype is a scalar, and an output that is also an input is changed in place.

    Knobs reach the source as `#define`. Given a config, `restrict` returns whether it is allowed,
    and `launch` the blocks, the threads per block and any bytes of dynamic shared memory; or a
    list of dicts with `kernel`, `arguments`, `blocks`, `threads` and `shared_bytes`.
    `source`, `launch` and `options` may each be a dict, keyed by the kind of target.
    `make_inputs` is given a NumPy generator and returns the inputs to check on.
    """
    if (output is None) == (outputs is None):
        raise Error("give either output=(shape, dtype), or outputs= as a dict of those")
    outputs = {"out": output} if output is not None else outputs
    if not (isinstance(inputs, Mapping) and isinstance(knobs, Mapping)):
        raise Error("inputs and knobs each take a dict, keyed by name")
    for each in (name, *inputs, *knobs):
        identifier(each)
    if output is not None and "out" in inputs:
        raise Error("'out' names the output; give that input another name")
    scalars = {label: _scalar(given) for label, given in inputs.items() if _is_scalar(given)}
    parameters = {
        label: Tensor((), scalars[label][0]) if label in scalars else _tensor(label, given)
        for label, given in inputs.items()
    }
    if not (results := tensors("outputs", outputs)):
        raise Error("outputs must name at least one array")
    for label in results.keys() & parameters.keys():
        if label in scalars or results[label] != parameters[label]:
            raise Error(f"{label} is changed in place, so it must be the same array in inputs")
    beside = Path(sys._getframe(1).f_code.co_filename).parent  # the caller's file
    values = tuple((knob, _knob_values(knob, given)) for knob, given in knobs.items())
    for knob, split in values:
        if taken := knobs.keys() & defines(knob, [0] * getattr(split, "parts", 0)):
            raise Error(f"{min(taken)} is a factor of the split {knob}; call that knob otherwise")
    include_dirs = (
        [include_dirs] if isinstance(include_dirs, str | os.PathLike) else [*include_dirs]
    )

    def made(source: Any, launch: Any, options: Any) -> Custom:
        flags, folders = _options_and_folders(options, include_dirs, beside)
        return Custom(
            name,
            *_texts(source, folders, beside),
            flags,
            tuple(parameters.items()),
            tuple((label, value) for label, (_, value) in scalars.items()),
            tuple(results.items()),
            values,
            _tolerances(tolerance, results),
            reference,
            launch,
            temporaries or {},
            restrict,
            make_inputs,
            operations=_flops(flops),
        )

    if not any(isinstance(each, Mapping) for each in (source, launch, options)):
        return made(source, launch, options)
    sources, launches = _by_backend(source), _by_backend(launch)
    for backend, lender in _SAME_LANGUAGE.items():
        for table in (each for each in (sources, launches) if lender in each):
            table.setdefault(backend, table[lender])
    flags = _by_backend(options)
    variants = {
        backend: made(sources[backend], launches[backend], flags.get(backend, ()))
        for backend in _BACKENDS
        if backend in sources and backend in launches
    }
    if not variants:
        raise Error("source and launch must have some kind of target in common")
    keys = json.dumps({backend: each.key for backend, each in variants.items()})
    first = next(iter(variants.values()))
    return replace(first, source=keys, headers=(), options=(), variants=tuple(variants.items()))


def defines(knob: str, value: Any) -> dict[str, Any]:
    """Return the macros by which a knob reaches the source. A split has one for each factor."""
    if isinstance(value, list):
        return {f"{knob}_{place}": factor for place, factor in enumerate(value)}
    return {knob: value}


def _by_backend(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        return dict.fromkeys(_BACKENDS, given)
    for kind in given.keys() - {*_BACKENDS, "rocm"}:
        raise unknown("kind of target", kind, [*_BACKENDS, "rocm"])
    return {"hip" if kind == "rocm" else kind: each for kind, each in given.items()}


def _flops(given: Any) -> int:
    if given is not None and not (isinstance(given, Real) and 0 <= float(given) < math.inf):
        raise Error(f"flops takes the number of operations in one call, not {given!r}")
    return int(float(given or 0))


def identifier(given: Any) -> str:
    if not isinstance(given, str) or not _IDENTIFIER.fullmatch(given):
        raise Error(f"{given!r} cannot name a kernel, array or knob: it is no C identifier")
    return given


def tensors(what: str, given: Any) -> dict[str, Tensor]:
    if not isinstance(given, Mapping):
        raise Error(f"{what} takes a dict of (shape, dtype), keyed by name, not {given!r}")
    return {identifier(name): _tensor(name, each) for name, each in given.items()}


def _tensor(name: str, given: Any) -> Tensor:
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise Error(f"{name} takes (shape, dtype), not {given!r}")
    return Tensor(arguments.shape(name, given[0]), arguments.dtype(given[1], _DTYPES))


def _is_scalar(given: Any) -> bool:
    return isinstance(given, str | type | np.dtype | np.generic)


def _scalar(given: Any) -> tuple[str, Any]:
    """Return a scalar's dtype, and its value if it has one."""
    if isinstance(given, np.generic):
        return arguments.dtype(given.dtype, _DTYPES), given.item()
    return arguments.dtype(given, _DTYPES), None


def _located(given: PathLike, beside: Path) -> Path:
    path = Path(given).expanduser()
    return beside / path if not path.exists() and (beside / path).exists() else path


def _texts(source: Any, folders: list[Path], beside: Path) -> tuple[str, str, tuple[str, ...]]:
    """Return the source as written, the same with its headers written in, and those headers."""
    if isinstance(source, os.PathLike):
        path = _located(source, beside)
        includer, written = Includer(folders, [path.parent, Path()]), read_source(path)
        text = line_directive(1, path.name) + includer.expanded(written, path.name, path.parent)
    elif not isinstance(source, str):
        raise Error(f"source takes the kernel's text or a Path, not {source!r}")
    elif re.fullmatch(r"[^\n(#]+\.\w+", source):
        raise Error(f"source takes the kernel's text; for a file, give Path({source!r})")
    else:
        includer = Includer(folders, [Path(), beside])
        written = source.removeprefix("\ufeff").replace("\r\n", "\n")
        text = includer.expanded(written, "source", None)
    return written, text, tuple(includer.headers.values())


def _options_and_folders(
    options: Any, include_dirs: Any, beside: Path
) -> tuple[tuple[str, ...], list[Path]]:
    """`-I` names a folder, so that its headers are hashed too."""
    named = list(include_dirs)
    words, flags = iter(shlex.split(options) if isinstance(options, str) else options), []
    for word in words:
        flag = f"{word}{next(words, '')}" if word in ("-I", "-D") else str(word)
        if folder := re.fullmatch(r"(?:-I|--include-path=)(.+)", flag):
            named.append(folder[1])
        elif _OPTION.fullmatch(flag):
            flags.append(flag)
        else:
            raise Error(f"options takes a compiler's, each as -name or -name=value, not {flag!r}")
    folders = [_located(each, beside) for each in named]
    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise Error(f"there is no include folder {missing[0]}")
    return tuple(flags), folders


def _tolerances(given: Any, outputs: Mapping[str, Tensor]) -> tuple[tuple[str, float], ...]:
    if not isinstance(given, Mapping):
        given = {} if given is None else dict.fromkeys(outputs, given)
    for name, value in given.items():
        if name not in outputs:
            raise unknown("output", name, outputs)
        if not (isinstance(value, Real) and float(value) >= 0):
            raise Error(f"tolerance takes a number of at least 0, not {value!r}")
    return tuple((name, float(value)) for name, value in given.items())


def _knob_values(name: str, given: Any) -> tuple[Any, ...] | Split:
    if isinstance(given, Split):
        length, parts = arguments.integers(f"the split {name}", (given.length, given.parts), 1)
        if length > MAX_ELEMENTS or parts > 16 or Split(length, parts).size > _MOST_SPLITS:
            raise Error(f"the knob {name} has too many splits; use fewer parts or a shorter axis")
        return Split(length, parts)
    listed = given if isinstance(given, Iterable) and not isinstance(given, str) else ()
    values = tuple(value.item() if isinstance(value, np.generic) else value for value in listed)
    if not values:
        raise Error(f"the knob {name} takes a list of values, not {given!r}")
    for value in values:
        is_number = isinstance(value, int | float) and math.isfinite(value)
        if not is_number and not (isinstance(value, str) and _KNOB_TEXT.fullmatch(value)):
            raise Error(f"the knob {name} takes finite numbers and plain words, not {value!r}")
    return values
