"""Running a kernel on PyTorch's tensors."""

import os
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autotune import devices
from autotune.dispatch import Kernel, build_from, log_sources
from autotune.errors import Error
from autotune.graph.passes.exact import made_exact
from autotune.ops.workload import Workload
from autotune.torch.stamp import Stamp
from autotune.torch.tensors import as_array, beside_pytorch

_KERNELS_KEPT = 512
_BINDINGS_KEPT = 4  # for each weight; every input shape packs its own copy

# While this holds a list, every kernel that runs is added to it.
witness: ContextVar[list[Kernel] | None] = ContextVar("witness", default=None)


class Weights(NamedTuple):
    """A layer's, and those of a batch norm after it."""

    weight: Tensor
    bias: Tensor | None
    mean: Tensor | None
    variance: Tensor | None
    scale: Tensor | None
    shift: Tensor | None
    epsilon: float
    freeze: bool = False  # the caller's promise that they will not change

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in self if isinstance(each, Tensor)]

    def folded(self) -> dict[str, Any]:
        """As a kernel takes them."""
        weight, bias = self.weight, self.bias
        if self.mean is not None and self.variance is not None:
            factor = (self.variance.float() + self.epsilon).rsqrt()
            factor = factor if self.scale is None else factor * self.scale
            bias = factor * (-self.mean if bias is None else bias - self.mean)
            bias = (bias if self.shift is None else bias + self.shift).to(weight.dtype)
            weight = (weight * factor.view(-1, *[1] * (weight.dim() - 1))).to(weight.dtype)
        return {"weight": as_array(weight)} | ({} if bias is None else {"bias": as_array(bias)})


def run(
    operator: Callable[..., Workload],
    logs: str,
    require: str,
    data: Tensor,
    weights: Weights | None,
    **options: Any,
) -> Tensor:
    """Apply one of `autotune.ops`."""
    given = [each for each in (weights or ())[:2] if each is not None]
    if any(each.device != data.device or each.dtype != data.dtype for each in given):
        kinds = ", ".join(f"{each.dtype} on {each.device}" for each in (data, *given))
        raise Error(f"a layer's input and weights must be alike, not {kinds}")
    shapes = (data.shape, given[0].shape) if given else (data.shape,)
    kernel = _kernel(operator, shapes, data.dtype, data.device, logs, require, **options)
    if (seen := witness.get()) is not None:
        seen.append(kernel)

    out = data.new_empty(kernel.workload.output.shape)
    with beside_pytorch(kernel.device, data.device):
        if weights and _is_worth_binding(weights):
            _bound(kernel, weights)(as_array(data), out=as_array(out))
        else:
            kernel(
                as_array(data), *(weights.folded().values() if weights else ()), out=as_array(out)
            )
    return out


def forget_kernels() -> None:
    """Make the next calls read the logs again."""
    _kernel.cache_clear()


@lru_cache(_KERNELS_KEPT)
def _kernel(
    operator: Callable[..., Workload],
    shapes: tuple[torch.Size, ...],
    dtype: torch.dtype,
    device: torch.device,
    logs: str,
    require: str,
    *,
    exact: bool = False,
    **options: Any,
) -> Kernel:
    workload = operator(*shapes, dtype=str(dtype).removeprefix("torch."), **options)
    # A saved model may have moved to a machine that lacks its logs.
    sources = log_sources([log for log in logs.split(os.pathsep) if log and Path(log).exists()])
    if device.type not in ("cpu", "cuda"):
        raise Error(f"there are kernels for tensors on cpu and cuda, not on {device.type}")
    target, name = ("cuda", str(device)) if device.type == "cuda" else ("opencl -device=cpu", None)
    if exact:
        workload = made_exact(workload, devices.require_device(target, name)[0])
    return build_from(workload, target, name, sources, require=require or None)


def _is_worth_binding(weights: Weights) -> bool:
    """The others are packed on each call. A tensor that is no parameter is seldom seen twice.

    On a GPU, checking the values would make the host wait at every layer, and could not be
    captured in a CUDA graph. Packing is queued like any other work.
    """
    are_parameters = all(isinstance(each, nn.Parameter | None) for each in weights[:2])
    return are_parameters and (weights.weight.is_cpu or weights.freeze)


class _Binding(NamedTuple):
    kernel: Kernel
    stamp: Stamp
    form: object  # what the stamp does not cover

    def is_current(self, tensors: list[Tensor], form: object) -> bool:
        return self.form == form and self.stamp.is_of(tensors) and self.stamp.has_same_values()


_bindings: dict[int, dict[Kernel, _Binding]] = {}  # by the weight's id, for as long as it lives


def _bound(kernel: Kernel, weights: Weights) -> Kernel:
    """The kernel with these weights packed, which is done again only when they change."""
    weight, tensors = weights.weight, weights.tensors
    form = [each.stride() if isinstance(each, Tensor) else each for each in weights]
    if (kept := _bindings.get(id(weight))) is None:
        kept = _bindings[id(weight)] = {}
        weakref.finalize(weight, _bindings.pop, id(weight), None)
    binding = kept.get(kernel)
    if binding is None or not binding.is_current(tensors, form):
        stamp = Stamp(tensors, freeze=weights.freeze)
        binding = kept[kernel] = _Binding(kernel.bind(**weights.folded()), stamp, form)
        for oldest in list(kept)[:-_BINDINGS_KEPT]:
            kept.pop(oldest, None)
    return binding.kernel
