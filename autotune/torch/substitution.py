"""Making a module's calls run on our kernels. Saved models hold these names.

A module keeps its class and its own `forward`, which runs as it always did. Single calls of
PyTorch's functions are exchanged for equivalent ones as they happen, so nothing is assumed about
what the code around them does.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.overrides import TorchFunctionMode

from autotune.torch.functions import SPELLINGS, Call, Lookup

_NORMS = {(nn.Conv2d, 4): nn.BatchNorm2d, (nn.Linear, 2): nn.BatchNorm1d}  # by the input's rank


class Choice(NamedTuple):
    sites: tuple[str, ...]  # of the calls to exchange
    lookup: Lookup
    exact: tuple[str, ...] = ()  # the sites where Winograd's errors would show


def substitute(module: nn.Module, choice: Choice) -> None:
    vars(module)["_autotune"] = choice
    _wrap(module, substituted_forward)


def fuse(sequence: nn.Module) -> None:
    _wrap(sequence, fused_forward)


def _wrap(module: nn.Module, forward: Callable[..., Any]) -> None:
    wrapper: Any = partial(forward, module)
    wrapper.__wrapped__ = module.forward  # for whoever reads its signature
    module.forward = wrapper


class Substitution(TorchFunctionMode):
    def __init__(self, choice: Choice, norm: Any = None, relu: bool = False) -> None:
        super().__init__()
        self.choice, self.norm, self.relu = choice, norm, relu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in SPELLINGS and (call := Call(SPELLINGS[func], args, kwargs or {})).is_understood:
            call.norm, call.relu = self.norm, self.relu
            call.exact = call.site() in self.choice.exact
            is_chosen = call.site() in self.choice.sites and all(each is Tensor for each in types)
            return call.run(self.choice.lookup) if is_chosen else call.run_in_pytorch()
        return func(*args, **kwargs or {})


def substituted_forward(module: Any, /, *arguments: Any, **options: Any) -> Any:
    with Substitution(module._autotune):
        return type(module).forward(module, *arguments, **options)


def fused_forward(sequence: nn.Sequential, input: Any) -> Any:
    """Only of an `nn.Sequential` is it certain that nothing else reads what a layer gives."""
    layers, position = list(sequence), 0
    while position < len(layers):
        layer, norm, relu = layers[position], None, False
        if hasattr(layer, "_autotune") and isinstance(input, Tensor):
            norm, relu = followers(layer, layers[position + 1 :], input.dim())
        if norm is not None or relu:
            with Substitution(layer._autotune, norm, relu):  # type: ignore[arg-type]
                input = type(layer).forward(layer, input)
        else:
            input = layer(input)
            _count_update(layer)
        position += 1 + (norm is not None) + relu
    return input


def followers(layer: nn.Module, rest: Sequence[nn.Module], rank: int) -> tuple[Any, bool]:
    """The batch norm and the ReLU that a layer can take in, as all three are at this moment."""
    is_known = type(layer) in (nn.Conv2d, nn.Linear) and "_conv_forward" not in layer.__dict__
    is_ours = getattr(layer.__dict__.get("forward"), "func", None) is substituted_forward
    if not is_known or _is_watched(layer) or ("forward" in layer.__dict__ and not is_ours):
        return None, False
    norm: Any = _first(rest, _NORMS.get((type(layer), rank)))
    if norm is not None and (norm.training or norm.running_mean is None):
        return None, False
    return norm, _first(rest if norm is None else rest[1:], nn.ReLU) is not None


def _first(layers: Sequence[nn.Module], kind: type | None) -> nn.Module | None:
    if not layers or type(first := layers[0]) is not kind:
        return None
    return None if _is_watched(first) or "forward" in first.__dict__ else first


def _is_watched(module: nn.Module) -> bool:
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    return bool(own or modules._global_forward_hooks or modules._global_forward_pre_hooks)


def _count_update(layer: Any) -> None:
    """PyTorch does not count a batch norm's writes to its statistics, which a fold must notice."""
    if layer.training and type(layer) in _NORMS.values() and layer.running_mean is not None:
        torch.autograd.graph.increment_version(layer.running_mean)
