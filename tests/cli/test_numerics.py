"""A tolerance from end to end, and the flags --precision, --weights and --tolerance."""

import json

import numpy as np
import pytest

import autotune
from autotune.graph.trials import Trials
from autotune.measure.mismatch import error_of
from tests.graph.networks import layers, model, saved
from tests.graph.test_tolerance import EMULATED, rows


def one_sensitive_layer():
    """The input of `middle` has a large offset, which its weight cancels unless it is rounded."""
    graph = """(float[n, 32] x) => (float[n, 32] y) {
        first = Gemm <transB = 1> (x, w, offset)
        middle = Gemm <transB = 1> (first, centred)
        active = Relu(middle)
        y = Gemm <transB = 1> (active, v)
    }"""
    centred = np.random.default_rng(1).standard_normal((32, 32), np.float32) / 6
    centred -= centred.mean(axis=1, keepdims=True)
    return model(graph, w=(32, 32), v=(32, 32), offset=np.full(32, 50, np.float32), centred=centred)


@pytest.mark.slow
def test_the_choice_holds_at_other_sizes_and_is_saved_and_cached(tmp_path, monkeypatch):
    file, samples = saved(one_sensitive_layer(), tmp_path / "model.onnx"), rows(8, [40, 48])
    lowered = autotune.compile(file, EMULATED, tolerance=2e-2, samples=iter(samples))
    assert lowered.choice.layers == {"first": "bfloat16", "y": "bfloat16"}
    plain = autotune.compile(file, EMULATED)
    measured = max(error_of(lowered(**each), plain(**each)) for each in samples)
    assert 1e-3 < measured == lowered.choice.error
    for each in rows(12, [7, 64, 100], seed=1):
        assert error_of(lowered(**each), plain(**each)) <= 2e-2

    lowered.save(tmp_path / "saved")
    loaded = autotune.load(tmp_path / "saved")
    assert loaded.choice == lowered.choice
    assert np.array_equal(loaded(**samples[0]), lowered(**samples[0]))

    monkeypatch.setattr(Trials, "__init__", lambda *_: 1 / 0)
    again = autotune.compile(file, EMULATED, tolerance=2e-2, samples=samples[::-1])
    assert again.choice == lowered.choice
    for changed in {"samples": rows(8, [40, 48], seed=2)}, {"tolerance": 3e-2}:
        with pytest.raises(ZeroDivisionError):
            autotune.compile(file, EMULATED, **{"tolerance": 2e-2, "samples": samples} | changed)


@pytest.fixture
def flags(tmp_path):
    """The samples are saved in each of NumPy's ways."""
    (folder := tmp_path / "samples").mkdir()
    first, second, third, fourth = (each["x"] for each in rows(4))
    np.savez(folder / "a.npz", x=first)
    np.savez_compressed(folder / "b.npz", second)
    np.save(folder / "c.npy", third.astype(">f4"))
    np.savez(tmp_path / "d.npz", x=fourth)
    samples = "--samples", folder, "--samples", tmp_path / "d.npz"
    return "--target", EMULATED, "--tolerance", 2e-2, *samples


@pytest.mark.slow
def test_each_command_shows_the_same_choice(cli, tmp_path, flags):
    file, shape = saved(layers("40"), tmp_path / "model.onnx"), {"samples": 4, "tolerance": 2e-2}
    commands = [
        ["explain", "--model", file],
        ["run", file],
        ["check", file],
        ["compile", file, "--out", tmp_path / "library"],
        ["tune", "--model", file, "--trials", 2, "--log", tmp_path / "tuned.log"],
    ]
    for command in commands:
        status, out, err = cli(*command, *flags, "--json")
        assert status == 0 and "left out" not in err, err
        choice = json.loads(out)["choice"]
        assert choice["layers"] == {"product": "bfloat16", "y": "bfloat16"}
        assert 1e-3 < choice["error"] < 1e-2 and shape.items() <= choice.items()
    tuned = autotune.read_log(tmp_path / "tuned.log")
    assert {each.workload.precision for each in tuned} == {"bfloat16"}
    assert "bfloat16" in cli("logs", "best", tmp_path / "tuned.log", "--model", file)[1]
    shown = cli("explain", "--model", file, *flags)[1]
    assert "2 to bfloat16" in shown and "on 4 samples" in shown and "--tolerance 0.02" in shown


@pytest.mark.slow
def test_check_allows_for_quantized_weights(cli, tmp_path):
    graph = "(float[2, 64] x) => (y) { hidden = MatMul(x, w) y = MatMul(hidden, v) }"
    file = saved(model(graph, w=(64, 64), v=(64, 64)), tmp_path / "model.onnx")
    given = "--target", "llvm", "--weights", "int4"
    assert cli("explain", "--model", file, *given)[1].count("int4 weights") == 2
    assert cli("check", file, *given)[0] == 0


def test_flags_that_cannot_be_followed_are_refused(cli, tmp_path, flags):
    file = saved(layers("40"), tmp_path / "model.onnx")
    (text := tmp_path / "text.npz").write_text("1 2 3")
    np.savez(tmp_path / "objects.npz", x=np.array([{}]))
    cases = {
        "go together": ["run", file, "--tolerance", 0.1],
        "text.npz is not a file that numpy": ["run", file, *flags, "--samples", text],
        "cannot read the arrays": ["run", file, *flags, "--samples", tmp_path / "objects.npz"],
        "No such file": ["run", file, *flags, "--samples", tmp_path / "none.npz"],
        "--weights goes with --model": ["tune", "dense", "--weights", "int8"],
        "use `autotune compile`": ["export", "--model", file, "--out", tmp_path, *flags],
        "no device here": ["explain", "--model", file, *flags[2:], "--target", "llvm -model=any"],
    }
    for message, command in cases.items():
        status, _, err = cli(*command)
        assert status and message in err, err
