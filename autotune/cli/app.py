"""Every command adds itself to this Typer application."""

import re
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperOption

from autotune.cli.output import show

app = typer.Typer(name="autotune", no_args_is_help=True, add_completion=False)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        show(f"autotune {version('autotune-kernels')}")
        raise typer.Exit


_VERSION = typer.Option("--version", help="Show the version and exit.", callback=_show_version)


@app.callback()
def _root(_version: Annotated[bool, _VERSION] = False) -> None:
    """Tune CPU and GPU kernels, and keep track of their speed."""


def with_plain_help(command: Any) -> Any:
    """Replace the Python types in Typer's help with the value that each flag takes, if any."""
    context = typer.Context(command)
    for option in command.get_params(context):
        if isinstance(option, TyperOption) and option.metavar is None:
            value = re.sub(r"list\[|]| range", "", option.display_type(context)).lower()
            option.metavar = "" if option.is_flag else value
        elif isinstance(option, TyperArgument):  # An argument's name says what it is.
            option.display_type_rich = lambda ctx: None  # type: ignore[method-assign]
    for subcommand in getattr(command, "commands", {}).values():
        with_plain_help(subcommand)
    return command
