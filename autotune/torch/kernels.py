"""Running a kernel on PyTorch's tensors."""

import os
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune.dispatch import Kernel, build_from, log_sources
from autotune.errors import Error
from autotune.ops.workload import Workload
from autotune.torch.openmp import no_spinning

_KERNELS_KEPT = 512
_BINDINGS_KEPT = 4  # for each weight; every input shape packs its own copy
_SAMPLES = 61  # a prime, so that they do not all fall on one tap of the filters

# While this holds a list, every kernel that runs is added to it.
witness: ContextVar[list[Kernel] | None] = ContextVar("witness", default=None)


def run(
    operator: Callable[..., Workload],
    logs: str,
    data: Tensor,
    *constants: Tensor | None,
    **options: Any,
) -> Tensor:
    """Apply one of `autotune.ops`. `constants` are the weight and the bias, if it has them."""
    given = [each for each in constants if each is not None]
    if any(each.device != data.device or each.dtype != data.dtype for each in given):
        kinds = ", ".join(f"{each.dtype} on {each.device}" for each in (data, *given))
        raise Error(f"a layer's input and weights must be alike, not {kinds}")
    shapes = (data.shape, given[0].shape) if given else (data.shape,)
    kernel = _kernel(operator, shapes, data.dtype, data.device, logs, **options)
    if (seen := witness.get()) is not None:
        seen.append(kernel)

    out = data.new_empty(kernel.workload.output.shape)
    if data.is_cpu:
        with no_spinning():
            _launch(kernel, data, given, out)
    else:
        device: Any = kernel.device
        with device.on_stream(torch.cuda.current_stream(data.device).cuda_stream):
            _launch(kernel, data, given, out)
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
    **options: Any,
) -> Kernel:
    workload = operator(*shapes, dtype=str(dtype).removeprefix("torch."), **options)
    # A saved model may have moved to a machine that lacks its logs.
    sources = log_sources([log for log in logs.split(os.pathsep) if log and Path(log).exists()])
    if device.type == "cuda":
        return build_from(workload, "cuda", str(device), sources)
    if device.type == "cpu":
        return build_from(workload, "opencl -device=cpu", None, sources)
    raise Error(f"there are kernels for tensors on cpu and cuda, not on {device.type}")


def _launch(kernel: Kernel, data: Tensor, constants: list[Tensor], out: Tensor) -> None:
    # Only of a parameter can we tell when it has changed. Anything else is packed on each call.
    is_tracked = (isinstance(c, torch.nn.Parameter) and not c.is_inference() for c in constants)
    if constants and all(is_tracked):
        _bound(kernel, constants)(_array(data), out=_array(out))
    else:
        kernel(_array(data), *map(_array, constants), out=_array(out))


def _array(tensor: Tensor) -> Any:
    """As a kernel takes it, and with no copy if it is contiguous."""
    if tensor.is_cpu:
        return tensor.numpy(force=True)
    tensor = tensor.detach().contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


class _Binding(NamedTuple):
    kernel: Kernel
    stamps: list[object]
    memory: list[Tensor]  # held, so that no new weight can take the same address


_bindings: dict[int, dict[Kernel, _Binding]] = {}  # by the weight's id, for as long as it lives


def _bound(kernel: Kernel, constants: list[Tensor]) -> Kernel:
    """The kernel with these weights packed, which is done again only when they change."""
    weight, stamps = constants[0], [_stamp(each) for each in constants]
    if (kept := _bindings.get(id(weight))) is None:
        kept = _bindings[id(weight)] = {}
        weakref.finalize(weight, _bindings.pop, id(weight), None)
    binding = kept.get(kernel)
    if binding is None or binding.stamps != stamps:
        bound = kernel.bind(**dict(zip(["weight", "bias"], map(_array, constants), strict=False)))
        binding = kept[kernel] = _Binding(bound, stamps, [each.detach() for each in constants])
        for oldest in list(kept)[:-_BINDINGS_KEPT]:
            kept.pop(oldest, None)
    return binding.kernel


def _stamp(tensor: Tensor) -> object:
    """Changes when the tensor does. PyTorch counts no write through `.data`, hence the sample."""
    sample = b""
    if tensor.is_cpu:
        values = tensor.numpy(force=True)
        sample = values.flat[:: values.size // _SAMPLES + 1].tobytes()
    return tensor._version, tensor.data_ptr(), tensor.stride(), sample
