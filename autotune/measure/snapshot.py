"""A snapshot carries a function or its arguments to another process, and makes fresh copies."""

import copyreg
import ctypes
import functools
import importlib
import io
import pickle
import runpy
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np

from autotune import devices
from autotune.errors import Error
from autotune.ops.user.fingerprint import is_installed, python_function
from autotune.ops.user.function import HOST, Call
from autotune.ops.user.values import gpu_of, is_torch
from autotune.tensor import Array, learn_dtype

_CACHED_FUNCTION = type(functools.cache(len))
_DEFINITIONS = type, FunctionType, _CACHED_FUNCTION
_SCRIPTS = "__main__", "<run_path>"
_being_read: list[str] = []


@dataclass(frozen=True)
class Snapshot:
    pickled: bytes
    arrays: list[tuple[str, Any]]  # Each GPU array has its library's name and a copy on the host.
    gpu: str | None  # They came from here.

    @staticmethod
    def of(value: Any, definitions: list[Any] | None = None) -> "Snapshot":
        """Classes and functions are added to any `definitions`, rather than pickled."""
        pickler = _Pickler(file := io.BytesIO(), definitions)
        pickler.dump(value)
        arrays = [
            ("torch", each.detach().cpu()) if is_torch(each) else (_package(each), to_host(each))
            for each in pickler.arrays
        ]
        return Snapshot(file.getvalue(), arrays, next(map(gpu_of, pickler.arrays), None))

    def copy(self, device: str, definitions: Sequence[Any] = ()) -> Any:
        """Return a new copy, with its GPU arrays on this device."""
        held = {"array": [_to_gpu(*each, device) for each in self.arrays], "code": definitions}

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: tuple[str, int]) -> Any:
                return held[place[0]][place[1]]

        return Unpickler(io.BytesIO(self.pickled)).load()

    def like_its_gpu_arrays(self, array: Array, device: str) -> Any:
        """Copy an array to the GPU with the library, and so the allocator, that these use."""
        library = self.arrays[0][0] if self.arrays else ""
        given = sys.modules["torch"].from_numpy(array) if library == "torch" else array
        return _to_gpu(library, given, device)


def of_call(call: Call) -> tuple[Snapshot, Snapshot]:
    """Return a snapshot of a call's functions, and one of its arguments.

    The code itself travels, since a notebook has no file and a cluster's worker may lack it. If it
    uses what cannot be pickled, such as a loaded library, the other process reads its file.
    """
    own = python_function(call.function)
    file = own.__globals__.get("__file__") if own else None
    # Copies of the arguments share these with the function, and so share its caches.
    definitions: list[Any] = []
    arguments = _of_arguments(call, definitions)
    try:
        with _by_value(own.__module__ if own and file and not is_installed(file) else ""):
            return Snapshot.of(({**vars(call), "args": (), "kwargs": {}}, definitions)), arguments
    except Exception as error:
        if not (own and file) or "<" in own.__qualname__:
            cure = "make that in a function under functools.cache"
            raise Error(f"a worker cannot be sent the function: {error}; {cure}") from error
    is_script = own.__module__ in _SCRIPTS
    place = _InFile(file if is_script else own.__module__, own.__qualname__, is_script)
    return Snapshot.of((place, [])), _of_arguments(call, None)


def _of_arguments(call: Call, definitions: list[Any] | None) -> Snapshot:
    try:
        return Snapshot.of((call.args, dict(call.kwargs)), definitions)
    except Exception as error:
        raise Error(f"trials need copies of the arguments, but: {error}") from error


@contextmanager
def _by_value(module: str) -> Iterator[None]:
    if module not in sys.modules or module in cloudpickle.list_registry_pickle_by_value():
        yield
        return
    cloudpickle.register_pickle_by_value(sys.modules[module])
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(sys.modules[module])


def require_not_reading() -> None:
    """A script that tunes as soon as it is run would start workers without end."""
    if _being_read:
        cure = 'so put its tuning under `if __name__ == "__main__":`'
        raise Error(f"workers must read {_being_read[-1]}, {cure}")


