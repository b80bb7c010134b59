"""This module makes a workload of a kernel that a T1 file describes."""

import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from autotune.catalogue import t1_schema as schema
from autotune.catalogue.expression import Expression
from autotune.errors import Error, unknown
from autotune.ops.user.arguments import custom
from autotune.ops.user.kernel import Custom
from autotune.paths import PathLike
from autotune.plan import OPTIONS_MARK
from autotune.space import Config
from autotune.tensor import MAX_ELEMENTS, Array, Tensor, as_scalar

_MOST_BYTES, _MOST_GENERATED = 4 << 20, 1 << 22
_FLOATS = {"half": "float16", "float": "float32", "double": "float64"}
_BLOCK = {"block_size_x": 256, "block_size_y": 1, "block_size_z": 1}  # where they are no knobs


def read_t1(
    path: PathLike,
    *,
    reference: Callable[..., Any] | None = None,
    tolerance: float | Mapping[str, float] | None = None,
    flops: float | None = None,
) -> Custom:
    """Return the workload of a T1 file. The keywords are those of `ops.custom`.

    With no `reference` here or in the file, the default config's results stand in for one.
    """
    file = Path(path).expanduser()
    try:
        return _workload(_problem(file), file.absolute().parent, reference, tolerance, flops)
    except OSError as error:
        raise Error(f"cannot read {error.filename}: {error.strerror}") from None
    except Error as error:
        raise Error(f"{file}: {error}") from None


def _problem(file: Path) -> schema.Problem:
    with file.open("rb") as opened:
        if len(data := opened.read(_MOST_BYTES + 1)) > _MOST_BYTES:
            raise Error("it is too large for a T1 file")
    try:
        return schema.Problem.model_validate(json.loads(data))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the document"
        raise Error(f"cannot take it as a T1 file: {place}: {first['msg']}") from None
    except (ValueError, RecursionError) as error:
        raise Error(f"it is not JSON: {error}") from None


def _workload(
    problem: schema.Problem, folder: Path, reference: Any, tolerance: Any, flops: Any
) -> Custom:
    space, spec = problem.configuration_space, problem.kernel_specification
    knobs = {each.name: _values(each) for each in space.tuning_parameters}
    arguments = {each.name or f"argument{n}": each for n, each in enumerate(spec.arguments)}
    if (len(knobs), len(arguments)) != (len(space.tuning_parameters), len(spec.arguments)):
        raise Error("two of its parameters, or two of its arguments, have one name")
    geometry = _Geometry(spec, knobs)
    conditions = [geometry.formula("the condition", each.expression) for each in space.conditions]
    sizes = {**knobs, "ProblemSize": geometry.problem_size}  # A size sees each knob's whole list.
    arrays = {n: _tensor(n, a, sizes) for n, a in arguments.items() if a.memory_type == "Vector"}
    # The file gives an output's first contents, so each is changed in place.
    outputs = {
        name: tensor
        for name, tensor in arrays.items()
        if arguments[name].output or arguments[name].access_type != "ReadOnly"
    }
    if not outputs:
        raise Error("every array is ReadOnly, so no result could be checked")
    if reference is None and spec.reference_arguments:
        answers, allowed = _references(spec.reference_arguments, outputs, folder)
        reference, tolerance = lambda *_: answers, allowed if tolerance is None else tolerance

    def restrict(config: Config) -> bool:
        return all(condition(config) for condition in conditions)

    kind = spec.language.lower()
    kernel = custom(
        name=spec.kernel_name,
        source={kind: _located(spec.kernel_file, folder)},
        inputs={name: arrays.get(name) or _scalar(name, each) for name, each in arguments.items()},
        outputs=outputs,
        knobs=knobs,
        reference=reference,
        launch=geometry.launch,
        restrict=restrict if conditions else None,
        make_inputs=lambda random: {
            name: _filled(arguments[name], tensor, folder, random)
            for name, tensor in arrays.items()
        },
        tolerance=tolerance,
        flops=flops,
        options=[flag for flag in spec.compiler_options if not _is_for_another(flag, kind)],
    )
    constants = [name for name, each in arguments.items() if each.mem_type == "Constant"]
    return replace(kernel, rewrite=partial(_conventional, geometry, constants))


