"""`optimize`: a copy of a model that runs on our kernels."""

import logging
import os
from collections import defaultdict
from typing import Any, cast

import torch
from torch import fx, nn

from autotune.dispatch.building import check_requirement
from autotune.dispatch.sources import Logs
from autotune.errors import Error
from autotune.ops import arguments
from autotune.records.log import log_files
from autotune.torch import kernels
from autotune.torch.copying import copy_of
from autotune.torch.examples import Example, error_of
from autotune.torch.functions import Lookup
from autotune.torch.layers import accept_folded_state
from autotune.torch.report import Report
from autotune.torch.sensitivity import Sites, exact_sites
from autotune.torch.substitution import Choice, fuse, substitute
from autotune.torch.survey import Survey, is_sequence

_LARGEST_ERROR = 2e-2  # beyond rounding, even in float16


def optimize(
    model: nn.Module,
    example_inputs: Any,
    *,
    logs: Logs = None,
    require: str | None = None,
    keep_slower: bool = False,
    freeze: bool = False,
) -> nn.Module:
    """A copy for inference, with our convolutions, linear layers and softmaxes where they win.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments. The copy's
    `report` lists what was replaced. Nothing is tuned here: `logs` and `require` are as for
    `build`. With `keep_slower`, what is replaced does not depend on timing. With `freeze`, calls
    do not check whether the weights' values have changed.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"optimize takes a torch.nn.Module, not {type(model).__name__}")
    if hasattr(model, "report"):
        raise Error("the model has a `report` already; pass the original, or rename that attribute")
    check_requirement(require)
    files = os.pathsep.join(str(each.absolute()) for each in log_files(logs))
    lookup = Lookup(files, require or "", arguments.flag("freeze", freeze))
    example = Example.of(example_inputs)
    kernels.forget_kernels()
    # Each run has a copy of its own, and the one that is returned has never run.
    with torch.inference_mode(False), torch.no_grad():
        try:
            expected = example.run(_inference_copy(model))
        except Exception as error:
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            raise Error(f"a copy of the model does not run on example_inputs: {reason}") from error
        exact = exact_sites(_inference_copy(model), example)
        report, choices = _chosen(_inference_copy(model), example, lookup, exact, keep_slower)
        report.error = error_of(example.run(_substituted(model, choices)), expected)
        if not report.error <= _LARGEST_ERROR:
            raise Error(
                f"the optimized copy is off by {report.error:.1e} on example_inputs, though each "
                "layer is right: the model magnifies rounding, or depends on state outside itself"
            )
        optimized: Any = _substituted(model, choices)
    optimized.report = report
    if isinstance(optimized, fx.GraphModule):  # whose deep copy has no other attributes
        optimized.meta.setdefault("_user_preserved_attributes", {})["report"] = report
    logging.getLogger("autotune").info("%s", report)
    return cast(nn.Module, optimized)


def _inference_copy(model: nn.Module) -> nn.Module:
    spare = copy_of(model).eval()
    for parameter in spare.parameters():  # a ScriptModule has no `requires_grad_` of its own
        parameter.requires_grad_(False)
    return spare


def _chosen(
    spare: nn.Module, example: Example, lookup: Lookup, exact: Sites, keep_slower: bool
) -> tuple[Report, dict[str, Choice]]:
    """Return the report, and what to replace in each module, by its name."""
    survey, report, sites = Survey(spare, lookup, exact), Report(), defaultdict(list)
    example.run(spare, survey)
    left = {}
    for key, (_, trial, reason) in survey.findings.items():
        if trial is None:
            left[key] = reason
        elif trial.seconds > trial.original_seconds and not keep_slower:
            times = f"{trial.seconds * 1e3:.3f} ms against {trial.original_seconds * 1e3:.3f} ms"
            left[key] = f"our kernel is slower, at {times}"
    for (module, site), (name, trial, _) in survey.findings.items():
        inside = f"{module}." if module else ""  # a module sees its children's calls too
        is_shadowed = any(site == other and child.startswith(inside) for child, other in left)
        if trial and not is_shadowed and (module, site) not in left:
            report.layers.append(trial)
            sites[module].append(site)
        else:
            report.left[name] = left.get((module, site), "a like call inside its module is left")
            report.slower += (trial,) if trial else ()
    report.left |= survey.unreached()
    return report, {
        name: Choice(tuple(each), lookup, tuple(exact.get(name, ())))
        for name, each in sites.items()
    }


def _substituted(model: nn.Module, choices: dict[str, Choice]) -> nn.Module:
    spare = _inference_copy(model)
    for name, module in spare.named_modules():
        if name in choices:
            substitute(module, choices[name])
    for module in filter(is_sequence, spare.modules()):
        if any(hasattr(layer, "_autotune") for layer in module.children()):
            fuse(module)
    if not isinstance(spare, torch.jit.ScriptModule):
        spare.register_load_state_dict_pre_hook(accept_folded_state)
    return spare
