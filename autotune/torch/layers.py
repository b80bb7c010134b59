"""The modules that stand in for PyTorch's. Saved models hold these names."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autotune.errors import Error
from autotune.torch import operators

Sizes = int | Sequence[int]


class Call(nn.Module):
    """A function of `torch.nn.functional` as a module, so that it can be replaced like one."""

    def __init__(self, function: str) -> None:
        super().__init__()
        self.function = function

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return getattr(nn.functional, self.function)(*arguments, **options)

    def extra_repr(self) -> str:
        return self.function


class Layer(nn.Module):
    """Has the attributes of the module it replaces. Its methods mirror `torch.nn.functional`."""

    relu: bool
    logs: str

    def conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        if input.dim() == 3:
            return self.conv2d(input[None], weight, bias, stride, padding, dilation, groups)[0]
        stride, dilation = _pair(stride), _pair(dilation)
        if padding == "same":
            totals = [(weight.shape[2 + axis] - 1) * dilation[axis] for axis in (0, 1)]
            sides = [n // 2 for n in totals] + [n - n // 2 for n in totals]
        else:
            sides = _pair(0 if isinstance(padding, str) else padding) * 2
        arguments = (input, weight, bias, stride, sides, dilation, groups)
        result: Tensor = operators.conv2d(*arguments, self.relu, self.logs)
        return result

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = input.reshape(-1, input.shape[-1])
        result: Tensor = operators.dense(rows, weight, bias, self.relu, self.logs)
        return result.reshape(*input.shape[:-1], weight.shape[0])

    def softmax(
        self,
        input: Tensor,
        dim: int | None = None,
        _stacklevel: int = 0,
        dtype: torch.dtype | None = None,
        log: bool = False,
    ) -> Tensor:
        if dim is None:
            raise Error("it names no dim")
        data = input if dtype is None else input.to(dtype)
        result: Tensor = operators.softmax(data, dim, log, self.logs)
        return result

    def log_softmax(self, *arguments: Any, **options: Any) -> Tensor:
        return partial(self.softmax, log=True)(*arguments, **options)

    def extra_repr(self) -> str:
        return "autotune, with ReLU" if self.relu else "autotune"


class TunedConv2d(Layer):
    def forward(self: Any, input: Tensor) -> Any:
        if self.padding_mode != "zeros":
            raise Error(f"it pads by {self.padding_mode}, and the kernels pad with zeros")
        geometry = (self.stride, self.padding, self.dilation, self.groups)
        return self.conv2d(input, self.weight, self.bias, *geometry)


class TunedLinear(Layer):
    def forward(self: Any, input: Tensor) -> Any:
        return self.linear(input, self.weight, self.bias)


class TunedSoftmax(Layer):
    def forward(self: Any, input: Tensor) -> Any:
        return self.softmax(input, self.dim)


class TunedLogSoftmax(Layer):
    def forward(self: Any, input: Tensor) -> Any:
        return self.log_softmax(input, self.dim)


class TunedCall(Layer):
    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        return getattr(self, self.function)(*arguments, **options)


# By exact type: a subclass may compute something else.
REPLACEMENTS: dict[type[nn.Module], type[Layer]] = {
    nn.Conv2d: TunedConv2d,
    nn.Linear: TunedLinear,
    nn.Softmax: TunedSoftmax,
    nn.LogSoftmax: TunedLogSoftmax,
    Call: TunedCall,
}


def _pair(sizes: Sizes) -> list[int]:
    listed = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    return listed * (2 // len(listed))
