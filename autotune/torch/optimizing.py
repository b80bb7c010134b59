"""`optimize`: a copy of a model that runs on our kernels."""

import copy
import logging
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import fx, nn

from autotune.dispatch import Kernel
from autotune.dispatch.sources import Logs
from autotune.errors import CompileError, DeviceError, Error
from autotune.records.log import log_files
from autotune.torch import kernels
from autotune.torch.examples import Example, error_of, observe
from autotune.torch.fusing import Chain, chains_in
from autotune.torch.layers import REPLACEMENTS
from autotune.torch.report import Replaced, Report
from autotune.torch.tracing import traced

_TIMED_CALLS = 5
_LARGEST_ERROR = 1e-2  # beyond rounding, even in float16
_RELATIVES = (nn.modules.conv._ConvNd, nn.Linear, nn.MultiheadAttention, torch.jit.ScriptModule)


def optimize(model: nn.Module, example_inputs: Any, *, logs: Logs = None) -> nn.Module:
    """A copy for inference, with our convolutions, linear layers and softmaxes.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keyword arguments. The
    copy's `report` lists what was replaced. Nothing is tuned here: `logs` is as for `build`.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"optimize takes a torch.nn.Module, not {type(model).__name__}")
    if hasattr(model, "report"):
        raise Error("the model has a `report` already; pass the original, or rename that attribute")
    joined_logs = os.pathsep.join(str(file.absolute()) for file in log_files(logs))
    example = _as_example(example_inputs)
    kernels.forget_kernels()
    with torch.inference_mode(False), torch.no_grad():
        try:
            expected = example.run(_inference_copy(model))
        except Exception as error:
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            raise Error(f"a copy of the model does not run on example_inputs: {reason}") from error
        optimized: Any = _fused(_inference_copy(model), example, expected, joined_logs)
        if optimized is None:
            optimized = _inference_copy(model)
            optimized.report = _replace_layers(optimized, example, joined_logs, fuse=False)
            optimized.report.error = error_of(example.run(optimized), expected)
    logging.getLogger("autotune").info("%s", optimized.report)
    result: nn.Module = optimized.eval()
    return result


def _as_example(inputs: Any) -> Example:
    if isinstance(inputs, Mapping):
        return Example((), dict(inputs))
    return Example(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})


def _inference_copy(model: nn.Module) -> nn.Module:
    spare = copy.deepcopy(model).eval()
    for parameter in spare.parameters():  # a ScriptModule has no `requires_grad_` of its own
        parameter.requires_grad_(False)
    return spare


def _fused(model: Any, example: Example, expected: Any, logs: str) -> nn.Module | None:
    """None if untraced code relied on what tracing or fusing changed, such as an attribute."""
    model = traced(model, observe(model, example))
    with suppress(AttributeError, LookupError, TypeError):
        report = model.report = _replace_layers(model, example, logs, fuse=True)
        report.error = error_of(example.run(model), expected)
        return model if report.error <= _LARGEST_ERROR else None
    return None


def _replace_layers(model: nn.Module, example: Example, logs: str, *, fuse: bool) -> Report:
    examples, report = observe(model, example), Report()
    graphs = [each for each in model.modules() if fuse and isinstance(each, fx.GraphModule)]
    ranks = {
        module: seen.arguments[0].dim()
        for module, seen in examples.items()
        if type(module) in REPLACEMENTS and seen.calls == 1 and seen.arguments
    }
    chains = dict(pair for graph in graphs for pair in chains_in(graph, ranks))
    bypassed = _bypassed(model)
    for name, module in list(model.named_modules()):
        if type(module) in REPLACEMENTS and module in bypassed:
            report.left[name] = "PyTorch runs its whole TransformerEncoderLayer as one operator"
        elif type(module) in REPLACEMENTS and module in examples:
            try:
                chain = chains.get(module, Chain())
                report.layers.append(_replace(name, module, chain, examples[module], logs))
            except (CompileError, DeviceError):
                raise
            except Error as error:
                report.left[name] = str(error)
        elif type(module) in REPLACEMENTS:
            report.left[name] = "the example does not call it"
        elif isinstance(module, _RELATIVES):
            report.left[name] = f"there is no kernel for a {type(module).__name__}"
    for graph in graphs:
        graph.delete_all_unused_submodules()
        graph.recompile()
    return report


def _bypassed(model: nn.Module) -> set[nn.Module]:
    """The modules that PyTorch's fast path would not call, though it does while we watch them."""
    encoders = (each for each in model.modules() if isinstance(each, nn.TransformerEncoderLayer))
    return {inner for each in encoders if each.self_attn.batch_first for inner in each.modules()}


def _replace(name: str, module: nn.Module, chain: Chain, example: Example, logs: str) -> Replaced:
    """Try the replacement on the example, and only then let the module become it."""
    layer = REPLACEMENTS[type(module)]()
    parameters = module._parameters | chain.folded(module)
    vars(layer).update(vars(module), _parameters=parameters, relu=chain.relu, logs=logs)

    def ours() -> Any:
        return layer.forward(*example.arguments, **example.options)

    def theirs() -> Any:
        return chain.finish(module.forward(*example.arguments, **example.options))

    used: list[Kernel] = []
    token = kernels.witness.set(used)
    try:
        result = ours()
    finally:
        kernels.witness.reset(token)
    if not used:
        raise Error("the example gives it an empty tensor")
    fused = ("batch norm",) * (chain.norm is not None) + ("ReLU",) * chain.relu
    times, error = (_seconds(ours), _seconds(theirs)), error_of(result, theirs())
    # In place, so that every name and hook of the module carries over.
    module.__class__, module.__dict__ = type(layer), vars(layer)
    chain.cut_out()
    return Replaced(name, fused, used[0].workload, used[0].origin, *times, error)


def _seconds(call: Callable[[], torch.Tensor]) -> float:
    times = []
    for _ in range(_TIMED_CALLS):
        start = time.perf_counter()
        if (result := call()).is_cuda:
            torch.cuda.synchronize(result.device)
        times.append(time.perf_counter() - start)
    return min(times)
