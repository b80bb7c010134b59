"""The batch norm and the ReLU that a layer can take in."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from autotune.torch.layers import Call
from autotune.torch.tracing import has_hooks

_RELUS = (nn.functional.relu, torch.relu, torch.relu_, "relu", "relu_")


@dataclass
class Chain:
    """What follows a layer, each step being the only reader of the one before."""

    norm: Any = None
    relu: bool = False
    nodes: list[fx.Node] = field(default_factory=list)  # the layer's, then those of the steps

    def folded(self, layer: Any) -> dict[str, nn.Parameter]:
        """New parameters, since the layer may share its own with another."""
        if self.norm is None:
            return {}
        norm = self.norm
        statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
        weight, bias = fuse_conv_bn_weights(layer.weight, layer.bias, *statistics)
        return {"weight": weight, "bias": bias}

    def finish(self, result: torch.Tensor) -> torch.Tensor:
        """The steps as PyTorch runs them."""
        result = result if self.norm is None else self.norm(result)
        return result.relu_() if self.relu else result

    def cut_out(self) -> None:
        for node in reversed(self.nodes[1:]):
            node.replace_all_uses_with(self.nodes[0])
            node.graph.erase_node(node)


def chains_in(traced: fx.GraphModule, ranks: dict[nn.Module, int]) -> Iterator[tuple[Any, Chain]]:
    """`ranks` has the modules that run just once, each with the rank of its input."""
    read_directly = {
        node.target.rpartition(".")[0] for node in traced.graph.find_nodes(op="get_attr")
    }
    for node in traced.graph.nodes:
        layer = _module(traced, node)
        is_product = type(layer) in (nn.Conv2d, nn.Linear) or (
            type(layer) is Call and layer.function in ("conv2d", "linear")
        )
        if not is_product or layer not in ranks or node.target in read_directly:
            continue
        chain, step = Chain(nodes=[node]), _only_reader(node)
        if step and _can_fold(layer, norm := _module(traced, step), ranks[layer]):
            chain.norm = norm
            chain.nodes.append(step)
            step = _only_reader(step)
        if step and _is_relu(traced, step):
            chain.relu = True
            chain.nodes.append(step)
        yield layer, chain


def _module(traced: fx.GraphModule, node: fx.Node) -> Any:
    """The module that a node calls, unless a hook is watching what goes in or comes out."""
    module = traced.get_submodule(str(node.target)) if node.op == "call_module" else None
    return None if module is None or has_hooks(module) else module


def _only_reader(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _can_fold(layer: nn.Module, norm: Any, rank: int) -> bool:
    kinds = (type(layer), type(norm), rank)
    is_per_filter = kinds in ((nn.Conv2d, nn.BatchNorm2d, 4), (nn.Linear, nn.BatchNorm1d, 2))
    return is_per_filter and norm.running_mean is not None


def _is_relu(traced: fx.GraphModule, node: fx.Node) -> bool:
    if node.op == "call_module":
        return type(_module(traced, node)) is nn.ReLU
    return node.target in _RELUS
