"""`autotune scheduler` starts the Dask scheduler of a cluster."""

import logging
from typing import Annotated

import typer

from autotune.cli import options
from autotune.cli.app import app
from autotune.cli.output import tell


@app.command()
def scheduler(
    host: options.HostOption = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8786,
) -> None:
    """Start a Dask scheduler that lets in only your key, which is made if you have none."""
    from autotune.measure.dask_scheduler import serve
    from autotune.measure.dask_worker import cluster_keys

    def announce(address: str) -> None:
        tell(f"Listening at {address}")
        if not cluster_keys.is_configured_in_dask():
            tell(f"Each other machine needs a copy of {cluster_keys.key_file()}")

    logging.getLogger("distributed").setLevel(logging.WARNING)
    serve(host, port, announce)
