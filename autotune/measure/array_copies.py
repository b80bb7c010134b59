"""Copies of arrays lie in memory as the originals do, since speed and results depend on that.

Those of NumPy, PyTorch and CuPy keep their strides and alignment, and overlap where they did.
"""

import importlib
import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from autotune import devices
from autotune.ops.user.function import HOST
from autotune.ops.user.values import gpu_of, is_torch
from autotune.tensor import Array, learn_dtype

_ALIGNMENT = 64
_VIEWED = "numpy", "torch", "cupy"
_UPLOADED = "numba", "pycuda", "autotune"


class _Original(NamedTuple):
    """It holds only NumPy's objects, since PyTorch sends a tensor down a pipe as shared memory."""

    library: str
    gpu: str | None
    values: Array
    address: int = 0
    strides: tuple[int, ...] = ()  # in bytes
    is_writeable: bool = True
    torch_dtype: str = ""
    requires_grad: bool = False

    @property
    def span(self) -> tuple[int, int]:
        steps = [(n - 1) * step for n, step in zip(self.values.shape, self.strides, strict=True)]
        start = self.address + sum(each for each in steps if each < 0)
        return start, start + sum(map(abs, steps)) + self.values.itemsize


class ArrayCopies:
    def __init__(self, arrays: Sequence[Any]) -> None:
        self._originals = list(map(_original, arrays))
        self.nbytes = sum(each.values.nbytes for each in self._originals)

    def made(self, device: str) -> list[Any]:
        """Return new copies. GPU arrays go to this device or, given the host, back to their own."""
        copies: dict[int, Any] = {}
        for start, end, places in _overlapping(self._originals):
            group = [self._originals[place] for place in places]
            memory = np.zeros(end - start + _ALIGNMENT, np.uint8)
            block = memory[-memory.ctypes.data % _ALIGNMENT :][: end - start]
            for each in group:
                _view(each, block, start, "numpy")[...] = each.values
            if group[0].gpu:
                block = _uploaded(group[0], block, device)
            for place, each in zip(places, group, strict=True):
                copies[place] = _view(each, block, start, each.library)
                if not each.is_writeable:
                    copies[place].flags.writeable = False
        return [
            copies[place] if place in copies else _uploaded(each, each.values, device)
            for place, each in enumerate(self._originals)
        ]

    def uploaded_alike(self, array: Array, device: str) -> Any:
        """Copy an array to the GPU with the library, and so the allocator, that these use."""
        return next((_uploaded(each, array, device) for each in self._originals if each.gpu), None)


def can_copy(value: Any) -> bool:
    """Any other array, such as JAX's or a sparse one, is left to its own way of pickling."""
    if type(value) is np.ndarray:
        return bool(value.nbytes) and not value.dtype.hasobject
    if is_torch(value):
        torch = sys.modules["torch"]
        is_dense = type(value) is torch.Tensor and value.layout == torch.strided
        is_odd = value.is_quantized or value.is_nested or value.is_conj() or value.is_neg()
        return is_dense and not is_odd and (value.is_cpu or value.is_cuda) and value.numel() > 0
    if _library(value) == "cupy":
        return bool(gpu_of(value) and value.size)
    return _library(value) in _UPLOADED and bool(gpu_of(value))


def to_host(array: Any) -> Array:
    """Return the values of any library's array in NumPy."""
    if is_torch(array):
        array = array.detach().cpu().resolve_conj().resolve_neg()
        if array.is_floating_point() and array.element_size() < 4:  # NumPy lacks most of these.
            learn_dtype(dtype := str(array.dtype).removeprefix("torch."))
            return np.asarray(array.float().numpy()).astype(dtype)
        return np.asarray(array.numpy())
    gpu = gpu_of(array)
    for method in ("get", "copy_to_host") if gpu else ():
        if hasattr(array, method):
            return np.asarray(getattr(array, method)())
    if gpu and not hasattr(array, "__array__"):
        device, interface = _opened(gpu), array.__cuda_array_interface__
        copy = np.empty(interface["shape"], interface["typestr"])
        device.read(device.buffer_of(array), copy)
        return copy
    return np.asarray(array)


