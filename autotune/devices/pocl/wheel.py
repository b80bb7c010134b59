"""The PoCL of `pocl-binary-distribution`, on processors newer than its compiler.

Its LLVM 14 calls AMD's Zen 5 "generic" and then compiles nothing. It takes Zen 4 for a Zen 3,
without AVX-512, and Intel's recent desktop cores for an Atom, without AVX. This PoCL has no setting
for the processor, so the name is corrected in its device structure, whose layout is known for this
one build.
"""

import ctypes
from collections.abc import Collection
from pathlib import Path
from typing import Any

_BUILD = "OpenCL 3.0 PoCL 3.0-rc2  Linux, Release, RELOC, LLVM 14.0.6, SLEEF, DISTRO, POCL_DEBUG"
PROCESSOR_OFFSET = 0x280  # of `llvm_cpu` in `struct _cl_device_id`

# Best first: a processor that LLVM 14 knows, its features, and the guesses that it improves on.
_SUBSTITUTES = (
    ("skylake-avx512", {"avx512f", "avx512bw", "avx512dq", "avx512vl"}, {"generic", "znver3"}),
    ("haswell", {"avx2", "fma", "bmi2"}, {"generic", "goldmont"}),
    ("x86-64", {"sse2"}, {"generic"}),
)


def provides(device: Any) -> bool:
    return bool(device.platform.version == _BUILD)


def correct_processor(device: Any) -> None:
    """Call it before the device's first build. Other runtimes are left alone."""
    if provides(device) and (name := processor(device)) != _guess(device):
        duplicate = ctypes.CDLL(None).strdup  # PoCL owns the text
        duplicate.restype = ctypes.c_void_p
        field = ctypes.c_void_p.from_address(device.int_ptr + PROCESSOR_OFFSET)
        field.value = duplicate(name.encode())


def processor(device: Any) -> str:
    """Return the processor to compile for on this machine."""
    with Path("/proc/cpuinfo").open() as lines:
        features = next(line for line in lines if line.startswith("flags")).split()
    return substitute(_guess(device), features)


def substitute(guess: str, features: Collection[str]) -> str:
    for name, needed, poorer in _SUBSTITUTES:
        if guess in poorer and needed.issubset(features):
            return name
    return guess


def _guess(device: Any) -> str:
    return str(device.version.partition("-linux-gnu-")[2])
