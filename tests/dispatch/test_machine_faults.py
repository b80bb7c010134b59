"""A full disk, a fork and a long life, each in a process of its own where it must be."""

import gc
import resource
import shutil
import subprocess
import sys
import tracemalloc

import pytest

import autotune
from autotune import devices, ops, read_log
from autotune.errors import MachineError
from tests import cuda_standin
from tests.kernels import unruly
from tests.support import CPU, ROOT, require, run_autotune


def python(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)


def limit_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))


@pytest.mark.slow
@pytest.mark.parametrize("target", [CPU, "llvm"])
def test_a_run_with_no_room_to_compile_stops_and_logs_nothing(tmp_path, target):
    flags = ["softmax", "--data", "4,9", "--target", target, "--log", tmp_path / "my.log"]
    done = run_autotune("tune", *flags, "--no-compare", preexec_fn=limit_files)
    assert done.returncode == 1 and "File too large; free some space" in done.stderr
    assert read_log(tmp_path / "my.log") == []


@pytest.mark.parametrize("mode", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_a_failure_while_the_disk_filled_is_not_the_configs(tmp_path, monkeypatch, mode):
    """The worker sees room before it starts, and this process none after it has failed."""
    devices.require_device(CPU)
    full = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: full)
    with pytest.raises(MachineError, match="No space left on device"):
        autotune.tune(unruly(mode), CPU, log=tmp_path / "my.log")
    assert read_log(tmp_path / "my.log") == []


def test_a_disk_that_fills_before_the_first_call_is_an_error_that_passes():
    done = python("""
import resource, numpy, autotune
from tests.kernels import scale
kernel = autotune.build(scale(), "opencl -device=cpu")
usual = resource.getrlimit(resource.RLIMIT_FSIZE)
for limit in (1024, usual[1]), usual:
    resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    try:
        print(kernel(numpy.ones(1024, "f4")).sum())
    except autotune.Error as error:
        print(error)
""")
    refusal, result = done.stdout.splitlines()
    assert "File too large" in refusal and result == "2048.0"


FORKING = """
import os, signal, sys, numpy, autotune
x = numpy.ones((4, 32), "f4")
def build():
    return autotune.build(autotune.ops.softmax(x.shape), sys.argv[1])
def in_child(call):
    if not os.fork():
        signal.alarm(60)
        try:
            print(call().sum(), flush=True)
        except autotune.Error as error:
            print("refused" if "'spawn'" in str(error) else error, flush=True)
        sys.exit()  # with the exit handlers, as a pre-forking server's workers do
    assert os.wait()[1] == 0
autotune.devices.require_device(sys.argv[1])
in_child(lambda: build()(x))
kernel = build()
in_child(lambda: kernel(x))  # its first call
kernel(x)
kernel._entry_point.executor._lock.acquire()  # as if another thread were in a call
in_child(lambda: kernel(x))
kernel._entry_point.executor._lock.release()
print(kernel(x).sum(), flush=True)
in_child(lambda: kernel(x))
in_child(lambda: build()(x))
"""


@pytest.mark.parametrize(
    "target", [CPU, *(pytest.param(each, marks=pytest.mark.slow) for each in ("llvm", "cuda"))]
)
def test_a_forked_child_works_or_is_told_the_remedy_and_the_parent_goes_on(target):
    require(target != "llvm" or devices.discover("llvm")[0], "clang")
    done = (
        cuda_standin.python("-c", FORKING, target) if target == "cuda" else python(FORKING, target)
    )
    child = "4.0" if target == "llvm" else "refused"
    assert done.stdout.split() == [child, child, child, "4.0", child, child], done.stderr


def test_building_a_cached_kernel_again_keeps_nothing():
    def held_after(builds):
        for _ in range(builds):
            autotune.build(ops.softmax((3, 13)), CPU)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(1)
    tracemalloc.start()
    try:
        before, after = held_after(2), held_after(10)
    finally:
        tracemalloc.stop()
    assert after - before < 10 * 1000
