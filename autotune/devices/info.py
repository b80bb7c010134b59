"""This much is known of a device without opening it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.errors import DeviceError
from autotune.target import Target


@dataclass(frozen=True)
class DeviceInfo:
    id: str  # as in "cuda:1"
    name: str
    runtime: str  # which implementation runs the kernels, without its version
    driver: str  # that version
    target: Target  # with the device's model and limits
    memory_bytes: int
    max_buffer_bytes: int
    uuid: str = ""  # of a GPU, which unlike its number is the same for every process and backend
    is_exclusive: bool = False  # whether only one process at a time can open it

    def is_like(self, other: "DeviceInfo") -> bool:
        """Return whether times taken on the two compare."""
        return (self.target, self.runtime) == (other.target, other.runtime)

    def require_room(self, what: str, sizes: Sequence[int]) -> None:
        """Raise `DeviceError` unless buffers of these sizes in bytes fit together."""
        for needed, room in (max(sizes), self.max_buffer_bytes), (sum(sizes), self.memory_bytes):
            if needed > room:
                amounts = f"it needs {needed / 2**30:.1f} GiB where {room / 2**30:.1f} fit"
                raise DeviceError(f"{what} is too big for {self.id}: {amounts}")


# The names that tophub's logs use, so that these cards find their records.
_TOPHUB_MODELS = {
    r"\bv100\b": "v100",
    r"\b1080 ti\b": "1080ti",
    r"\btitan x\b": "titanx",
    r"\btegra x2\b": "tx2",
    r"\btegra x1\b": "jetson-nano",
}


def model_slug(name: str) -> str:
    """Turn a device's name into a `-model`: "NVIDIA H100 80GB HBM3" is "h100-80gb-hbm3"."""
    name = name.lower()
    for pattern, model in _TOPHUB_MODELS.items():
        if re.search(pattern, name):
            return model
    name = re.sub(r"^(pthread|cpu|basic)-|\((r|tm)\)|\b(nvidia|geforce|tesla)\b", " ", name)
    return "-".join(re.findall(r"[a-z0-9.]+", name)) or "unnamed"
