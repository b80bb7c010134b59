"""These are the errors that a user can cause or meet."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches


class Error(Exception):
    """The caller made a mistake, or the machine lacks something. The message says which."""


class Unsupported(Error):
    """A model has nodes that cannot be compiled. `reasons` has those that are known, by name."""

    def __init__(self, message: str, reasons: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.reasons = reasons or {}


class InvalidConfig(Error):
    """A config is outside its template's space or beyond the device's limits."""

    def __init__(self, message: str, excess: float = 1.25) -> None:
        super().__init__(message)
        self.excess = excess  # This is demand over limit. It guides the way to a valid config.


class TooManyThreads(InvalidConfig):
    """A block has more threads than the compiled kernel allows, even if the device allows them."""

    def __init__(self, limit: int) -> None:
        super().__init__(f"as compiled, it runs at most {limit} threads per block")
        self.limit = limit


class CompileError(Error):
    """The device's compiler refused the source. The message holds its report."""


class DeviceError(Error):
    """A device is missing, out of memory, or failed while it ran a kernel."""


class BuildTimeout(CompileError):
    """The compiler took too long, and is still at work."""


class RunTimeout(DeviceError):
    """A kernel took too long, and is still running."""


class MachineError(DeviceError):
    """No kernel is to blame, and none would fare better. A tuning run stops, and logs nothing."""


def unknown(what: str, name: object, known: Iterable[str]) -> Error:
    """Return the error for a name that is not in `known`. It suggests the nearest one."""
    choices = sorted(known)
    nearest = get_close_matches(str(name).lower(), choices, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"
    return Error(f"unknown {what} {name!r}; {hint}")
