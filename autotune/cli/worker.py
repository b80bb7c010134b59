"""`autotune worker` offers a device to a cluster."""

import logging
from typing import Annotated

import typer

from autotune import devices
from autotune.cli import options
from autotune.cli.app import app
from autotune.cli.output import tell
from autotune.measure.runner import Runner

_INSECURE_HELP = "Allow plain TCP, on which anyone who can connect can run code here."


@app.command()
def worker(
    scheduler: Annotated[str, typer.Argument(help="As in tls://127.0.0.1:8786.")],
    device: options.DeviceOption = None,
    host: options.HostOption = "127.0.0.1",
    insecure: Annotated[bool, typer.Option("--insecure", help=_INSECURE_HELP)] = False,
) -> None:
    """Offer a device to a Dask cluster. Whoever has the cluster's key can run code here."""
    from autotune.measure.dask_worker import serve

    logging.getLogger("distributed").setLevel(logging.WARNING)
    info = devices.require_device(None, device)[1]
    runner = Runner(info)
    serve(scheduler, runner, host, insecure, lambda at: tell(f"Offering {info.name} at {at}"))
    tell("Stopped: the scheduler has gone, or this worker was told to leave.")
