"""Options for test_suite.py, and the hook that makes pytest-benchmark's JSON a history file."""

import pytest

from autotune import devices
from autotune.bench import suite
from autotune.bench.peaks import measure_peaks
from autotune.bench.runner import empty_run
from autotune.errors import Error

RUN = pytest.StashKey()


def pytest_addoption(parser):
    group = parser.getgroup("autotune", "as for `autotune bench`")
    group.addoption("--suite", action="append", help="a suite's name or file; by default, all")
    group.addoption("--target", help="by default, the best device")
    group.addoption("--device", help="one of several, as in cuda:1")
    group.addoption("--logs", action="append", help="a log or a folder of logs to read")
    group.addoption("--store", action="store_true", help="read the per-user store too")


def pytest_generate_tests(metafunc):
    if "entry" in metafunc.fixturenames:
        options = metafunc.config.option
        try:
            _, info = devices.require_device(options.target, options.device)
            entries = suite.load(options.suite or ["all"], gpu=not info.target.is_cpu)
        except Error as error:
            pytest.exit(str(error), returncode=pytest.ExitCode.USAGE_ERROR)
        metafunc.parametrize("entry", entries, ids=[f"{e.group}/{e.name}" for e in entries])


@pytest.fixture(scope="session")
def run(pytestconfig):
    """Return the run that each benchmark adds its result to."""
    target, info = devices.require_device(pytestconfig.option.target, pytestconfig.option.device)
    pytestconfig.stash[RUN] = run = empty_run(target, info)
    run.peaks = measure_peaks(info)
    return run


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_json(config, output_json):
    if RUN in config.stash:
        output_json["autotune"] = config.stash[RUN].model_dump(mode="json")
