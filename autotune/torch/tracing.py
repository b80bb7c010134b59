"""Turning as much of a model as is safe into torch.fx graphs, which show what follows a layer."""

import copy
import inspect
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor, fx, nn

from autotune.torch.examples import Example, error_of
from autotune.torch.layers import Call, Layer

_FUNCTIONS: dict[object, str] = {
    spelling: name
    for name in ("conv2d", "linear", "softmax", "log_softmax")
    for spelling in (getattr(nn.functional, name), getattr(torch, name, name), name)
}


def traced(module: nn.Module, examples: Mapping[nn.Module, Example]) -> nn.Module:
    """The module as one graph; else with its children traced, and itself around them if it can."""
    if _is_opaque(module):
        return module
    if (whole := _graph_of(module, examples.get(module), through_children=True)) is not None:
        return whole
    for name, child in module.named_children():
        setattr(module, name, traced(child, examples))
    around = _graph_of(module, examples.get(module), through_children=False)
    return module if around is None else around


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _is_opaque(module: nn.Module) -> bool:
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
    is_built_in = fx.Tracer().is_leaf_module(module, "") and not is_container
    return is_built_in or isinstance(module, Layer | Call)


def _graph_of(
    module: nn.Module, example: Example | None, *, through_children: bool
) -> fx.GraphModule | None:
    """None unless the graph can stand for the module, and gives its result on the example."""
    if example is None or not _takes_only_tensors(module, example):
        return None
    if any(map(has_hooks, module.modules())) if through_children else has_hooks(module):
        return None

    class Tracer(fx.Tracer):
        proxy_buffer_attributes = True

        def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
            return not through_children or _is_opaque(m)

    with suppress(Exception):  # tracing runs the model's own code on stand-ins for tensors
        spare = copy.deepcopy(module, {id(each): each for each in module.parameters()})
        before = _attributes(spare)
        graph = fx.GraphModule(spare, Tracer().trace(spare), type(module).__name__)
        _wrap_functions(graph)
        keeps_state = _attributes(spare) != before
        if not keeps_state and error_of(example.run(graph), example.run(module)) < 1e-6:
            return graph
    return None


def _takes_only_tensors(module: nn.Module, example: Example) -> bool:
    """A trace would follow one branch of `if mask is None`, whatever a later call passes."""
    given = [*example.arguments, *example.options.values()]
    parameters = inspect.signature(module.forward).parameters.values()
    return all(isinstance(each, Tensor) for each in given) and all(
        each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
        for each in parameters
    )


def _attributes(root: nn.Module) -> list[tuple[str, object]]:
    """Enough to see whether `forward` has assigned or appended, which a graph would not repeat."""
    return [
        (name, len(value) if isinstance(value, list | dict) else id(value))
        for module in root.modules()
        for name, value in vars(module).items()
        if not name.startswith("_tensor_constant")  # the tracer's own
    ]


def _wrap_functions(traced: fx.GraphModule) -> None:
    for node in traced.graph.nodes:
        if node.op in ("call_function", "call_method") and node.target in _FUNCTIONS:
            name = node.name
            while hasattr(traced, name):
                name += "_"
            traced.add_submodule(name, Call(_FUNCTIONS[node.target]))
            node.op, node.target = "call_module", name
    traced.recompile()
