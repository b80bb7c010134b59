"""PoCL compiles at a kernel's first launch, which must not count as the kernel's run."""

import os
import shutil
from contextlib import suppress

import pytest

import autotune
from autotune.measure import worker
from autotune.records import ErrorNumber
from tests.kernels import unruly
from tests.support import CPU, require, wheel_device

pytestmark = pytest.mark.slow


@pytest.fixture
def outcome(tmp_path, monkeypatch):
    """Give the error of a kernel's only trial. Its linker, which PoCL runs last, is held up."""
    require(wheel_device(), "PoCL's wheel")

    def outcome(mode, linker_seconds):
        linker = tmp_path / "ld"
        linker.write_text(f'#!/bin/sh\nsleep {linker_seconds}\nexec {shutil.which("ld")} "$@"\n')
        linker.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        with suppress(autotune.Error):
            autotune.tune(unruly(mode), CPU, trials=1, timeout=0.5, log=tmp_path / "my.log")
        return autotune.read_log(tmp_path / "my.log")[0].error

    return outcome


def test_a_slow_compile_is_no_slow_run(outcome):
    assert outcome(0, linker_seconds=3) == ErrorNumber.NONE


def test_an_endless_compile_is_logged_as_one(outcome, monkeypatch):
    monkeypatch.setattr(worker, "_COMPILE_GRACE", 5)
    assert outcome(0, linker_seconds=600) == ErrorNumber.BUILD_TIMEOUT


def test_an_endless_run_gets_none_of_the_compilers_time(outcome, monkeypatch, tmp_path):
    monkeypatch.setattr(worker, "_COMPILE_GRACE", 600)
    assert outcome(5, linker_seconds=0) == ErrorNumber.RUN_TIMEOUT
    assert "stopped after 1.5 s" in autotune.read_log(tmp_path / "my.log")[0].message
