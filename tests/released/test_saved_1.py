"""Models in the first format of `Model.save`. The files in saved-1/ must never be edited.

They are those of tests/runtime/saved_models.py, for "llvm -mcpu=x86-64". `lookup` is also
specialised for ids of (2, 3).
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import autotune
from autotune import devices
from autotune.devices.llvm import compiler, driver
from tests.runtime.saved_models import assert_appends_in_place, assert_runs, inputs
from tests.support import ROOT, fault

FILE = Path(__file__).with_name("saved-1") / "lookup.autotune"
IS_X86 = os.uname().machine == "x86_64"
OLD_DRIVER = """
import sys, autotune
from tests.runtime.saved_models import assert_runs
from tests.support import fault
assert_runs(autotune.load(sys.argv[1]))
assert fault(autotune.ops.softmax((64, 64)), "llvm") is None
"""


def test_todays_driver_runs_it_or_says_why_not():
    if not IS_X86:
        with pytest.raises(autotune.Error, match="the code is for x86_64"):
            autotune.load(FILE)
        return
    assert fault(autotune.ops.softmax((2, 4)), "llvm") is None
    assert driver.image() == compiler.driver()
    model = autotune.load(FILE)
    assert model.device.info == devices.require_device("llvm")[1]
    assert model.outputs == {"y": ((2, 3, 8), "float32")}
    assert_runs(model)
    assert_appends_in_place(autotune.load(FILE.with_stem("decoder")))
    with pytest.raises(autotune.Error, match="out of range in the node 'embedded'"):
        model(**inputs(1, 2, True) | {"ids": np.array([[0, 11]])})
    with pytest.raises(autotune.Error, match="cannot take inputs"):
        model(**inputs(1, 21, True))


@pytest.mark.slow
@pytest.mark.skipif(not IS_X86, reason="needs x86-64")
def test_its_own_driver_runs_it_and_todays_kernels():
    subprocess.run([sys.executable, "-c", OLD_DRIVER, FILE], cwd=ROOT, check=True)
