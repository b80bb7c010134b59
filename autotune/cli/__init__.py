"""The `autotune` command. Each module here adds its commands, and imports what is slow late."""

import importlib
import pkgutil
import sys
import warnings

from autotune.cli.app import app
from autotune.cli.output import tell
from autotune.errors import Error


def main() -> None:
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    warnings.showwarning = lambda message, *where, **more: tell(f"warning: {message}")
    try:
        app(prog_name="autotune")
    except Error as error:
        tell(f"error: {error}")
        sys.exit(1)
