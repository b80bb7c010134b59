"""This module loads a shared library from its bytes."""

import _ctypes
import ctypes
import tempfile
import uuid
import weakref

from autotune.errors import CompileError, MachineError


def load(image: bytes, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    """The library is unloaded when it is dropped, since a tuning run goes through thousands."""
    try:
        # The loader would take a name that it has seen before for the same library.
        with tempfile.NamedTemporaryFile(
            prefix=f"autotune-{uuid.uuid4().hex}", suffix=".so"
        ) as file:
            file.write(image)
            file.flush()
            library = ctypes.CDLL(file.name, mode)
    except OSError as error:
        if "undefined symbol" in str(error):
            raise CompileError(str(error).partition(": ")[2]) from None
        hint = "set TMPDIR to a folder that has room and allows programs"
        raise MachineError(f"cannot load compiled code ({error}); {hint}") from None
    weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
    return library


def address(library: ctypes.CDLL, function: str) -> int | None:
    return ctypes.cast(library[function], ctypes.c_void_p).value
