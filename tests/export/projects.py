"""Building and running exported projects."""

import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np

from autotune.measure.check import mismatch
from tests.support import require

STRICT = "-Wall -Wextra -Werror"


def run(*command):
    return subprocess.run(
        list(map(str, command)), env=_environment(), capture_output=True, text=True
    )


def succeeds(*command):
    done = run(*command)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(folder, *options):
    require(shutil.which("cmake") and shutil.which("g++"), "cmake and g++")
    flags = [f"-DCMAKE_C_FLAGS={STRICT}", f"-DCMAKE_CXX_FLAGS={STRICT}"]
    succeeds("cmake", "-S", folder, "-B", folder / "build", *flags, *options)
    succeeds("cmake", "--build", folder / "build")
    return folder / "build"


def check_sample(sample, manifest, workloads, folder):
    expected = {}
    for entry, workload in zip(manifest["order"], workloads, strict=True):
        arrays = workload.make_inputs(np.random.default_rng(0))
        for name, array in zip(workload.inputs, arrays, strict=True):
            array.tofile(folder / f"{entry}.{name}.bin")
        expected[entry] = workload, workload.reference(*arrays)
    succeeds(sample, folder)
    for entry, (workload, reference) in expected.items():
        shape, dtype = workload.output
        result = np.fromfile(folder / f"{entry}.out.bin", dtype).reshape(shape)
        assert mismatch(result, reference, workload.tolerance) is None, entry


def require_opencl_headers():
    require(Path("/usr/include/CL/cl.h").exists(), "OpenCL's headers and loader")


def _environment():
    """Show the system's OpenCL loader the PoCL that came with pyopencl, if there is one."""
    package = Path(importlib.util.find_spec("pyopencl").origin).parent
    bundled = next(package.glob(".libs/libpocl*.so"), None)
    return {"OCL_ICD_VENDORS": str(bundled), **os.environ} if bundled else None
