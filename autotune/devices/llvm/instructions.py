"""This module names the instructions that compiled code needs, as /proc/cpuinfo does."""

import re
from collections.abc import Iterable

from autotune.devices import host
from autotune.target import Target

# Where clang's name for an extension differs from Linux's by more than case and underscores.
_LINUX_NAMES = {
    **{"sse3": "pni", "bmi": "bmi1", "lzcnt": "abm", "arm_neon": "asimd"},
    **{"dotprod": "asimddp", "qrdmx": "asimdrdm", "matmul_int8": "i8mm", "rcpc": "lrcpc"},
    **{"fp16_scalar_arithmetic": "fphp", "fp16_vector_arithmetic": "asimdhp"},
    **{"fp16_fml": "asimdfhm", "jcvt": "jscvt", "complex": "fcma"},
}
# Each row is a unit, the instruction that a micro-kernel writes for it, and clang's extension.
_ASSEMBLY = (
    ("vnni", "vpdpbusd", "VNNI"),  # The compiler's options decide between its two extensions.
    ("amx", "tdpbf16ps", "AMX_BF16"),
    ("amx", "tdpb[su][su]d", "AMX_INT8"),
    ("bf16", "vdpbf16ps|vcvtne2?ps2bf16", "AVX512BF16"),
    ("bf16", "bfmmla", "ARM_FEATURE_BF16"),
    ("dotprod", "sdot", "ARM_FEATURE_DOTPROD"),
)


def in_assembly(source: str, target: Target) -> set[str]:
    """Return the extensions that a kernel uses whatever the compiler is told."""
    units = () if target.is_emulated else target.units
    return {
        name for unit, written, name in _ASSEMBLY if unit in units and re.search(written, source)
    }


def linux_names(extensions: Iterable[str]) -> list[str]:
    """Return this processor's flags for clang's extensions, of code that runs here."""
    names = (each.lower().removeprefix("arm_feature_") for each in extensions)
    wanted = {_LINUX_NAMES.get(name, name).replace("_", "") for name in names}
    return sorted(flag for flag in host.features() if flag.replace("_", "") in wanted)
