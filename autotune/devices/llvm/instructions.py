"""This module names the instructions that compiled code needs, as /proc/cpuinfo does."""

from collections.abc import Iterable

from autotune.devices import host

# Where clang's name for an extension differs from Linux's by more than case and underscores.
_LINUX_NAMES = {
    **{"sse3": "pni", "bmi": "bmi1", "lzcnt": "abm", "arm_neon": "asimd"},
    **{"dotprod": "asimddp", "qrdmx": "asimdrdm", "matmul_int8": "i8mm", "rcpc": "lrcpc"},
    **{"fp16_scalar_arithmetic": "fphp", "fp16_vector_arithmetic": "asimdhp"},
    **{"fp16_fml": "asimdfhm", "jcvt": "jscvt", "complex": "fcma"},
}


def linux_names(extensions: Iterable[str]) -> list[str]:
    """Return this processor's flags for clang's extensions, of code that runs here."""
    names = (each.lower().removeprefix("arm_feature_") for each in extensions)
    wanted = {_LINUX_NAMES.get(name, name).replace("_", "") for name in names}
    return sorted(flag for flag in host.features() if flag.replace("_", "") in wanted)
