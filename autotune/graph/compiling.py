"""`compile` turns a whole network into a model that is ready to run."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from autotune import devices
from autotune.dispatch import Sources, log_sources
from autotune.dispatch.advice import notify_untuned
from autotune.dispatch.lookup import UNTUNED
from autotune.dispatch.sources import Logs
from autotune.errors import CompileError, Error
from autotune.extent import NeedsSize, at, is_symbolic
from autotune.graph.compiler import Compiler, typical_sizes
from autotune.graph.linking import Linker
from autotune.graph.numerics import FLOAT32, Numerics
from autotune.graph.source import Source
from autotune.graph.tolerance import resolved
from autotune.ops import arguments
from autotune.runtime.executor import Executor, Progress
from autotune.runtime.model import Model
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
    weights: str | None = None,
    tolerance: float | None = None,
    samples: Iterable[Any] | None = None,
) -> Model:
    """Compile an ONNX file, an `onnx.ModelProto` or a `torch.export.ExportedProgram`.

    The model takes any size in its symbolic dimensions. `shapes`, by input name, gives a size for
    which it is also specialised. Each step gets the kernel that `build` would choose, and
    `device`, `logs`, `only_logs` and `require` are as for that.

    `precision` lets products round their factors, as "bfloat16" does; or, if it is "exact", keeps
    Winograd's algorithm and the FFT out of every convolution. `weights` is "int8" or "int4", and
    quantizes the constant weights of products. `tolerance` instead chooses both for each layer, by
    measuring time and error on `samples`, which are real inputs: `[{"x": x}, ...]`.
    """
    sources = log_sources(logs, only_logs=only_logs)
    numerics = Numerics.of(precision, weights, tolerance, samples)
    result = compile_from(
        model, target, device, sources, shapes, require, numerics=numerics, any_size=True
    )
    # The kernels for other sizes than the typical one are left out, as the command tunes none.
    steps = [s for s in result._schedule.steps if at(s.runs, result._schedule.example)]
    if untuned := [s for s in steps if s.origin in UNTUNED]:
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
    numerics: Numerics = FLOAT32,
    any_size: bool = False,
) -> Model:
    """Compile as `compile` does, but read only `sources`, and do not warn of untuned steps.

    Without `any_size`, `shapes` must fix every dimension, and only that size is compiled now.
    """
    if not isinstance(shapes, Mapping | None):
        raise Error(f'shapes takes a dict such as {{"input_ids": (1, 128)}}, not {shapes!r}')
    given = {
        name: arguments.integers(f"the shape of {name}", shape, minimum=0)
        for name, shape in (shapes or {}).items()
    }
    source = Source(model)
    linker = Linker(*devices.require_device(target, device), sources, require, progress)
    compiler = Compiler(source, linker, numerics, appends=linker.target.is_cpu)
    signature = compiler.signature
    is_fixed = not any(s is None or is_symbolic(s) for s in signature.specialised(given).values())
    compiler.numerics = resolved(compiler, given)
    executors = _for_each_switch(compiler, given) if is_fixed or not any_size else []
    if signature.dynamic_inputs and any_size:
        executors += _symbolic(compiler, given, needs_one=not executors)
    hint = compiler.hint(*(each.schedule for each in executors))
    written = Target.current() if target is None else Target(target)
    has_share = written is not None and "compute_units" in written.options
    choice = compiler.numerics.choice
    return Model(signature, executors, linker.target, compiler.resized, hint, has_share, choice)


def _symbolic(compiler: Compiler, given: Mapping[str, Shape], *, needs_one: bool) -> list[Executor]:
    """Return the executors that take any size, or else say why there are none."""
    signature = compiler.signature
    declared = {name: shape for name, shape in signature.shapes.items() if shape is not None}
    try:
        if unranked := signature.shapes.keys() - declared.keys():
            raise NeedsSize(f"the input {min(unranked)!r}: its rank is not declared")
        compiler.preferred_sizes = signature.sizes(_fixed(signature.specialised(given)))
        return _for_each_switch(compiler, declared)
    except NeedsSize as error:
        reason = str(error)
    except Exception as error:  # A model that compiles at fixed sizes is not to be lost to this.
        if needs_one and isinstance(error, Error) and not isinstance(error, CompileError):
            raise
        reason = f"a failure to compile it for all sizes ({type(error).__name__}: {error})"
    executors = []
    if needs_one:  # A model that cannot be compiled at all should say so now.
        typical = signature.specialised(given)
        sizes = typical_sizes({name: shape or () for name, shape in typical.items()})
        try:
            known = {name: shape for name, shape in at(typical, sizes).items() if shape is not None}
            executors = _for_each_switch(compiler, known)
        except Error as error:
            raise type(error)(
                f"{error}. That is with {sizes}, since the model is compiled for each size "
                f"because of {reason}. Give sizes that it takes in shapes="
            ) from None
    notice = "autotune: %s is compiled again for each new size, because of %s"
    logging.getLogger("autotune").warning(notice, compiler.source.label, reason)
    return executors


def _fixed(shapes: Mapping[str, Shape | None]) -> dict[str, Shape]:
    return {n: shape for n, shape in shapes.items() if shape is not None and not is_symbolic(shape)}


def _for_each_switch(compiler: Compiler, shapes: Mapping[str, Shape]) -> list[Executor]:
    """Compile both branches of each If on an input.

    Fixed sizes may suit only one, as an empty past does. The other then fails if it is called.
    """
    executors, failures = [], []
    for switches in compiler.signature.switch_values:
        try:
            executors.append(compiler.executor(shapes, switches))
        except Error as error:
            failures.append(error)
    if failures and (not executors or not compiler.signature.dynamic_inputs or is_symbolic(shapes)):
        raise failures[0]
    return executors
