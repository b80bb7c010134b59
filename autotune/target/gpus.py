"""This table of common GPUs lets `-model=h100` say enough where that device is not present."""

import re
from typing import NamedTuple


class Gpu(NamedTuple):
    architecture: str
    compute_units: int


# fmt: off
MODELS = {name: Gpu(architecture, units) for architecture, models in {
    "sm_52":   {"titanx": 24},
    "sm_53":   {"jetson-nano": 1},
    "sm_60":   {"p100": 56},
    "sm_61":   {"1080ti": 28},
    "sm_62":   {"tx2": 2},
    "sm_70":   {"v100": 80},
    "sm_75":   {"t4": 40, "2080ti": 68},
    "sm_80":   {"a100": 108, "a30": 56},
    "sm_86":   {"a10": 72, "a10g": 80, "a40": 84, "a6000": 84, "3080": 68, "3090": 82},
    "sm_89":   {"l4": 58, "l40": 142, "l40s": 142, "4080": 76, "4090": 128},
    "sm_90":   {"h100": 132, "h100-pcie": 114, "h200": 132, "gh200": 132},
    "sm_100":  {"b200": 148},
    "sm_120":  {"5080": 84, "5090": 170},
    "gfx906":  {"mi50": 60},
    "gfx908":  {"mi100": 120},
    "gfx90a":  {"mi210": 104, "mi250": 104, "mi250x": 110},  # Each die of an MI250 is a device.
    "gfx942":  {"mi300a": 228, "mi300x": 304, "mi325x": 304},
    "gfx1030": {"6900xt": 40},  # On RDNA, the runtimes count pairs of compute units.
    "gfx1100": {"7900xt": 42, "7900xtx": 48},
}.items() for name, units in models.items()}

# A block can ask for this many KiB of shared memory at launch, by compute capability.
SHARED_KIB = {
    20: 48, 30: 48, 32: 48, 35: 48, 37: 48, 50: 48, 52: 48, 53: 48, 60: 48, 61: 48, 62: 48,
    70: 96, 72: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227,
    100: 227, 103: 227, 110: 227, 120: 99, 121: 99,
}
# fmt: on


def short_name(model: str) -> str | None:
    """Return a model's key in the table: "a100" for "A100-SXM4-40GB", "4090" for "rtx4090"."""
    return max(sorted(short_names(model)), key=len, default=None)


def short_names(model: str) -> set[str]:
    words = re.findall(r"[a-z0-9]+", re.sub(r"[rg]tx|\brx", "", model.lower()))
    runs = [words[i:j] for i in range(len(words)) for j in range(i + 1, len(words) + 1)]
    spellings = {joint.join(run) for run in runs for joint in ("", "-")}
    return spellings & MODELS.keys()


def is_architecture(name: str) -> bool:
    if match := re.fullmatch(r"sm_(\d{2,3})[af]?", name):
        return int(match[1]) in SHARED_KIB
    return bool(re.fullmatch(r"gfx\d{2,3}[0-9a-f](:\w+[+-])*", name))
