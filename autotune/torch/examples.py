"""What each module of a model is called with, and how far apart two results are."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only


@dataclass
class Example:
    """The arguments of a module's first call."""

    arguments: tuple[Any, ...]
    options: dict[str, Any]
    calls: int = 1

    def copy(self) -> "Example":
        return Example(*tree_map_only(Tensor, Tensor.clone, (self.arguments, self.options)))

    def run(self, module: nn.Module) -> Any:
        spare = self.copy()  # the module may work in place
        return module(*spare.arguments, **spare.options)


def observe(model: nn.Module, example: Example) -> dict[nn.Module, Example]:
    """The modules that run, in the order in which they start."""
    seen: dict[nn.Module, Example] = {}

    def note(module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if module in seen:
            seen[module].calls += 1
        else:
            seen[module] = Example(arguments, options).copy()

    watched = (each for each in model.modules() if not isinstance(each, torch.jit.ScriptModule))
    hooks = [module.register_forward_pre_hook(note, with_kwargs=True) for module in watched]
    try:
        example.run(model)
    finally:
        for hook in hooks:
            hook.remove()
    return seen


def error_of(result: Any, expected: Any) -> float:
    """The largest difference among the float tensors, over the largest expected magnitude."""
    ours, theirs = _floats(result), _floats(expected)
    if [each.shape for each in ours] != [each.shape for each in theirs]:
        return float("inf")
    errors = [0.0]
    for one, other in zip(ours, theirs, strict=True):
        is_same = (one == other) | (one.isnan() & other.isnan())
        difference = (one - other).abs().masked_fill(is_same, 0).nan_to_num(torch.inf, torch.inf)
        errors.append(float(difference.max()) / (float(other.nan_to_num(0, 0, 0).abs().max()) or 1))
    return max(errors)


def _floats(result: Any) -> list[Tensor]:
    tensors = (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
    return [each for each in tensors if each.is_floating_point() and each.numel()]
