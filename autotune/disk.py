"""This module tells a full disk from a kernel's fault, which a compiler's error does not."""

import errno
import os
import shutil
import tempfile
from pathlib import Path

from autotune.errors import MachineError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_COMPILER_BYTES = 4 << 20


def require_room(folder: Path | str) -> None:
    """Raise `MachineError` unless a compiler could write its files there. The check is quick."""
    try:
        if shutil.disk_usage(folder).free < _COMPILER_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.seek(_COMPILER_BYTES)  # This tests any limit on file size, but uses one block.
            probe.write(b"\0")
    except OSError as error:
        if error.errno in NO_ROOM:
            hint = "free some space, or set TMPDIR to a folder that has room"
            raise MachineError(f"cannot compile in {folder}: {error.strerror}; {hint}") from None
