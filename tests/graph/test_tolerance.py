"""tolerance= chooses each layer's precision on samples."""

import math

import numpy as np
import pytest

import autotune
from autotune import Error
from autotune.graph import layer_search
from autotune.graph.trials import Trials
from autotune.measure.mismatch import error_of
from tests.graph.networks import layers, model

EMULATED = "llvm -bf16=1 -emulate=1"


def rows(count, sizes=(40,), seed=0, width=32):
    random = np.random.default_rng(seed)
    shapes = [(sizes[n % len(sizes)], width) for n in range(count)]
    return [{"x": random.standard_normal(shape, np.float32)} for shape in shapes]


class Modelled:
    """These trials have errors that add up in the square, and a factor for each sample."""

    def __init__(self, alone, factors):
        self.alone, self.factors, self.tried = alone, factors, set()

    def errors(self, chosen, numbers):
        self.tried.add(frozenset(chosen.items()))
        error = math.hypot(*(self.alone[option][name] for name, option in chosen.items()))
        return [error * self.factors[number] for number in numbers]


NAMES = [f"layer {n}" for n in range(100)]


def searched(alone, tolerance, factors=(1,) * 8):
    saved = {"bfloat16": 3.0, "bf16x3": 1.0}
    gains = {option: dict.fromkeys(NAMES, saved[option]) for option in alone}
    trials = Modelled(alone, factors)
    chosen = layer_search.search(trials, gains, tolerance, range(6), range(8))
    return chosen, layer_search.predicted(trials.errors(chosen, range(8))), len(trials.tried)


def test_the_search_singles_out_a_sensitive_layer_in_few_trials():
    rough = dict.fromkeys(NAMES, 1e-4) | {"layer 37": 0.1}
    chosen, _, count = searched({"bfloat16": rough, "bf16x3": dict.fromkeys(NAMES, 1e-6)}, 1e-2)
    assert chosen == dict.fromkeys(NAMES, "bfloat16") | {"layer 37": "bf16x3"}
    assert count < 30


def test_the_search_spends_most_of_the_budget_and_no_more():
    _, error, _ = searched({"bfloat16": dict.fromkeys(NAMES, 1e-3)}, 1e-2)
    assert 0.85e-2 < error <= 1e-2


def test_the_search_soon_gives_up_an_option_that_no_layer_can_afford():
    alone = {"bfloat16": dict.fromkeys(NAMES, 1e-3), "bf16x3": dict.fromkeys(NAMES, 1e-6)}
    chosen, _, count = searched(alone, 1e-4)
    assert chosen == dict.fromkeys(NAMES, "bf16x3") and count < 20  # It is 29 without that.


def test_a_sample_that_was_kept_aside_cuts_the_choice_back():
    alone = {"bfloat16": dict.fromkeys(NAMES, 4e-4)}
    assert len(searched(alone, 1e-2)[0]) == 100
    chosen, error, _ = searched(alone, 1e-2, (1,) * 7 + (3,))
    assert 0 < len(chosen) < 30 and error <= 1e-2


def test_a_layer_that_overflows_is_left_alone():
    chosen, _, _ = searched({"bfloat16": dict.fromkeys(NAMES, 1e-5) | {"layer 5": math.inf}}, 1e-2)
    assert chosen.keys() == {*NAMES} - {"layer 5"}


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([1.0, 3.0], [1.0, -4.0], 7 / 4),
        ([np.nan, -np.inf, 1.0], [np.nan, -np.inf, 2.0], 0.5),
        ([np.nan, 1.0], [1.0, 1.0], math.inf),
        ([1e-9], [0.0], math.inf),
        (np.uint8([0, 200]), np.uint8([2, 200]), 0.01),
        ([True, True], [True, False], 1),
        ([], [], 0),
    ],
)
def test_the_error_is_the_largest_difference_over_the_largest_magnitude(actual, expected, error):
    assert error_of(np.array(actual), np.array(expected)) == error


