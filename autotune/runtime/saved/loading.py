"""`load` opens a saved model. It imports only what running one takes."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import Any

from autotune import devices
from autotune.cores import usable_cores
from autotune.devices.device import Buffer, Device
from autotune.devices.image import Image
from autotune.errors import DeviceError, Error, InvalidConfig
from autotune.runtime.choice import Choice
from autotune.runtime.executor import Executor
from autotune.runtime.model import Model
from autotune.runtime.saved.archive import Reader
from autotune.runtime.saved.extents import ExtentReader
from autotune.runtime.saved.schedules import Json, read_schedule, read_tensor
from autotune.runtime.signature import Signature
from autotune.target import Target

_MOST_READERS = 4  # More threads would only wait for the file.


def load(path: str | os.PathLike[str], *, device: str | None = None) -> Model:
    """Open a model that `Model.save` wrote, on the first device that can run it, or on `device`.

    The file holds machine code, so trust it only as you would trust a program.
    """
    if not isinstance(path, str | os.PathLike):
        raise Error(f"load takes the path of a saved model, not {type(path).__name__}")
    with closing(Reader(Path(path).expanduser())) as reader:
        manifest = reader.manifest()
        target, facts = Target(manifest["target"]), [each["facts"] for each in manifest["programs"]]
        try:
            opened = devices.open_for_images(devices.backend_name(target), facts, device)
            return _model(reader, manifest, target, opened)
        except (DeviceError, InvalidConfig) as error:
            raise DeviceError(f"cannot load {path}: {error}") from None


def _model(reader: Reader, manifest: Json, target: Target, device: Device) -> Model:
    extent = ExtentReader()
    buffers = (buffer for each in manifest["schedules"] for buffer in each["buffers"])
    tensors = {each["weight"]: read_tensor(each, extent) for each in buffers if "weight" in each}
    device.info.require_room("the model", [0, *(each.nbytes for each in tensors.values())])

    def weight(name: str) -> Buffer:
        return device.allocate_filled(tensors[name], partial(reader.read_into, name))

    largest_first = sorted(tensors, key=lambda name: -tensors[name].nbytes)
    threads = ThreadPoolExecutor(min(usable_cores(), _MOST_READERS))
    try:  # The weights are read while this thread works through the rest.
        weights = threads.map(weight, largest_first)
        schedules = [read_schedule(each, extent) for each in manifest["schedules"]]
        modules = _modules(reader, manifest["programs"], device)
        constants = dict(zip(largest_first, weights, strict=True))
    finally:
        threads.shutdown(cancel_futures=True)
    executors = [Executor(each, device, modules, constants, {}) for each in schedules]
    stored = manifest.get("choice")
    choice = Choice(*(stored[name] for name in Choice._fields)) if stored else None
    return Model(_signature(manifest, extent), executors, target, None, "", choice=choice)


def _modules(reader: Reader, programs: list[Json], device: Device) -> dict[str, Any]:
    read = cache(reader.read)
    return {
        str(number): device.load(
            Image({part: read(name) for part, name in each["files"].items()}, each["facts"])
        )
        for number, each in enumerate(programs)
    }


def _signature(manifest: Json, extent: ExtentReader) -> Signature:
    shapes = {each["name"]: each["shape"] for each in manifest["inputs"]}
    return Signature(
        {name: None if s is None else extent.shape(s) for name, s in shapes.items()},
        {each["name"]: each["dtype"] for each in manifest["inputs"]},
        tuple(manifest["switches"]),
    )
