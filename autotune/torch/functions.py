"""Calls of `torch.nn.functional` on our operators, or on PyTorch's where ours cannot serve."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from autotune.torch import operators

_PARAMETERS = {
    "conv2d": ("input", "weight", "bias", "stride", "padding", "dilation", "groups"),
    "linear": ("input", "weight", "bias"),
    "softmax": ("input", "dim", "dtype", "_stacklevel"),
    "log_softmax": ("input", "dim", "dtype", "_stacklevel"),
}
SPELLINGS: dict[object, str] = {
    getattr(owner, name): name
    for name in _PARAMETERS
    for owner in (nn.functional, torch, Tensor)
    if hasattr(owner, name)
}
_DTYPES = {"cpu": (torch.float32,), "cuda": (torch.float32, torch.float16)}


class Lookup(NamedTuple):
    """How kernels are chosen and run, as the operators take it."""

    logs: str = ""
    require: str = ""
    freeze: bool = False


class Call:
    """One call, with the batch norm and the ReLU that are to follow it."""

    def __init__(self, function: str, arguments: Sequence[Any], options: dict[str, Any]) -> None:
        self.function = function
        self.given = {_PARAMETERS[function][n]: each for n, each in enumerate(arguments)}
        self.given.update(options)
        self.is_understood = all(name in _PARAMETERS[function] for name in self.given)
        self.norm: Any = None
        self.relu = self.exact = False

    def site(self) -> str:
        weight = self.given.get("weight")
        detail = self.given.get("dim") if weight is None else weight.shape[0]
        return site_of(self.function, detail)

    def refusal(self) -> str:
        """Why PyTorch must run it; empty if we can."""
        data, weight, bias = (self.given.get(name) for name in ("input", "weight", "bias"))
        tensors = [each for each in (data, weight, bias) if each is not None]
        place = tensors[0].device.type
        dtype = self.given.get("dtype") or (tensors[0] if weight is None else weight).dtype
        if place not in _DTYPES or dtype not in _DTYPES[place]:
            return f"there is no kernel for {str(dtype).removeprefix('torch.')} on {place}"
        if torch.is_autocast_enabled(place):
            return "it runs under autocast"
        learned = tensors if self.norm is None else [*tensors, *self.norm.parameters()]
        is_recorded = torch.is_grad_enabled() and any(each.requires_grad for each in learned)
        if is_recorded or forward_ad._current_level >= 0:
            return "it needs gradients"
        if any(each.is_nested or each.layout != torch.strided for each in tensors):
            return "it has a tensor that is not a plain array"
        if weight is None:
            return "it names no dim" if self.given.get("dim") is None else ""
        is_usual = weight.dim() > 1 and 0 not in weight.shape
        is_usual = is_usual and (bias is None or bias.shape == weight.shape[:1])
        return "" if is_usual else "its weight or bias has an unusual shape"

    def run(self, lookup: Lookup) -> Tensor:
        if self.refusal():
            return self.run_in_pytorch()
        if self.function == "conv2d":
            return self._conv2d(lookup, **self.given)
        if self.function == "linear":
            return self._linear(lookup, **self.given)
        data, dtype = self.given["input"], self.given.get("dtype")
        data, is_log = data if dtype is None else data.to(dtype), self.function == "log_softmax"
        result: Tensor = operators.softmax(
            data, self.given["dim"], is_log, lookup.logs, lookup.require
        )
        return result

    def run_in_pytorch(self) -> Tensor:
        result: Tensor = getattr(nn.functional, self.function)(**self.given)
        result = result if self.norm is None else self.norm.forward(result)
        return result.relu_() if self.relu else result

    def _conv2d(
        self,
        lookup: Lookup,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        images, dilation = input[None] if input.dim() == 3 else input, _pair(dilation)
        if padding == "same":
            totals = [(weight.shape[2 + axis] - 1) * dilation[axis] for axis in (0, 1)]
            sides = [n // 2 for n in totals] + [n - n // 2 for n in totals]
        else:
            sides = _pair(0 if isinstance(padding, str) else padding) * 2
        geometry = (_pair(stride), sides, dilation, groups)
        rest = *self._rest(lookup), self.exact
        result: Tensor = operators.conv2d(images, weight, bias, *geometry, *rest)
        if _is_channels_last(images) or _is_channels_last(weight):
            result = result.contiguous(memory_format=torch.channels_last)
        return result[0] if input.dim() == 3 else result

    def _linear(
        self, lookup: Lookup, input: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        rows = input.reshape(-1, input.shape[-1])
        result: Tensor = operators.dense(rows, weight, bias, *self._rest(lookup))
        return result.reshape(*input.shape[:-1], weight.shape[0])

    def _rest(self, lookup: Lookup) -> tuple[Any, ...]:
        folded = None, None, None, None, 0.0
        if (norm := self.norm) is not None:
            folded = norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.eps
        return self.relu, lookup.logs, lookup.require, *folded, lookup.freeze


def site_of(function: str, detail: object) -> str:
    """A site tells a module's calls apart, whatever the sizes of its input."""
    return f"{function} {detail}"


def _is_channels_last(tensor: Tensor) -> bool:
    """By PyTorch's rule, which also settles the tensors whose axes of length 1 fit both orders."""
    _, channels, height, width = tensor.shape
    image, channel, row, pixel = tensor.stride()
    is_nested = 0 < channel * channels <= pixel and pixel * width <= row
    return bool(is_nested and channel < row * height <= image)


def _pair(sizes: int | Sequence[int]) -> list[int]:
    listed = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    return listed * (2 // len(listed))
