"""`optimize` returns a copy of a model that runs on the backend, and that can be saved."""

import logging
import math
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from autotune.dispatch.sources import Logs
from autotune.errors import Error
from autotune.measure.turns import time_in_turns
from autotune.ops.workload import Workload
from autotune.records.log import log_files
from autotune.target import Target, TargetLike
from autotune.torch import migration
from autotune.torch.backend.explanation import Explanation, merged, noting
from autotune.torch.copying import copy_of
from autotune.torch.examples import Example, error_of
from autotune.torch.runner import Settings, attach, detach

_LARGEST_ERROR = 2e-2  # This is beyond rounding, even in float16.
_TIMED_CALLS = 5
_WHOLE = "(the model)"


class Layer(NamedTuple):
    """A layer is one step of a schedule. Saved models refer to this class by name."""

    name: str  # This module holds the step's first operator.
    workload: Workload
    origin: str


@dataclass(repr=False)
class Report(Explanation):
    """A report says how the example ran. Saved models refer to this class by name."""

    layers: list[Layer] = field(default_factory=list)
    error: float = 0.0

    def __repr__(self) -> str:
        return f"{super().__repr__()}\nthe output's error is {self.error:.1e}"


class Traced(nn.Module):
    """This stands in for an `fx.GraphModule`, which loses a new `forward` when it is saved."""

    def __init__(self, traced: fx.GraphModule) -> None:
        vars(self).update(vars(traced), graph_module=traced)
        del self._graph

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return type(self.graph_module).forward(self, *arguments, **keywords)  # type: ignore[union-attr]


def optimize(
    model: nn.Module,
    example_inputs: Any,
    *,
    target: TargetLike | None = None,
    logs: Logs = None,
    require: str | None = None,
    keep_slower: bool = False,
    freeze: bool = False,
    precision: str | None = None,
    weights: str | None = None,
) -> nn.Module:
    """Return a copy for inference that runs on the `torch.compile` backend.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments. The copy is
    checked and timed on it, and its `report` says how that call ran. A copy that is slower than
    the original is left to PyTorch, unless `keep_slower`. Nothing is tuned here. The other
    keywords are the backend's options.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"optimize takes a torch.nn.Module, not {type(model).__name__}")
    if hasattr(model, "report") and not isinstance(model.report, Report | migration.Report):
        raise Error("the model has a `report` of its own; rename that attribute")
    files = tuple(str(each.absolute()) for each in log_files(logs))
    written = None if target is None else str(Target(target))
    settings = Settings(files, require, freeze, written, precision, weights)
    settings.options()  # This refuses a wrong keyword before anything runs.
    # The trial has copies of its own, so that the one that is returned has never run.
    with torch.inference_mode(False), torch.no_grad():
        report = _trial(model, Example.of(example_inputs), settings, keep_slower)
        optimized: Any = _inference_copy(model)
    if _WHOLE not in report.left:
        attach(optimized, settings)
    if not isinstance(optimized, torch.jit.ScriptModule):
        optimized.register_load_state_dict_pre_hook(migration.accept_folded_state)
    optimized.report = report
    logging.getLogger("autotune").info("%s", report)
    return optimized  # type: ignore[no-any-return]


def _inference_copy(model: nn.Module) -> nn.Module:
    spare = copy_of(model).eval()
    for module in spare.modules():
        detach(module)
    for parameter in spare.parameters():  # A ScriptModule has no `requires_grad_` of its own.
        parameter.requires_grad_(False)
    return Traced(spare) if isinstance(spare, fx.GraphModule) else spare


def _trial(model: nn.Module, example: Example, settings: Settings, keep_slower: bool) -> Report:
    """Run the example in PyTorch and on the backend, and compare the results and the times."""
    try:
        expected = example.run(original := _inference_copy(model))
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        raise Error(f"a copy of the model does not run on example_inputs: {reason}") from error
    if isinstance(model, torch.jit.ScriptModule):
        return Report(left={_WHOLE: "Dynamo cannot capture TorchScript"})
    attach(ours := _inference_copy(model), settings)
    try:
        with noting() as noted:
            result = example.run(ours)
    except torch._dynamo.exc.TorchDynamoException as error:
        return Report(left={_WHOLE: f"Dynamo cannot capture it: {error}".splitlines()[0]})
    if not noted:
        return Report(left={_WHOLE: "Dynamo captures no graph of it"})
    report = Report(**vars(merged(noted)), error=error_of(result, expected))
    if not report.error <= _LARGEST_ERROR:
        is_lowered = settings.weights or settings.precision not in (None, "exact")
        if not (is_lowered or report.is_autocast) or not math.isfinite(report.error):
            raise Error(
                f"the optimized copy is off by {report.error:.1e} on example_inputs: "
                "the model magnifies rounding, or depends on state outside itself"
            )
        # The rounding was asked for, and the report tells its cost. Any other cause still raises.
        _trial(model, example, settings._replace(precision="exact", weights=None), True)
    if report.schedules and not keep_slower:
        after, before = _seconds([ours, original], example)
        if after > before:
            times = f"{after * 1e3:.3f} ms against {before * 1e3:.3f} ms"
            report.schedules, report.left = 0, {_WHOLE: f"our kernels are slower, at {times}"}
            return report
    report.layers = list(map(Layer, report.modules, report.workloads, report.origins))
    return report


def _seconds(models: list[nn.Module], example: Example) -> list[float]:
    """Return each model's least time, which leaves out the copying of the example."""

    def timed(model: nn.Module, /, *arguments: Any, **keywords: Any) -> float:
        start = time.perf_counter()
        model(*arguments, **keywords)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    samples = time_in_turns(models, lambda each: example.run(partial(timed, each))[0], _TIMED_CALLS)
    return [min(each) for each in samples]
