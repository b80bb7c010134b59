"""This module reads what Linux says of this machine's processor."""

import ctypes
import os
import platform
from functools import cache
from pathlib import Path

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_USUAL_L2_BYTES, _MOST_L2_BYTES = 256 << 10, 4 << 20
_ARCH_PRCTL, _REQUEST_STATE, _TILE_DATA = 158, 0x1023, 18
_HWCAPS = {"dotprod": (16, 20), "bf16": (26, 14)}  # the entry of the auxiliary vector, and its bit


def name() -> str:
    fields = _cpuinfo()
    return fields.get("model name") or f"{platform.machine()} {fields.get('CPU part', '')}".strip()


def features() -> list[str]:
    return (_cpuinfo().get("flags") or _cpuinfo().get("Features", "")).split()


def identity() -> str:
    """Two processors have one identity only if clang would make the same native code for both."""
    numbers = [_cpuinfo().get(field) for field in ("cpu family", "model", "CPU implementer")]
    return f"{name()} {numbers} {features()}"


def vector_width() -> int:
    return 16 if "avx512f" in features() else 8 if "avx" in features() else 4


def vector_options(lanes: int) -> dict[str, int]:
    """Return a target's options for what its vector width does not imply."""
    if platform.machine() in ("aarch64", "arm64"):
        return {"vector_registers": 32}
    # A compiler that keeps to AVX2 cannot use the form that comes with AVX-512.
    flag = "avx512_vnni" if lanes == 16 else "avx_vnni"
    has_vnni = platform.system() == "Linux" and flag in features()
    return {"vnni": True} if has_vnni else {}


def matrix_units() -> list[str]:
    """Return the units beside VNNI that this process can use."""
    if platform.machine() == "aarch64":
        read = ctypes.CDLL(None).getauxval
        return [unit for unit, (entry, bit) in _HWCAPS.items() if read(entry) >> bit & 1]
    found = {"bf16": "avx512_bf16" in features(), "amx": request_amx()}
    return [unit for unit, is_there in found.items() if is_there]


def request_amx() -> bool:
    """Ask Linux for the tile registers, as each process must. An old kernel refuses."""
    has_tiles = {"avx512f", "amx_tile", "amx_bf16", "amx_int8"} <= {*features()}
    return has_tiles and _syscall(_ARCH_PRCTL, _REQUEST_STATE, _TILE_DATA) == 0


def _syscall(*numbers: int) -> int:
    return int(ctypes.CDLL(None).syscall(*map(ctypes.c_long, numbers)))


def l2_bytes() -> int:
    for size in _CACHES.glob("index*/size"):
        if size.with_name("level").read_text().strip() == "2":
            return min(int(size.read_text().strip().removesuffix("K")) << 10, _MOST_L2_BYTES)
    return _USUAL_L2_BYTES


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@cache
def _cpuinfo() -> dict[str, str]:
    """Return the fields of the first core."""
    with Path("/proc/cpuinfo").open() as file:
        pairs = [line.partition(":") for line in iter(lambda: file.readline().strip(), "")]
    return {field.strip(): value.strip() for field, _, value in pairs}
