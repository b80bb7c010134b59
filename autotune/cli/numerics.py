"""These flags say how precisely a whole network is computed."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from autotune.cli import options
from autotune.errors import Error
from autotune.graph.numerics import FLOAT32, Numerics

_FLAGS = {
    "precision": (str | None, options.PRECISION_HELP),
    "weights": (str | None, "int8 or int4: quantize the constant weights of a model's products."),
}


def numerics_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags that it receives as `numerics`."""
    added = [
        options.parameter(name, Annotated[kind, typer.Option(f"--{name}", help=text)])
        for name, (kind, text) in _FLAGS.items()
    ]

    @functools.wraps(command)
    def wrapper(*workload: Any, **flags: Any) -> None:
        numerics = Numerics.of(**{name: flags.pop(name) for name in _FLAGS})
        command(*workload, numerics=numerics, **flags)

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "numerics"]
    return options.with_parameters(wrapper, [*own, *added])


def require_float32(numerics: Numerics, reason: str) -> None:
    """Refuse these flags where they would do nothing. `reason` follows the name of one."""
    if numerics != FLOAT32:
        raise Error(f"{numerics.flags[0]} {reason}")
