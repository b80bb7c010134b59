"""This module runs a Dask scheduler that admits only those who have its user's key."""

import asyncio
from collections.abc import Callable

from autotune.errors import Error
from autotune.measure import dask_worker
from autotune.measure.dask_worker import cluster_keys, distributed


def serve(host: str, port: int, on_ready: Callable[[str], None]) -> None:
    """Run the scheduler until a signal ends it."""
    dask_worker.check_host(host)
    with dask_worker.private_settings():
        asyncio.run(_serve(host, port, on_ready))


async def _serve(host: str, port: int, on_ready: Callable[[str], None]) -> None:
    try:
        scheduler = await distributed.Scheduler(
            host=host,
            port=port,
            protocol="tls",
            security=cluster_keys.security(),
            dashboard=False,
            dashboard_address=dask_worker.HTTP_ADDRESS,
        )
    except (OSError, RuntimeError, ValueError, TypeError) as error:
        raise Error(f"cannot listen on {host}, port {port}: {error.__cause__ or error}") from None
    await dask_worker.until_closed(scheduler, scheduler.close, on_ready)
