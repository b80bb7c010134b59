"""This module opens the models that earlier releases saved, and runs them on the backend.

Pickle finds classes and functions by name, so this module answers to the names of the modules that
held them. A saved `require` is dropped, because its records were for other workloads.
"""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from autotune.ops.workload import Workload
from autotune.torch.runner import Runner, Settings, attach, forward

for _name in ("functions", "layers", "report", "substitution"):
    sys.modules[f"autotune.torch.{_name}"] = sys.modules[__name__]


@dataclass(frozen=True)
class Replaced:
    name: str
    fused: tuple[str, ...]
    workload: Workload
    origin: str
    seconds: float
    original_seconds: float
    error: float


class Report:
    layers: list[Replaced]
    left: dict[str, str]
    error: float
    slower: tuple[Replaced, ...] = ()

    @property
    def workloads(self) -> list[Workload]:
        return [layer.workload for layer in (*self.layers, *self.slower)]

    def __repr__(self) -> str:
        lines = [
            f"{each.name or '(the model)'}: {', '.join((each.workload.op, *each.fused))}; "
            f"{each.origin}, {each.original_seconds * 1e3:.3f} ms before, "
            f"{each.seconds * 1e3:.3f} ms after, error {each.error:.1e}"
            for each in self.layers
        ]
        lines += [f"left {name or 'the model'}: {reason}" for name, reason in self.left.items()]
        lines.append(f"{len(self.layers)} replaced; the output's error is {self.error:.1e}")
        return "\n".join(lines)


# Release 0.1.0 gave each replaced module a `Choice`, and a `forward` of the two below.


class Lookup:
    def __new__(cls, logs: str, *_: Any) -> Any:
        return Settings.of_joined(logs)


class Choice:
    def __new__(cls, sites: Any, settings: Settings, *_: Any) -> Any:
        return Runner(settings)


def substituted_forward(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return forward(module._autotune, None, module, *arguments, **keywords)


def fused_forward(sequence: nn.Sequential, input: Any) -> Any:
    for layer in sequence:
        if hasattr(layer, "_autotune"):
            return forward(layer._autotune, None, sequence, input)  # type: ignore[arg-type]
    return nn.Sequential.forward(sequence, input)


# The first format held modules of its own in place of PyTorch's.


class Call(nn.Module):
    """This module calls a function of `torch.nn.functional`."""

    function: str
    passed: tuple[str, ...] = ()  # These attributes follow the input as arguments.
    relu = False

    def forward(self, *arguments: Any, **keywords: Any) -> Tensor:
        given = [*(arguments or [keywords.pop("input")]), *(getattr(self, n) for n in self.passed)]
        result: Tensor = getattr(nn.functional, self.function)(*given, **keywords)
        return result.relu() if self.relu else result


class TunedCall(Call):
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "forward" not in state:
            attach(self, Settings.of_joined(state["logs"]))


class TunedConv2d(TunedCall):
    function, passed = "conv2d", ("weight", "bias", "stride", "padding", "dilation", "groups")


class TunedLinear(TunedCall):
    function, passed = "linear", ("weight", "bias")


class TunedSoftmax(TunedCall):
    function, passed = "softmax", ("dim",)


class TunedLogSoftmax(TunedCall):
    function, passed = "log_softmax", ("dim",)


def accept_folded_state(model: nn.Module, state: Any, prefix: str, *_: Any) -> None:
    """Let `load_state_dict` take a state whose batch norms the first format had folded away.

    Those batch norms become identities.
    """
    saved = getattr(state, "_metadata", None)  # It names every module of the saved model.
    folded = {
        name: norm
        for name, norm in model.named_modules()
        if saved and name not in saved and type(norm) in (nn.BatchNorm1d, nn.BatchNorm2d)
    }
    kept = (key for key in model.state_dict() if key.rpartition(".")[0] not in folded)
    if prefix or not folded or not all(key in state for key in kept):
        return
    for name, norm in folded.items():
        values = {"weight": 1, "running_var": 1 - norm.eps}
        for key, tensor in norm.state_dict().items():
            state[f"{name}.{key}"] = torch.full_like(tensor, values.get(key, 0))
    for name, layer in model.named_modules():
        lacks_bias = type(layer) in (nn.Conv2d, nn.Linear) and layer.bias is None
        if lacks_bias and (bias := state.get(f"{name}.bias")) is not None:
            layer.bias = nn.Parameter(layer.weight.new_empty(bias.shape), requires_grad=False)
