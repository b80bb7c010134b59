"""These are the arguments that `autotune.triton.autotune` has beyond Triton's."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from autotune.errors import Error
from autotune.paths import PathLike


@dataclass
class Settings:
    trials: int = 32
    log: PathLike | None = None
    logs: PathLike | Iterable[PathLike] | None = None
    tolerance: float | Mapping[str, float] | None = None
    measure: bool = True

    def __post_init__(self) -> None:
        if type(self.trials) is not int or self.trials < 1:
            raise Error(f"trials takes a positive whole number, not {self.trials!r}")
        if not isinstance(self.measure, bool):
            raise Error(f"measure takes True or False, not {self.measure!r}")
        given = self.tolerance
        shares = given.values() if isinstance(given, Mapping) else [0 if given is None else given]
        if not all(isinstance(each, int | float) and each >= 0 for each in shares):
            raise Error(f"tolerance takes a number from 0 up, or a dict of them, not {given!r}")
        logs = self.logs if isinstance(self.logs, Iterable) else [self.logs]
        self.logs = [logs] if isinstance(logs, str) else [p for p in logs if p is not None]
        for path in [*self.logs, "" if self.log is None else self.log]:
            if not isinstance(path, str | os.PathLike):
                raise Error(f"log and logs take paths, not {path!r}")