X, Y = (each["x"] for each in rows(2, [2]))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"samples": None}, "needs 2 or more real inputs"),
        ({"samples": [X]}, "it was given 1"),
        ({"samples": [X, X.copy(), {"x": X}]}, "given 3, but only 1 different"),
        ({"samples": [X * 0, X * 0 + 1]}, "filled with one value"),
        ({"samples": [X, Y * np.nan]}, r"samples\[1\]: x holds NaN"),
        ({"samples": [X, {"y": Y}]}, r"samples\[1\]: unknown input 'y'"),
        ({"samples": [X, {}]}, "lacks the input 'x'"),
        ({"samples": [X, (X, Y)]}, "this holds 2"),
        ({"samples": [X, Y.astype(float)]}, "dtype float32, not float64"),
        ({"samples": [X, Y[:1]]}, "does not fit the input 'x'"),
        ({"samples": {"x": X}}, "takes a list"),
        ({"tolerance": None}, "goes with a tolerance"),
        *(({"tolerance": each}, "between 0 and 1") for each in (0, 1, math.nan, "1e-2", True)),
        ({"weights": "int8"}, "chooses the precision and the weights itself"),
        ({"precision": "bf16"}, "choose from .*bfloat16"),
    ],
)
def test_what_cannot_be_measured_is_refused(given, message):
    with pytest.raises(Error, match=message):
        autotune.compile(layers(), "llvm", **{"tolerance": 1e-2, "samples": [X, Y]} | given)


@pytest.mark.slow
def test_labels_are_judged_by_their_scores(monkeypatch):
    """One class is so far ahead that the samples keep their labels whatever is rounded."""
    graph = """(float[40, 32] x) => (int64[40] y) {
        scores = Gemm <transB = 1> (x, w, lead)
        y = ArgMax <axis = 1, keepdims = 0> (scores)
    }"""
    proto = model(graph, w=(32, 32), lead=np.eye(32, dtype=np.float32)[5] * 20)
    for tolerance, wanted in (1e-2, {"scores": "bfloat16"}), (1e-4, {}):
        compiled = autotune.compile(proto, EMULATED, tolerance=tolerance, samples=rows(4))
        assert compiled.choice.layers == wanted
    monkeypatch.setattr(Trials, "__init__", None)  # The cache has a choice for a model in memory.
    again = autotune.compile(proto, EMULATED, tolerance=1e-4, samples=rows(4))
    assert again.choice == compiled.choice


@pytest.mark.slow
@pytest.mark.usefixtures("shared_kernels")
def test_a_mask_or_zeros_in_the_output_hide_no_error():
    def compiled(last, operand):
        graph = f"(float[40, 32] x) => (y) {{ scores = MatMul(x, w)  y = {last}(scores, z) }}"
        proto = model(graph, w=(32, 32), z=np.float32(operand))
        return autotune.compile(proto, EMULATED, tolerance=2e-2, samples=rows(4))

    assert 1e-3 < compiled("Add", [-1e9] + [0] * 31).choice.error < 2e-2
    with pytest.raises(Error, match="only zeros"):
        compiled("Mul", 0)


@pytest.mark.slow
def test_a_kernel_that_no_sample_runs_is_not_chosen():
    """A single row takes the float32 GEMV, so it shows no error of the GEMM in bfloat16."""
    compiled = autotune.compile(layers("n"), EMULATED, tolerance=1e-4, samples=rows(4, [1]))
    assert not compiled.choice.layers


@pytest.mark.slow
def test_a_gain_within_the_noise_is_not_taken(monkeypatch):
    """The clock is replaced by one on which only `hidden` is faster with quantized weights."""
    random = np.random.default_rng(0)

    def step_seconds(executor, *_):
        steps = executor.schedule.steps
        gains = [s.workload.op == "quantized_dense" and "hidden" in s.nodes for s in steps]
        return [(0.5 if each else 1) * random.uniform(0.8, 1.2) for each in gains]

    monkeypatch.setattr("autotune.runtime.executor.Executor.step_seconds", step_seconds)
    monkeypatch.setattr(
        "autotune.graph.trials.wall_time",
        lambda call, _: sum(step_seconds(call.func.__self__)),
    )
    graph = "(float[2, 64] x) => (y) { hidden = MatMul(x, w) y = MatMul(hidden, v) }"
    proto, samples = model(graph, w=(64, 64), v=(64, 64)), rows(4, [2], width=64)
    found = autotune.compile(proto, "llvm", tolerance=5e-2, samples=samples).choice
    assert found.layers == {"hidden": "int8"} and found.seconds < found.float32_seconds