def _values(parameter: schema.Parameter) -> list[Any]:
    """Return a knob's values, with its default first."""
    values = Expression(f"the values of {parameter.name}", parameter.values)()
    values = values if isinstance(values, list) else [values]
    default = parameter.default
    return sorted(values, key=lambda value: default not in (value, [value], str(value)))


class _Geometry:
    """Kernel Tuner divides the problem's size by `GridDiv`, and KTT evaluates `GlobalSize`."""

    def __init__(self, spec: schema.KernelSpecification, knobs: Collection[str]) -> None:
        given = spec.problem_size or []
        listed = given if isinstance(given, list) else [given]
        self.problem_size = [Expression("ProblemSize", each).whole() for each in listed]
        fixed = {**_BLOCK, "ProblemSize": self.problem_size}
        self.formula = partial(Expression, names=knobs, fixed=fixed)
        self.language = spec.language
        self._shared = self.formula("SharedMemory", spec.shared_memory or 0)
        self._threads = [self.formula("LocalSize", each) for _, each in spec.local_size]
        divisors = spec.grid_div_x, spec.grid_div_y, spec.grid_div_z
        if listed and any(divisors):
            self._totals = [self.formula("ProblemSize", n) for n in [*listed, 1, 1][:3]]
            self._divisors = [
                [self.formula("GridDiv", each) for each in axis or [block]]
                for axis, block in zip(divisors, _BLOCK, strict=True)
            ]
        else:
            self._totals = [self.formula("GlobalSize", each) for _, each in spec.global_size]
            counts_threads = (spec.global_size_type or spec.language) == "OpenCL"
            self._divisors = [[each] if counts_threads else [] for each in self._threads]

    def launch(self, config: Config) -> tuple[list[int], list[int], int]:
        blocks = []
        for total, divisors in zip(self._totals, self._divisors, strict=True):
            divisor = math.prod(each.whole(config) for each in divisors)
            blocks.append(-(-total.whole(config) // divisor) if divisor else 0)
        return blocks, [each.whole(config) for each in self._threads], self._shared.whole(config)


def _conventional(geometry: _Geometry, constants: list[str], source: str, config: Config) -> str:
    """Give the source what Kernel Tuner gives one besides its knobs."""
    blocks, threads, _ = geometry.launch(config)
    macros = {f"grid_size_{axis}": size for axis, size in zip("xyz", blocks, strict=True)}
    macros |= {**dict(zip(_BLOCK, threads, strict=True)), "kernel_tuner": 1}
    lines = [f"#define {name} {value}" for name, value in macros.items() if name not in config]
    if geometry.language != "OpenCL":
        for name in (each for each in config if "loop_unroll_factor" in each):
            # This pragma does not expand macros in CUDA, and 0 leaves it to the compiler.
            pragma = f"#pragma unroll {config[name]}" if config[name] else ""
            source = re.sub(rf"#[ \t]*pragma[ \t]+unroll[ \t]+{name}\b", pragma, source)
        lines += [
            f"#error {name} is in __constant__ memory, which nothing fills; read it as an argument"
            for name in constants
            if re.search(rf"__constant__[^;(]*\b{name}\b", source)
        ]
    start = source.index("\n") + 1 if source.startswith(OPTIONS_MARK) else 0
    return "".join([source[:start], *(f"{line}\n" for line in lines), source[start:]])


def _is_for_another(flag: str, kind: str) -> bool:
    """Files carry flags for nvcc that these compilers would refuse, and do not need."""
    return flag.startswith("-std=c++") if kind == "opencl" else bool(re.fullmatch(r"-O\d", flag))


def _located(name: str, folder: Path) -> Path:
    """Seek a file beside the T1 file, above it, and then in the working directory."""
    places = [each / name.replace("\\", "/") for each in (folder, folder.parent, Path.cwd())]
    return next(filter(Path.is_file, places), places[0])


def _dtype(name: str, argument: schema.Argument) -> tuple[str, int]:
    """Return the dtype and the lanes. In T1, float16 is a vector of 16 floats."""
    if floats := re.fullmatch(r"(half|float|double)(2|4|8|16)?", argument.type):
        return _FLOATS[floats[1]], int(floats[2] or 1)
    if re.fullmatch(r"u?int(8|16|32|64)|bool", argument.type):
        return argument.type.replace("bool", "uint8"), 1
    raise Error(f"{name} has the type {argument.type!r}; give one such as float, double or int32")


def _scalar(name: str, argument: schema.Argument) -> Any:
    (dtype, lanes), value = _dtype(name, argument), argument.fill_value
    if lanes > 1 or value is None or argument.fill_type != "Constant":
        raise Error(f"the scalar {name} must be one number, given as FillValue")
    return as_scalar(name, _plain(value), dtype)


def _tensor(name: str, argument: schema.Argument, values: Mapping[str, Any]) -> Tensor:
    dtype, lanes = _dtype(name, argument)
    if argument.size is None:
        raise Error(f"the array {name} needs a Size")
    size = lanes * Expression(f"the size of {name}", argument.size, values).whole(values)
    if not 0 < size <= MAX_ELEMENTS:
        raise Error(f"{name} has {size:,} elements, but may have from 1 to {MAX_ELEMENTS:,}")
    return Tensor((size,), dtype)


def _plain(number: float) -> float:
    """Return 3 for 3.0, which a file may give for an integer."""
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _filled(fill: schema.Fill, tensor: Tensor, folder: Path, random: np.random.Generator) -> Array:
    if fill.fill_type == "Constant":
        value = as_scalar("FillValue", _plain(fill.fill_value or 0), tensor.dtype)
        return np.full(tensor.shape, value)
    if fill.fill_type == "Random":
        largest = fill.fill_value or (1 if tensor.is_float else 100)
        return (random.random(tensor.shape) * (largest + (not tensor.is_float))).astype(
            tensor.dtype
        )
    if fill.fill_type == "Generator":
        if tensor.size > _MOST_GENERATED:
            raise Error(f"a Generator fills at most {_MOST_GENERATED:,} values; use BinaryRaw")
        formula = Expression("the generator", fill.data_source, ["i"])
        each = formula if tensor.is_float else formula.whole
        values = (
            as_scalar("a generator", each({"i": i}), tensor.dtype) for i in range(tensor.size)
        )
        return np.fromiter(values, tensor.dtype)
    if (path := _located(fill.data_source, folder)).stat().st_size != tensor.nbytes:
        raise Error(f"{path} must hold {tensor.size:,} values of {tensor.dtype}")
    return np.fromfile(path, tensor.dtype)


def _references(
    references: list[schema.Reference], outputs: Mapping[str, Tensor], folder: Path
) -> tuple[dict[str, Array], dict[str, float]]:
    """Return the right outputs, and the tolerance of each that has a threshold."""
    answers, tolerances = {}, {}
    for each in references:
        if (name := each.target_name) not in outputs:
            raise unknown("output in ReferenceArguments", name, outputs)
        answers[name] = _filled(each, outputs[name], folder, np.random.default_rng(0))
        if each.validation_threshold is not None:
            is_relative = each.validation_method == "SideBySideRelativeComparison"
            largest = 1 if is_relative else float(np.abs(answers[name]).max()) or 1
            tolerances[name] = each.validation_threshold / largest
    if lacking := outputs.keys() - answers.keys():
        raise Error(f"ReferenceArguments lacks {min(lacking)}; add it, or mark it ReadOnly")
    return answers, tolerances
