"""`autotune devices` lists the devices of this machine or of a cluster."""

from dataclasses import replace

from autotune import devices
from autotune.cli import options
from autotune.cli.app import app
from autotune.cli.output import AsJson, show, show_json


@app.command("devices")
def list_devices(scheduler: options.SchedulerOption = None, as_json: AsJson = False) -> None:
    """List the devices with their limits and targets, and say why a backend is missing."""
    from autotune.bench.wording import plural

    missing: dict[str, str] = {}
    if scheduler:
        from autotune.measure.cluster import worker_devices

        announced = worker_devices(scheduler).items()
        found = [replace(info, id=f"{worker}/{info.id}") for worker, info in announced]
    else:
        found = [info for name in devices.BACKENDS for info in devices.discover(name)[0]]
        missing = {name: why for name in devices.BACKENDS if (why := devices.discover(name)[1])}
    if as_json:
        listed = [{**vars(info), "target": str(info.target)} for info in found]
        show_json({"devices": listed, "missing": missing})
        return
    for info in found:
        target = info.target
        show(f"{info.id}  {info.name}")
        show(f"  runtime  {info.runtime} {info.driver}")
        show(
            f"  limits   {plural(target.compute_units, 'compute unit')}, "
            f"{plural(target.max_threads, 'thread')} and "
            f"{target.max_total_shared_bytes // 1024} KiB shared a block, "
            f"{info.memory_bytes / 2**30:.1f} GiB"
        )
        show(f"  target   {target}")
    for name, why in missing.items():
        show(f"{name}: none; {why}")
    if scheduler and not found:
        show(f"No worker at {scheduler} offers a device; start one with `autotune worker`.")
