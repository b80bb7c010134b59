"""`explain`, `check` and `run` on models with symbolic dimensions and switches."""

import json

import numpy as np
import pytest

from autotune.runtime.executor import Executor
from tests.export.sized_networks import decoder, needs_a_size
from tests.graph.networks import ANY_CPU, compiler, model, saved

SHAPES = [f"--input-shape={each}" for each in ("ids=2,3", "past=2,4,8", "mask=2,7")]


@pytest.fixture
def flags(tmp_path):
    np.save(tmp_path / "on.npy", np.array([True]))
    path = saved(decoder(with_product=False), tmp_path / "m.onnx")
    return [path, "--target=llvm", *SHAPES, f"--input=cached={tmp_path / 'on.npy'}"]


@pytest.mark.slow
def test_explain_gives_the_sizes_at_which_each_kernel_runs(cli, tmp_path, no_reference_logs):
    proto = model("(float[1, n, 384] x) => (y) { y = MatMul(x, w) }", w=(384, 384))
    path = saved(proto, tmp_path / "m.onnx")
    steps = json.loads(cli("explain", "--model", path, "--target", ANY_CPU, "--json")[1])["steps"]
    schedule, _ = compiler(proto).schedule(compiler(proto).signature.shapes)
    assert len(steps) > 1
    for n in range(1, 70):
        [said] = [step for step in steps if eval(step["runs"], {"n": n})]
        [run] = schedule.at({"n": n}).steps
        assert (said["template"], said["config"]) == (run.template, run.config)
    printed = cli("explain", "--model", path, "--target", ANY_CPU)[1]
    assert all(step["runs"] in printed for step in steps) and "MiB at n=" in printed


def test_explain_shows_both_branches_and_their_limits(cli, flags):
    printed = cli("explain", "--model", flags[0], "--target", ANY_CPU)[1]
    assert "  not cached  " in printed and "  cached  " in printed
    assert "total = length + past_s_n_error, if cached" in printed and "'places' needs 9" in printed


def test_explain_names_the_node_that_needs_a_size(cli, tmp_path):
    path = saved(needs_a_size(), tmp_path / "m.onnx")
    status, _, told = cli("explain", "--model", path, "--target", ANY_CPU)
    assert status == 1 and "'squeezed'" in told and "--input-shape x=N,8" in told


@pytest.mark.slow
def test_run_describes_the_branch_that_it_ran(cli, flags):
    assert "present: float32 (2, 7, 8)" in cli("run", *flags)[1]
    assert "present: float32 (2, 1, 8)" in cli("run", *flags[:-1])[1]


@pytest.mark.slow
def test_check_judges_the_chosen_branch_at_one_size_and_at_any(cli, flags, monkeypatch):
    run, spoiled = Executor.run, "nothing"

    def wrong_with_a_past(executor, inputs, sizes):
        is_wrong = executor.schedule.switches["cached"] and spoiled == ("any" if sizes else "one")
        return [each * (1.01 if is_wrong else 1) for each in run(executor, inputs, sizes)]

    monkeypatch.setattr(Executor, "run", wrong_with_a_past)
    status, printed, _ = cli("check", *flags)
    assert status == 0 and "The code for any size, at batch=2, length=3" in printed
    for spoiled in "one", "any":
        status, printed, _ = cli("check", *flags, "--json")
        sizes = json.loads(printed)["first_difference"]["sizes"]
        assert status == 1 and bool(sizes) == (spoiled == "any")


@pytest.mark.slow
def test_check_says_when_there_is_no_code_for_any_size(cli, tmp_path):
    path = saved(needs_a_size(), tmp_path / "m.onnx")
    status, printed, told = cli("check", path, "--input-shape=3,8", "--target=llvm")
    assert status == 0 and printed.count("agrees") == 1 and "'squeezed'" in told
