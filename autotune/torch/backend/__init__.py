"""This is the backend of `torch.compile(model, backend="autotune")`.

Dynamo captures a graph, and AOTAutograd turns it into ATen operators that mutate nothing. For each
set of sizes, that graph is recorded and partitioned, and each partition is translated to ONNX and
compiled.
"""

import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import fx

from autotune.errors import Error
from autotune.torch.backend.explanation import Explanation, note
from autotune.torch.backend.options import Options

_NEEDS_GRADIENTS = "it needs gradients; call it under torch.no_grad() or torch.inference_mode()"


def compile_graph(
    module: fx.GraphModule, examples: Sequence[Any], options: Any = None, mode: str | None = None
) -> Callable[..., Any]:
    """This is the entry point that `torch.compile` finds."""
    from autotune.torch.backend.captured import CapturedGraph

    if mode is not None:
        raise Error(f"the backend has no modes, such as {mode!r}; it takes options=")
    return compile_with(partial(CapturedGraph, options=Options.of(options)), module, examples)


def compile_with(
    compiler: Callable[[fx.GraphModule, list[int]], Any],
    module: fx.GraphModule,
    examples: Sequence[Any],
) -> Callable[..., Any]:
    """`compiler` takes a graph of ATen operators, and the positions of its weights."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    if _needs_gradients(module):
        return _in_pytorch(module)  # It runs unchanged, as AOTAutograd has no second derivatives.
    return aot_autograd(
        inference_compiler=lambda aten, _: make_boxed_func(compiler(aten, _weights(aten))),
        fw_compiler=lambda aten, _: make_boxed_func(_in_pytorch(aten)),
    )(module, examples)


def _weights(aten: fx.GraphModule) -> list[int]:
    """Return the positions of the parameters and buffers that are static and only read."""
    facts: Any = torch._guards.TracingContext.get().fw_metadata
    owned = {*facts.static_input_indices} - {*facts.mutated_inp_runtime_indices}
    traced = [each.meta.get("val") for each in aten.graph.find_nodes(op="placeholder")]
    return [n for n, each in enumerate(traced) if n in owned and _has_static_shape(each)]


def _has_static_shape(traced: Any) -> bool:
    return isinstance(traced, torch.Tensor) and all(type(size) is int for size in traced.shape)


def _needs_gradients(module: fx.GraphModule) -> bool:
    computed = (node for node in module.graph.nodes if node.op != "placeholder")
    results = (node.meta.get("example_value") for node in computed)
    return any(isinstance(each, torch.Tensor) and each.grad_fn is not None for each in results)


def _in_pytorch(module: fx.GraphModule) -> Callable[..., Any]:
    _warn_of_gradients()
    return partial(_run_in_pytorch, module, Explanation(left={"(a graph)": _NEEDS_GRADIENTS}))


def _run_in_pytorch(module: fx.GraphModule, explanation: Explanation, *inputs: Any) -> Any:
    note(explanation)
    return module(*inputs)


@cache
def _warn_of_gradients() -> None:
    logging.getLogger("autotune").warning("autotune: PyTorch runs a graph, as %s", _NEEDS_GRADIENTS)
