"""The Typer application that every command adds itself to."""

import typer

app = typer.Typer(
    name="autotune",
    help="Tune CUDA and OpenCL kernels, and keep track of their speed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
