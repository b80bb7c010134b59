"""Whole schedules on the devices that are always here. cuda_cases.py has CUDA's."""

import os
import subprocess
import sys

import numpy as np
import pytest

from autotune import devices
from autotune.cores import usable_cores
from autotune.devices import pocl
from tests.devices import replays
from tests.support import CPU, ROOT

MANY_PROGRAMS = """
import numpy as np
from autotune import devices
from autotune.devices import pocl
from tests.devices import replays
device = devices.open_device(devices.require_device("opencl -device=cpu")[1])
modules = replays.compiled(device, range(6))
machine_code = lambda: len(list(pocl.cache._folder().rglob("*.so")))
print(machine_code())
ones, out = (device.to_device(np.ones(replays.SIZE, np.float32)) for _ in range(2))
for factor, module in enumerate(modules):
    device.launcher(module, replays.STEP)([device.buffer_of(each) for each in (ones, ones, out)])
    assert set(out.get()) == {factor + 1}
print(machine_code())
"""


@pytest.fixture(params=[CPU, "llvm"])
def device(request):
    return devices.open_device(devices.require_device(request.param)[1])


def test_a_schedule_is_replayed(device):
    replays.check_replay(device)


def test_programs_are_compiled_together(device):
    replays.check_compile_all(device)


def test_a_replay_that_fails_leaves_the_device_usable(device):
    x = device.to_device(np.ones(replays.SIZE, np.float32))
    with pytest.raises(IndexError):
        replays.chain(device)([device.buffer_of(x)])
    assert set(x.get()) == {1}


@pytest.mark.slow
def test_pocl_gets_its_machine_code_from_other_processes():
    if usable_cores() < 2 or devices.require_device(CPU)[1].runtime != pocl.PLATFORM:
        pytest.skip("needs PoCL on two cores")
    environment = {name: value for name, value in os.environ.items() if name != "POCL_CACHE_DIR"}
    command = [sys.executable, "-c", MANY_PROGRAMS]
    printed = subprocess.check_output(command, env=environment, cwd=ROOT, text=True)
    assert printed.split() == ["6", "6"], "before the first launch, and after it"
