"""This module says where the shipped files and the user's own files are."""

import os
from pathlib import Path

import platformdirs

PathLike = str | os.PathLike[str]

_PACKAGE = Path(__file__).parent
# A wheel carries these folders inside the package; a checkout keeps them beside it.
_SHIPPED = _PACKAGE if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent
KERNELS = _SHIPPED / "kernels"
REFERENCE_LOGS = _SHIPPED / "logs"


def store() -> Path:
    """Return the per-user log, which `tune` writes by default and `build` reads."""
    home = os.environ.get("AUTOTUNE_HOME") or platformdirs.user_data_dir("autotune")
    return Path(home).expanduser() / "tuned.log"


def cache() -> Path:
    """Return the folder for files that can be made again."""
    home = os.environ.get("AUTOTUNE_HOME")
    return Path(home).expanduser() / "cache" if home else platformdirs.user_cache_path("autotune")
