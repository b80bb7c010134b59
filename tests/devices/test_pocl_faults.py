"""The faults of PoCL's wheel that autotune/devices/pocl patches, each shown without its patch.

When one of these fails with a newer wheel, the patch that it names can go.
"""

import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.devices import pocl
from tests.support import require, wheel_device

pytestmark = pytest.mark.slow

UNPATCHED = f"""
import os, pathlib, pyopencl as cl
from autotune.devices.pocl import wheel
platform = {{each.version: each for each in cl.get_platforms()}}[{pocl.wheel._BUILD!r}]
[device] = platform.get_devices()
wheel.correct_processor(device)  # or nothing would compile on some processors
queue = cl.CommandQueue(cl.Context([device]))
def build(before=""):
    return cl.Program(queue.context, before + "\\nkernel void k() {{}}").build()
def launch(program):
    program.k(queue, (1,), (1,)).wait()
def machine_code():
    return len(list(pathlib.Path(os.environ["POCL_CACHE_DIR"]).rglob("*.so")))
"""


@pytest.fixture
def unpatched(tmp_path):
    require(wheel_device(), "PoCL's wheel")

    def run(text, cache=tmp_path):
        environment = os.environ | {"POCL_CACHE_DIR": str(cache), "PYOPENCL_NO_CACHE": "1"}
        command = [sys.executable, "-c", UNPATCHED + text]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)

    return run


def test_the_pinned_wheel_is_the_build_that_the_patches_know():
    require(sys.platform == "linux" and os.uname().machine == "x86_64", "PoCL's wheel")
    assert importlib.metadata.version("pocl-binary-distribution") == "3.0" and wheel_device()


def test_wheel_its_compiler_predates_zen_4_and_cannot_be_told_the_processor():
    require(wheel_device(), "PoCL's wheel")
    mapped = re.search(r"/\S*/\.libs/libpocl\S*", Path("/proc/self/maps").read_text())
    library = Path(mapped[0]).read_bytes()
    assert b"znver3" in library and b"POCL_AFFINITY" in library  # so such names can be found
    assert b"znver4" not in library and b"POCL_LLVM_CPU_NAME" not in library


def test_header_every_kernel_pays_for_the_whole_header(unpatched):
    done = unpatched(f"build('#ifndef {pocl.header._GUARD}\\n#error it is not read\\n#endif')")
    assert done.returncode == 0, done.stderr


def test_cache_a_damaged_file_is_fatal(unpatched, tmp_path):
    assert unpatched("launch(build())").returncode == 0
    for file in tmp_path.rglob("*.so"):
        file.write_bytes(b"damaged")
    assert unpatched("launch(build())").returncode < 0


def test_cache_a_folder_that_cannot_be_made_hides_the_device(unpatched):
    assert "(expected 1, got 0)" in unpatched("", cache="/dev/null/cache").stderr


def test_threads_none_is_pinned(unpatched):
    masks = "{frozenset(os.sched_getaffinity(int(t))) for t in os.listdir('/proc/self/task')}"
    assert unpatched(f"print(len({masks}))").stdout == "1\n"


def test_precompile_and_first_launch_machine_code_waits_for_the_first_launch(unpatched):
    steps = "program = build(); print(machine_code()); launch(program); print(machine_code())"
    assert unpatched(steps).stdout.split() == ["0", "1"]
