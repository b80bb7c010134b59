import json
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import autotune
from autotune import devices, ops
from autotune.bench import history, peers, runner
from autotune.bench.compare import compare
from autotune.bench.isolation import Isolated
from autotune.bench.suite import Benchmark
from autotune.bench.timing import on_host
from autotune.dispatch import log_sources
from tests.support import CPU, ROOT, require

SOFTMAX = ops.softmax((8, 64))


def one_block(config):
    return (1,), (16,)


def negation(name, statement="out[i] = -x[i];"):
    workload = ops.custom(
        name="negate",
        source=f"""__kernel void negate(volatile __global float *x, __global float *out) {{
            long i = get_global_id(0); {statement} }}""",
        inputs={"x": ((16,), "float32")},
        output=((16,), "float32"),
        knobs={},
        reference=np.negative,
        launch=one_block,
    )
    return Benchmark(name, "mine", workload)


class Peer:
    def __init__(self, name, function):
        self.name, self.function = name, function

    def contenders(self, workload, arrays, device):
        def call():
            return self.function(*arrays)

        return {self.name: on_host("1", call, call)}


def test_only_peers_with_the_right_result_are_timed(monkeypatch):
    functions = {
        "right": lambda x: x.max(1),
        "wrong": lambda x: x.min(1),
        "raising": lambda x: 1 / 0,
    }
    monkeypatch.setattr(peers, "installed", lambda _: {n: Peer(n, f) for n, f in functions.items()})
    result = compare(Benchmark("max", "mine", ops.reduce((4, 16), op="max", axis=1)), CPU, rounds=2)
    assert (result.error, len(result.samples), len(result.peers["right"].samples)) == (None, 2, 2)
    assert result.peers.keys() == {"right"}
    assert result.peer_errors["wrong"].startswith("wrong result")
    assert result.peer_errors["raising"].startswith("ZeroDivisionError")


def test_a_result_holds_the_arithmetic_that_winograd_executes(monkeypatch):
    monkeypatch.setattr(peers, "installed", lambda _: {})
    workload = ops.conv2d((1, 64, 16, 16), (64, 64, 3, 3), padding=1)
    result = compare(Benchmark("", "", workload), CPU, sources=[], rounds=1)
    assert result.template == "conv2d_winograd.cpu"
    assert result.flops / result.executed_flops in (2.25, 4)  # F(2, 3) and F(4, 3)


def test_a_wrong_kernel_is_not_timed():
    result = compare(negation("wrong", "out[i] = x[i];"), CPU)
    assert result.samples == []
    assert result.error.startswith("wrong result: 16 of 16")


@pytest.mark.slow
def test_failures_of_every_kind_are_recorded_and_the_rest_go_on(monkeypatch):
    class Impatient(Isolated):
        """Only the endless kernel gets a short limit, so a busy machine cannot fail the rest."""

        def call(self, function, first, *more):
            self._timeout = 3 if getattr(first, "name", "") == "hang" else 300
            return super().call(function, first, *more)

    monkeypatch.setattr(runner, "Isolated", Impatient)
    benchmarks = [
        negation("hang", "while (x[i] == x[i]) out[i] = 0;"),
        negation("crash", "out[i + (1L << 44)] = 0;"),
        negation("typo", "out[i] = y;"),
        negation("right"),
    ]
    run = runner.run_suite(benchmarks, *devices.require_device(CPU), log_sources(), 1, 300, print)
    hang, crash, typo, right = run.results
    assert hang.error == "it was stopped after 3 s"
    assert crash.error.startswith("the process died")
    assert "'y'" in typo.error
    assert right.error is None
    assert right.seconds > 0


def python(*arguments):
    words = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(words, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "mine.json").write_text(json.dumps([{**SOFTMAX.to_json(), "name": "[b]mine"}]))
    return [f"--suite={tmp_path / 'mine.json'}", f"--target={CPU}"]


def test_the_command_prints_the_run_that_it_stores(tmp_path, flags):
    printed = python(
        "autotune", "bench", *flags, "--rounds=2", "--json", "--history", tmp_path / "h"
    )
    [stored] = (tmp_path / "h").iterdir()
    assert json.loads(printed) == json.loads(stored.read_text())
    [run] = history.read(tmp_path / "h").runs
    [result] = run.results
    assert (result.name, len(result.samples), result.template) == ("[b]mine", 2, "softmax.cpu")
    assert len(result.peers["NumPy"].samples) == 2
    assert run.device.driver == devices.require_device(CPU)[1].driver
    assert 1 << 20 in run.peaks.cache_bandwidth


@pytest.mark.slow
def test_the_store_is_read_only_when_asked(flags):
    autotune.tune(SOFTMAX, CPU, trials=1)
    assert " tuned " not in python("autotune", "bench", *flags, "--rounds=1")
    assert " tuned " in python("autotune", "bench", *flags, "--rounds=1", "--store")


@pytest.mark.slow
def test_pytest_benchmarks_json_is_a_run_of_the_same_series(tmp_path, flags, monkeypatch):
    require(find_spec("pytest_benchmark"), "pytest-benchmark")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # under xdist it times nothing
    saving = ["--benchmark-autosave", f"--benchmark-storage={tmp_path / 'h'}"]
    python("pytest", "benchmarks/test_suite.py", *flags, *saving)
    [run] = history.read(tmp_path / "h").runs
    [theirs] = json.loads(next((tmp_path / "h").rglob("*.json")).read_text())["benchmarks"]
    assert theirs["stats"]["median"] == pytest.approx(run.results[0].seconds)
    assert run.device == runner.empty_run(*devices.require_device(CPU)).device
    assert run.results[0].workload == SOFTMAX.to_json()
