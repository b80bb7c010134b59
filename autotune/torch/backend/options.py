"""This module checks the `options=` that `torch.compile` passes to the backend."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from autotune import devices
from autotune.devices import DeviceInfo
from autotune.dispatch import Sources, log_sources
from autotune.dispatch.selector import check_requirement
from autotune.errors import Error, unknown
from autotune.graph.numerics import Numerics
from autotune.ops import arguments
from autotune.target import Target
from autotune.torch.tensors import host_device

_NAMES = ("target", "logs", "require", "precision", "weights", "freeze")


@dataclass(frozen=True)
class Options:
    target: Target | None
    sources: Sources
    require: str | None
    numerics: Numerics
    freeze: bool

    @staticmethod
    def of(given: Any) -> "Options":
        if not isinstance(given := given or {}, Mapping):
            raise Error(f'options takes a dict such as {{"target": "llvm"}}, not {given!r}')
        if strangers := [name for name in given if name not in _NAMES]:
            raise unknown("option", strangers[0], _NAMES)
        check_requirement(given.get("require"))
        target = devices.wanted_target(given.get("target"))
        numerics = Numerics.of(given.get("precision"), given.get("weights"))
        freeze = arguments.flag("freeze", given.get("freeze", False))
        sources = log_sources(given.get("logs"))
        return Options(target, sources, given.get("require"), numerics, freeze)

    def device_for(self, place: torch.device) -> tuple[Target, DeviceInfo]:
        """Return the target and the device for tensors on the CPU or on CUDA."""
        if place.type == "cuda":
            if self.target and devices.backend_name(self.target) != "cuda":
                raise Error(f"tensors on {place} need the target cuda, not {self.target.kind.name}")
            return devices.require_device(self.target or "cuda", str(place))
        return devices.require_device(self.target) if self.target else host_device()