def overwrite(array: Any, values: Any) -> None:
    """Fill an array from a number or from its like, unless it is read-only."""
    if (gpu := gpu_of(array)) and _library(array) in ("pycuda", "autotune"):
        device, filled = _opened(gpu), np.full(array.shape, to_host(values), array.dtype)
        device.write(device.buffer_of(array), filled)
    else:
        with suppress(ValueError, RuntimeError, TypeError):
            (array.detach() if is_torch(array) else array)[...] = values


def wait_for_gpus() -> None:
    """A function that takes no GPU array may still queue work, as a method on its own arrays."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif (cupy := sys.modules.get("cupy")) and cupy.get_default_memory_pool().total_bytes():
        cupy.cuda.Device().synchronize()


def _library(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0].removesuffix("_cuda")


def _original(array: Any) -> _Original:
    library, gpu = _library(array), gpu_of(array)
    if library == "numpy":
        where = array.ctypes.data, array.strides, array.flags.writeable
        return _Original(library, gpu, array.copy("K"), *where)
    if library == "cupy":
        return _Original(library, gpu, array.get(), array.data.ptr, array.strides)
    if library != "torch":
        return _Original(library, gpu, to_host(array))
    torch, size = sys.modules["torch"], array.element_size()
    flat = array.detach().to("cpu", copy=True, memory_format=torch.contiguous_format).view(-1)
    values = flat.view(torch.uint8).numpy().view(f"V{size}").reshape(tuple(array.shape))
    strides, dtype = tuple(size * each for each in array.stride()), str(array.dtype)
    kind = dtype.removeprefix("torch."), array.requires_grad
    return _Original(library, gpu, values, array.data_ptr(), strides, True, *kind)


def _overlapping(originals: list[_Original]) -> list[tuple[int, int, list[int]]]:
    """Return each block of memory as its aligned start, its end and the places of its arrays."""
    spans = defaultdict(list)
    for place, each in enumerate(originals):
        if each.library in _VIEWED:
            spans[each.gpu and (each.gpu, each.library)].append((*each.span, place))
    blocks: list[tuple[int, int, list[int]]] = []
    for in_one_memory in spans.values():
        reached = -math.inf
        for start, end, place in sorted(in_one_memory):
            if start >= reached:
                blocks.append((start - start % _ALIGNMENT, end, []))
            first, last, places = blocks.pop()
            places.append(place)
            blocks.append((first, reached := max(last, end), places))
    return blocks


def _view(original: _Original, block: Any, start: int, library: str) -> Any:
    offset, values, strides = original.address - start, original.values, original.strides
    if library == "numpy":
        return np.ndarray(values.shape, values.dtype, block, offset, strides)
    module = importlib.import_module(library)
    if library == "cupy":
        with block.device:
            return module.ndarray(values.shape, values.dtype, block.data + offset, strides)
    block, size = module.as_tensor(block), values.itemsize
    view = module.empty(0, dtype=getattr(module, original.torch_dtype), device=block.device)
    view.set_(block.untyped_storage(), offset // size, values.shape, [e // size for e in strides])
    return view.requires_grad_(original.requires_grad)


def _uploaded(like: _Original, array: Array, device: str) -> Any:
    device = str(like.gpu) if device == HOST else device
    number = int(device.partition(":")[2])
    if like.library == "torch":
        return importlib.import_module("torch").from_numpy(array).to(f"cuda:{number}")
    if like.library == "cupy":
        with (cupy := importlib.import_module("cupy")).cuda.Device(number):
            return cupy.asarray(array)
    if like.library == "numba":
        with (cuda := importlib.import_module("numba.cuda")).gpus[number]:
            return cuda.to_device(array)
    return _opened(device).to_device(array)


def _opened(device: str) -> devices.Device:
    return devices.open_device(devices.require_device(None, device)[1])
