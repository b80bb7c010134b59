"""Building and running exported projects."""

import atexit
import importlib.util
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from autotune import devices
from autotune.devices import pocl
from autotune.devices.llvm import clang
from autotune.measure.case import Case
from autotune.measure.mismatch import mismatch
from tests.support import require, wheel_device

STRICT = "-Wall -Wextra -Werror"
SANITIZED = f"{STRICT} -fsanitize=address,undefined -fno-sanitize-recover=all"
_SANITIZER_VARIABLES = {
    "ASAN_OPTIONS": "verify_asan_link_order=0",  # name_the_processor.c is loaded before it
    "LSAN_OPTIONS": f"suppressions='{Path(__file__).with_name('leaks.txt')}':print_suppressions=0",
}


def run(*command):
    environment = os.environ | _SANITIZER_VARIABLES | _wheel_variables()
    return subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)


def succeeds(*command):
    done = run(*command)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(folder, *options, flags=STRICT):
    require(shutil.which("cmake") and shutil.which("g++"), "cmake and g++")
    both = [f"-DCMAKE_C_FLAGS={flags}", f"-DCMAKE_CXX_FLAGS={flags}"]
    succeeds("cmake", "-S", folder, "-B", folder / "build", *both, *options)
    succeeds("cmake", "--build", folder / "build")
    return folder / "build"


def check_sample(sample, manifest, workloads, folder, run=succeeds):
    cases = dict(zip(manifest["order"], map(Case.of, workloads), strict=True))
    for entry, case in cases.items():
        for name, array in case.inputs.items():
            array.tofile(folder / f"{entry}.{name}.bin")
    run(sample, folder)
    for entry, case in cases.items():
        for name, (expected, (shape, dtype), tolerance) in case.outputs.items():
            file = f"{entry}.out.bin" if name == "out" else f"{entry}.{name}.out.bin"
            result = np.fromfile(folder / file, dtype).reshape(shape)
            assert mismatch(result, expected, tolerance, name) is None, entry


def threads_of(sample):
    """OpenMP prints a line for each thread of a team, and nothing if there is no team."""
    shown = {"OMP_DISPLAY_AFFINITY": "true", "OMP_AFFINITY_FORMAT": "thread %n"}
    done = subprocess.run(sample, env=shown, capture_output=True, text=True, check=True)
    return len({line for line in done.stderr.splitlines() if line.startswith("thread")}) or 1


def outcomes_of(*command):
    """What a caller printed: a status and a text, by label."""
    lines = [line.split("|", 2) for line in succeeds(*command).splitlines()]
    return {label: (int(status), text) for label, status, text in lines}


def clang_option(name="tuned", *flags):
    require(devices.discover("llvm")[0], "clang")
    return f"-D{name.upper()}_CLANG:STRING={';'.join([*clang.find().command, *flags])}"


def require_opencl_headers():
    require(Path("/usr/include/CL/cl.h").exists(), "OpenCL's headers and loader")


@cache
def _wheel_variables():
    """What shows the system's OpenCL loader the PoCL that came with pyopencl, if there is one."""
    if not (device := wheel_device()) or not Path("/usr/include/CL/cl.h").exists():
        return {}
    package = Path(importlib.util.find_spec("pyopencl").origin).parent
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    source, shim = Path(__file__).with_name("name_the_processor.c"), f"{folder}/shim.so"
    name, offset = pocl.wheel.processor(device), pocl.wheel.PROCESSOR_OFFSET
    macros = f'-DPROCESSOR="{name}"', f"-DPROCESSOR_OFFSET={offset}"
    subprocess.run(["gcc", "-shared", "-fPIC", *macros, source, "-o", shim], check=True)
    return {"OCL_ICD_VENDORS": str(next(package.glob(".libs/libpocl*.so"))), "LD_PRELOAD": shim}
