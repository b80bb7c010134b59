"""This module loads a shared library from its bytes. It needs no folder that can be written."""

import _ctypes
import ctypes
import itertools
import os
import weakref

from autotune.errors import CompileError, MachineError

_CLOSE_ON_EXEC = 1
_LIBC = ctypes.CDLL(None, use_errno=True)  # conda's Python has no `os.memfd_create`.
_numbers = itertools.count()


def load(image: bytes, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    """The library is unloaded when it is dropped, since a tuning run goes through thousands."""
    try:
        if (descriptor := _LIBC.memfd_create(b"/autotune-code", _CLOSE_ON_EXEC)) < 0:
            raise OSError(os.strerror(ctypes.get_errno()))
        with os.fdopen(descriptor, "wb") as file:
            file.write(image)
            file.flush()
            library = ctypes.CDLL(_new_path(descriptor), mode)
    except OSError as error:
        if "undefined symbol" in str(error):
            raise CompileError(str(error).partition(": ")[2]) from None
        raise MachineError(f"cannot load compiled code: {error}") from None
    weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
    return library


def address(library: ctypes.CDLL, function: str) -> int | None:
    return ctypes.cast(library[function], ctypes.c_void_p).value


def _new_path(descriptor: int) -> str:
    """The loader takes a path that it has seen before for the same library.

    Descriptors are used again, so each path spells a new number in steps that lead nowhere.
    """
    steps = "".join("./" if digit == "1" else "/" for digit in f"{next(_numbers):b}")
    return f"/proc/self/fd/{steps}{descriptor}"
