"""A snapshot carries a function or its arguments to another process, and makes fresh copies."""

import copyreg
import functools
import importlib
import io
import pickle
import runpy
import sys
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import Any

import cloudpickle
import numpy as np

from autotune import devices
from autotune.errors import Error
from autotune.ops.user.fingerprint import is_installed, python_function
from autotune.ops.user.function import HOST, Call
from autotune.ops.user.values import gpu_of, is_torch
from autotune.tensor import Array

_CACHED_FUNCTION = type(functools.cache(len))
_being_read: list[str] = []


@dataclass(frozen=True)
class Snapshot:
    pickled: bytes
    arrays: list[tuple[str, Any]]  # Each GPU array has its library's name and a copy on the host.
    gpu: str | None  # They came from here.

    @staticmethod
    def of(value: Any) -> "Snapshot":
        pickler = _Pickler(file := io.BytesIO(), protocol=5)
        pickler.dump(value)
        arrays = [(type(each).__module__.partition(".")[0], each) for each in pickler.arrays]
        return Snapshot(
            file.getvalue(),
            [("torch", e.detach().cpu()) if is_torch(e) else (n, to_host(e)) for n, e in arrays],
            next(map(gpu_of, pickler.arrays), None),
        )

    def copy(self, device: str) -> Any:
        """Return a new copy, with its GPU arrays on this device."""
        arrays = [_to_gpu(*each, device) for each in self.arrays]

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> Any:
                return arrays[place]

        return Unpickler(io.BytesIO(self.pickled)).load()

    def like_its_gpu_arrays(self, array: Array, device: str) -> Any:
        """Copy an array to the GPU with the library, and so the allocator, that these use."""
        library = self.arrays[0][0] if self.arrays else ""
        given = sys.modules["torch"].from_numpy(array) if library == "torch" else array
        return _to_gpu(library, given, device)


def of_code(call: Call) -> Snapshot:
    """Return a snapshot of a call's functions, without its arguments.

    The code itself travels, since a notebook has no file and a cluster's worker may lack it. If it
    uses what cannot be pickled, such as a loaded library, the other process reads its file.
    """
    call, own = replace(call, args=(), kwargs={}), python_function(call.function)
    file = own.__globals__.get("__file__") if own else None
    module = sys.modules.get(own.__module__) if own else None
    is_new = module and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
    by_value = [module] if file and is_new and not is_installed(file) else []
    try:
        for each in by_value:
            cloudpickle.register_pickle_by_value(each)
        return Snapshot.of(vars(call))
    except Exception as error:
        if not (own and file) or "<" in own.__qualname__:
            cure = "make that inside the function, under functools.cache"
            raise Error(f"a worker cannot be sent the function: {error}; {cure}") from error
        is_script = own.__module__ in ("__main__", "<run_path>")
        return Snapshot.of(_InFile(file if is_script else own.__module__, own.__qualname__))
    finally:
        for each in by_value:
            cloudpickle.unregister_pickle_by_value(each)


def of_arguments(call: Call) -> Snapshot:
    try:
        return Snapshot.of((call.args, dict(call.kwargs)))
    except Exception as error:
        raise Error(f"trials need copies of the arguments, but: {error}") from error


def require_not_reading() -> None:
    """A script that tunes as soon as it is run would start workers without end."""
    if _being_read:
        cure = 'so put its tuning under `if __name__ == "__main__":`'
        raise Error(f"workers must read {_being_read[-1]}, {cure}")


def to_host(array: Any) -> Array:
    """Return the values of any library's array in NumPy."""
    if is_torch(array):
        array = array.detach().cpu().resolve_conj().resolve_neg()
        array = array.to_dense()
        if array.is_floating_point() and array.element_size() < 4:  # NumPy lacks most of these.
            return np.asarray(array.float().numpy()).astype(str(array.dtype).removeprefix("torch."))
        return np.asarray(array.numpy())
    for method in ("get", "copy_to_host") if gpu_of(array) else ("toarray",):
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
    def __init__(self, file: io.BytesIO, protocol: int) -> None:
        super().__init__(file, protocol)
        self.arrays: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if type(value).__module__ == "builtins" or not gpu_of(value):
            return None
        if not any(each is value for each in self.arrays):
            self.arrays.append(value)
        return next(place for place, each in enumerate(self.arrays) if each is value)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is _CACHED_FUNCTION:  # It would be pickled by its name alone.
            return _cached, (value.__wrapped__, value.cache_parameters())
        if type(value) is np.ndarray and not (value.flags.forc or value.dtype.hasobject):
            return _strided, (np.array(value), value.strides, value.flags.writeable)
        return super().reducer_override(value)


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

    def __reduce__(self) -> Any:
        return _from_file, (self.home, self.name)


@cache
def defined_in(home: str) -> dict[str, Any]:
    """Return the names that a script or a module defines."""
    _being_read.append(home)
    try:
        is_script = home.endswith(".py") or "/" in home
        return runpy.run_path(home) if is_script else vars(importlib.import_module(home))
    finally:
        _being_read.pop()


def _from_file(home: str, name: str) -> dict[str, Any]:
    defined, (first, *rest) = defined_in(home), name.split(".")
    if not isinstance(call := getattr(reduce(getattr, rest, defined.get(first)), "call", 0), Call):
        raise Error(f"it cannot be pickled, and {home} has no tunable function named {name}")
    return vars(call)


def restored(code: Snapshot, arguments: Snapshot, device: str) -> Call:
    args, kwargs = arguments.copy(device)
    return replace(Call(**code.copy(device)), args=args, kwargs=kwargs)


def _reduced(call: Call) -> Any:
    arguments = of_arguments(call)
    return restored, (of_code(call), arguments, arguments.gpu or HOST)


copyreg.pickle(Call, _reduced)
