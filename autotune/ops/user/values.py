"""This module recognises a function's arguments, without importing their libraries."""

import hashlib
import math
import re
import sys
from collections.abc import Iterable, Iterator
from enum import Enum
from pathlib import PurePath
from types import ModuleType
from typing import Any

import numpy as np

from autotune.ops.user.function import Plain
from autotune.tensor import Tensor

_MOST_ITEMS = 16  # A longer tuple or list is data, which only its length describes.
_LONGEST_TEXT = 64
_NO_ARRAYS = np.generic, np.dtype, type, ModuleType
_SMALL = tuple, list, dict
_SIZED = *_SMALL, set, frozenset, bytes, bytearray, range
_NAMED = Enum, PurePath, np.dtype, complex
_EXACT = frozenset({bool, int, str, type(None)})
_torch_kinds: set[type] = set()  # Looking a class up here is far quicker than `is_array`.


def is_array(value: Any) -> bool:
    if not hasattr(value, "shape") or isinstance(value, _NO_ARRAYS):
        return False
    return hasattr(value, "dtype") or hasattr(value, "__array__")


def is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def gpu_of(value: Any) -> str | None:
    """Return the device of a GPU array, as in "cuda:1", and None for anything else."""
    if is_torch(value):
        backend = "hip" if sys.modules["torch"].version.hip else "cuda"
        return f"{backend}:{value.device.index}" if value.is_cuda else None
    if not (hasattr(type(value), "__cuda_array_interface__") and _is_on_gpu(value)):
        return None
    if allocator := getattr(value, "_allocated_by", None):
        return str(allocator.info.id)
    return f"cuda:{getattr(getattr(value, 'device', None), 'id', 0)}"


def _is_on_gpu(array: Any) -> bool:
    """JAX's arrays have the attribute wherever they are, but on the host reading it raises."""
    try:
        return bool(array.__cuda_array_interface__)
    except (AttributeError, RuntimeError):
        return False


def token(value: Any) -> object:
    """Two values with equal tokens are `described` alike. A call pays for this, so it is quick."""
    kind = type(value)
    if kind is np.ndarray:
        return value.shape, value.dtype
    if kind in _EXACT:
        return kind, value
    if kind in _torch_kinds:
        return value.shape, value.dtype, value.device
    if kind is float:
        return value if value == value else "nan"
    if is_torch(value):
        _torch_kinds.add(kind)
        return token(value)
    if is_array(value):
        return kind, value.shape, getattr(value, "dtype", None), device_token([value])
    if isinstance(value, dict) and _has_parts(value):
        return tuple(value), tuple(map(token, value.values()))
    if _has_parts(value):
        return kind, tuple(map(token, value))
    if isinstance(value, np.generic):
        return token(value.item())
    return kind, _whole(value)


def device_token(arguments: Iterable[Any]) -> object:
    """Return what tells apart the devices of the first array that is not NumPy's."""
    for value in arguments:
        if (kind := type(value)) in _torch_kinds:
            return value.device
        if kind is not np.ndarray and kind not in _EXACT and is_array(value):
            device = getattr(value, "device", None)
            return getattr(device, "id", device)  # CuPy's devices cannot be hashed.
    return None


def parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield an argument with its name or, if it is a small container, each thing in it."""
    if not _has_parts(value):
        yield name, value
        return
    for place, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from parts(f"{name}[{place}]", item)


def described(value: Any) -> Tensor | Plain:
    """Return what a key holds of one part of an argument."""
    if not is_array(value):
        return _whole(value)
    dtype = str(getattr(value, "dtype", type(value).__name__))
    return Tensor(tuple(map(int, value.shape)), dtype.removeprefix("torch."))


def knob_value(value: Any) -> Any:
    """Return what a log holds of a knob's value: itself, or else its name."""
    if isinstance(value, tuple | list):
        return tuple(map(knob_value, value))
    if type(value) is str:
        return value
    return _plain(value, otherwise=getattr(value, "__name__", None) or _without_address(value))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _has_parts(value: Any) -> bool:
    """A tuple holds settings or arrays. A list of anything but arrays is data."""
    if not isinstance(value, _SMALL) or not 0 < len(value) <= _MOST_ITEMS:
        return False
    if isinstance(value, dict):
        return all(type(name) is str for name in value)
    return isinstance(value, tuple) or is_array(value[0])


def _whole(value: Any) -> Tensor | Plain:
    if isinstance(value, _SIZED):
        return Tensor((len(value),), type(value).__name__)
    name = getattr(value, "__name__", None)  # of a function or a class, such as np.float32
    return _plain(value, otherwise=name if isinstance(name, str) else type(value).__name__)


def _plain(value: Any, otherwise: str) -> Plain:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, _NAMED) or _is_torch_setting(value):
        value = str(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, str) and len(value) > _LONGEST_TEXT:
        return digest(value)
    return value if isinstance(value, Plain) else otherwise


def _is_torch_setting(value: Any) -> bool:
    return type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device")


def _without_address(value: Any) -> str:
    return re.sub(r" at 0x\w+", "", repr(value))