def to_host(array: Any) -> Array:
    """Return the values of any library's array in NumPy."""
    if is_torch(array):
        array = array.detach().cpu().resolve_conj().resolve_neg()
        if array.is_floating_point() and array.element_size() < 4:  # NumPy lacks most of these.
            learn_dtype(dtype := str(array.dtype).removeprefix("torch."))
            return np.asarray(array.float().numpy()).astype(dtype)
        return np.asarray(array.numpy())
    for method in ("get", "copy_to_host") if gpu_of(array) else ():
        if hasattr(array, method):
            return np.asarray(getattr(array, method)())
    if gpu := gpu_of(array):
        device, interface = _opened(gpu), array.__cuda_array_interface__
        copy = np.empty(interface["shape"], interface["typestr"])
        device.read(device.buffer_of(array), copy)
        return copy
    return np.asarray(array)


def _to_gpu(library: str, array: Any, device: str) -> Any:
    number = int(device.partition(":")[2])
    if library == "torch":
        return array.to(f"cuda:{number}")
    if library == "cupy":
        with (cupy := importlib.import_module("cupy")).cuda.Device(number):
            return cupy.asarray(array)
    if library.startswith("numba"):
        with (cuda := importlib.import_module("numba.cuda")).gpus[number]:
            return cuda.to_device(array)
    return _opened(device).to_device(array)


def _opened(device: str) -> devices.Device:
    return devices.open_device(devices.require_device(None, device)[1])


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, definitions: list[Any] | None) -> None:
        super().__init__(file, protocol=5)
        self.arrays: list[Any] = []
        self._definitions = definitions

    def persistent_id(self, value: Any) -> tuple[str, int] | None:
        if self._definitions is not None and isinstance(value, _DEFINITIONS):
            return "code", _place(self._definitions, value)
        if type(value).__module__ != "builtins" and gpu_of(value):
            return "array", _place(self.arrays, value)
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ctypes.CDLL):  # It would be pickled with this process's addresses.
            raise pickle.PicklingError("it uses a library that ctypes has loaded")
        if _package(value) == "autotune" and hasattr(value, "by_value"):
            return value.by_value()
        if type(value) is _CACHED_FUNCTION and not _is_library(value):  # Its name is not enough.
            return _cached, (value.__wrapped__, value.cache_parameters())
        if type(value) is np.ndarray and not (value.flags.forc or value.dtype.hasobject):
            return _strided, (np.array(value), value.strides, value.flags.writeable)
        return super().reducer_override(value)


def _place(held: list[Any], value: Any) -> int:
    if not any(each is value for each in held):
        held.append(value)
    return next(place for place, each in enumerate(held) if each is value)


def _package(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _is_library(function: Any) -> bool:
    own = python_function(function)
    return not own or is_installed(own.__code__.co_filename)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _strided(values: Array, strides: tuple[int, ...], is_writeable: bool) -> Array:
    """Pickling makes a view contiguous, which would change its speed."""
    spans = [(length - 1) * stride for length, stride in zip(values.shape, strides, strict=True)]
    memory = np.zeros(sum(map(abs, spans)) + values.itemsize, np.uint8)
    offset = -sum(span for span in spans if span < 0)
    view: Array = np.ndarray(values.shape, values.dtype, memory, offset, strides)
    view[...], view.flags.writeable = values, is_writeable
    return view


@dataclass(frozen=True)
class _InFile:
    home: str  # This is a script's path or a module's name.
    name: str
    is_script: bool

    def __reduce__(self) -> Any:
        return _from_file, (self.home, self.name, self.is_script)


def _from_file(home: str, name: str, is_script: bool) -> dict[str, Any]:
    _being_read.append(home)
    try:
        defined = runpy.run_path(home) if is_script else vars(importlib.import_module(home))
    finally:
        _being_read.pop()
    owner = name.rpartition(".")[0]
    for each in list((vars(defined[owner]) if owner in defined else defined).values()):
        call = getattr(each, "__dict__", {}).get("call")
        if isinstance(call, Call) and getattr(python_function(each), "__qualname__", "") == name:
            return vars(call)
    raise Error(f"{name} cannot be pickled, and reading {home} does not define it")


def restored(code: Snapshot, arguments: Snapshot, device: str) -> Call:
    fields, definitions = code.copy(device)
    args, kwargs = arguments.copy(device, definitions)
    return replace(Call(**fields), args=args, kwargs=kwargs)


def _reduced(call: Call) -> Any:
    code, arguments = of_call(call)
    return restored, (code, arguments, arguments.gpu or HOST)


copyreg.pickle(Call, _reduced)
