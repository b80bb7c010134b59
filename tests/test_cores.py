"""How many threads a process takes: under OpenMP's binding, and under a container's quota."""

import os
import shutil
import subprocess
import sys

import pytest

from autotune import cores, ops
from autotune.devices import pocl
from autotune.export import export
from tests.export.projects import build, clang_option, threads_of
from tests.support import ROOT, on_two_cores

ALLOWED = sorted(cores.allowed())


def v1(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": quota, f"cpu/{folder}/cpu.cfs_period_us": 100000}


# What /proc/self/cgroup says, the files under /sys/fs/cgroup, and what is left of 64 cores.
CONTAINERS = [
    ("0::/", {"cpu.max": "200000 100000"}, 2),
    ("0::/", {"cpu.max": "max 100000"}, 64),
    ("0::/", {"cpu.max": "10000 100000"}, 1),
    ("0::/", {"cpu.max": "125000 50000"}, 3),
    ("0::/", {"cpu.max": "9900000 100000"}, 64),
    ("0::/pod/a:b", {"pod/cpu.max": "100000 100000", "pod/a:b/cpu.max": "800000 100000"}, 1),
    ("0::/pod/a", {"pod/cpu.max": "max 100000", "pod/a/cpu.max": "100000 100000"}, 1),
    ("0::/pod/a", {"pod/b/cpu.max": "100000 100000"}, 64),
    ("3:cpuset:/x\n2:cpu,cpuacct:/job\n0::/", v1("job", 100000) | v1(".", -1), 1),
    ("2:cpuacct,cpu:/docker/seen-only-by-the-host", v1(".", 100000), 1),
    ("3:cpuset:/x\n2:cpu:/", v1("x", 100000) | v1(".", -1), 64),
    ("", {}, 64),
]


def contain(folder, memberships, files):
    shutil.rmtree(folder, ignore_errors=True)
    for name, text in (files | {"memberships": memberships}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n".lstrip())


@pytest.fixture
def container(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(cores, "_MEMBERSHIPS", tmp_path / "cgroup/memberships")
    monkeypatch.setattr(cores, "allowed", lambda: set(range(64)))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    return tmp_path / "cgroup"


@pytest.mark.parametrize(("memberships", "files", "expected"), CONTAINERS)
def test_a_quota_limits_the_cores(container, memberships, files, expected):
    contain(container, memberships, files)
    assert cores.usable_cores() == expected


def test_pocl_gets_as_many_threads_as_the_quota_and_pins_none(container):
    contain(container, *CONTAINERS[0][:2])
    with pocl.threads.pinned():
        assert os.environ["POCL_MAX_PTHREAD_COUNT"] == os.environ["POCL_CPU_MAX_CU_COUNT"] == "2"
        assert "POCL_AFFINITY" not in os.environ


BOUND = """
import ctypes, os
from autotune import cores, devices
from autotune.devices.llvm import driver
from autotune.process import Subprocess
{load}
assert len(os.sched_getaffinity(0)) == 1, "the runtime has bound nothing"
child = Subprocess()
print(len(child.call(os.sched_getaffinity, 0, timeout=100)))
child.kill()
print(devices.require_device("llvm")[0].compute_units, driver.openmp().omp_get_max_threads())
print(len(os.sched_getaffinity(0)))
"""
SYSTEMS, XGBOOSTS = "ctypes.CDLL('libgomp.so.1')", "import xgboost"


@on_two_cores
@pytest.mark.parametrize(
    ("variable", "value", "load"),
    [
        ("OMP_PROC_BIND", "close", SYSTEMS),
        pytest.param("OMP_PLACES", "threads", XGBOOSTS, marks=pytest.mark.slow),
        pytest.param(
            "GOMP_CPU_AFFINITY", "{},{}".format(*ALLOWED * 2), SYSTEMS, marks=pytest.mark.slow
        ),
    ],
)
def test_a_bound_thread_is_not_taken_for_the_machine(variable, value, load):
    narrowed = f"import os; os.sched_setaffinity(0, {ALLOWED[:2]})"
    command = [sys.executable, "-c", narrowed + BOUND.format(load=load)]
    environment = os.environ | {variable: value}
    environment.pop("OMP_NUM_THREADS", None)
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.split() == ["2", "2", "2", "1"], done.stderr


def test_places_that_the_machine_lacks_are_not_counted(monkeypatch):
    monkeypatch.setattr(cores, "_openmp_places", lambda: {*ALLOWED, os.cpu_count() + 1000})
    assert sorted(cores.allowed()) == ALLOWED


@on_two_cores
@pytest.mark.slow
def test_an_exported_library_counts_its_threads_where_it_runs(tmp_path):
    project, folder, here = tmp_path / "library", tmp_path / "cgroup", len(ALLOWED)
    command = [sys.executable, "-m", "autotune", "export", "softmax", "--data", "64,512"]
    builder = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run([*command, "--target", "llvm", "--out", project], env=builder, check=True)
    header = project / "src/device.h"
    text = header.read_text().replace("/proc/self/cgroup", f"{folder}/memberships")
    header.write_text(text.replace("/sys/fs/cgroup", str(folder)))
    sample = build(project, clang_option()) / "sample"
    for memberships, files, expected in CONTAINERS:
        contain(folder, memberships, files)
        assert min(threads_of(sample), 64) == min(expected, here), memberships

    export(ops.softmax((64, 512)), project, "llvm -compute_units=1")
    assert threads_of(build(project, clang_option()) / "sample") == 1
