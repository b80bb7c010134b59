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

from autotune.errors import Error
from autotune.measure.array_copies import ArrayCopies, can_copy
from autotune.ops.user.fingerprint import is_installed, python_function
from autotune.ops.user.function import HOST, Call

_CACHED_FUNCTION = type(functools.cache(len))
_DEFINITIONS = type, FunctionType, _CACHED_FUNCTION
_SCRIPTS = "__main__", "<run_path>"
_being_read: list[str] = []


@dataclass(frozen=True)
class Snapshot:
    pickled: bytes
    arrays: ArrayCopies

    @staticmethod
    def of(value: Any, definitions: list[Any] | None = None) -> "Snapshot":
        """Classes and functions are added to any `definitions`, rather than pickled."""
        pickler = _Pickler(file := io.BytesIO(), definitions)
        pickler.dump(value)
        return Snapshot(file.getvalue(), ArrayCopies(pickler.arrays))

    def copy(self, device: str, definitions: Sequence[Any] = ()) -> Any:
        """Return a new copy, with its GPU arrays on this device."""
        held = {"array": self.arrays.made(device), "code": definitions}

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: tuple[str, int]) -> Any:
                return held[place[0]][place[1]]

        return Unpickler(io.BytesIO(self.pickled)).load()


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


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, definitions: list[Any] | None) -> None:
        super().__init__(file, protocol=5)
        self.arrays: list[Any] = []
        self._definitions, self._places = definitions, dict[int, int]()

    def persistent_id(self, value: Any) -> tuple[str, int] | None:
        if self._definitions is not None and isinstance(value, _DEFINITIONS):
            return "code", self._place(self._definitions, value)
        return ("array", self._place(self.arrays, value)) if can_copy(value) else None

    def _place(self, held: list[Any], value: Any) -> int:
        if id(value) not in self._places:
            self._places[id(value)] = len(held)
            held.append(value)
        return self._places[id(value)]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ctypes.CDLL):  # It would be pickled with this process's addresses.
            raise pickle.PicklingError("it uses a library that ctypes has loaded")
        if str(type(value).__module__).startswith("autotune.") and hasattr(value, "by_value"):
            return value.by_value()
        if type(value) is _CACHED_FUNCTION and not _is_library(value):  # Its name is not enough.
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _is_library(function: Any) -> bool:
    own = python_function(function)
    return not own or is_installed(own.__code__.co_filename)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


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


def _restored(code: Snapshot, arguments: Snapshot) -> Call:
    fields, definitions = code.copy(HOST)
    args, kwargs = arguments.copy(HOST, definitions)
    return replace(Call(**fields), args=args, kwargs=kwargs)


copyreg.pickle(Call, lambda call: (_restored, of_call(call)))
