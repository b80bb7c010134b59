import math
import subprocess
import sys
import time

import pytest

from autotune import Error, Target, ops
from autotune.search.features import knob_features
from autotune.search.model_optimizer import _explorations
from autotune.search.search_space import Candidate, History, SearchSpace, TemplateSearchSpace
from autotune.search.tuner import BATCH, Tuner
from autotune.space import Space
from autotune.templates import templates_for
from tests.logs import V100


class CountingSpace(SearchSpace):
    """Spaces too large to list, which count the configs that are looked at."""

    def __init__(self, is_valid=lambda config: True, **spaces):
        self.spaces, self.is_valid, self.looks = spaces, is_valid, 0

    def features(self, candidate):
        self.looks += 1
        if candidate.template not in self.spaces or not self.is_valid(candidate.config):
            return None
        return {f"template {candidate.template}": 1, **knob_features(candidate.config)}


def powers(knobs, values=10):
    return Space(**{f"k{n}": [2**power for power in range(values)] for n in range(knobs)})


def distance_from_8(candidate):
    return 1 + sum(abs(math.log2(value) - 3) for value in candidate.config.values())


def run(tuner, seconds, trials):
    times = {}
    while len(times) < trials:
        for candidate in tuner.propose(BATCH, trials - len(times)):
            assert candidate not in times
            times[candidate] = seconds(candidate)
            tuner.observe(candidate, times[candidate])
    return times


def test_an_unknown_tuner_is_named():
    with pytest.raises(Error, match="unknown tuner 'xbg'; did you mean 'xgb'"):
        Tuner(CountingSpace(a=powers(2)), strategy="xbg")


@pytest.mark.parametrize("tuner", ["xgb", "random", "grid"])
def test_valid_starts_come_first_and_once(tuner):
    search_space = CountingSpace(lambda config: config["k0"] != 2, a=powers(2))
    good, invalid, other = (Candidate("a", {"k0": value, "k1": 4}) for value in (64, 2, 8))
    batch = Tuner(search_space, strategy=tuner, starts=[good, invalid, good, other]).propose(8)
    assert batch[:2] == [good, other] and len(set(batch)) == 8 and invalid not in batch


def test_a_resumed_search_repeats_nothing_and_ignores_what_is_no_longer_valid():
    search_space = CountingSpace(a=powers(2, values=4))
    earlier = run(Tuner(search_space), distance_from_8, 8)
    resumed = Tuner(search_space)
    resumed.observe(Candidate("withdrawn", {"k0": 1}), 1e-9)
    for candidate, seconds in earlier.items():
        resumed.observe(candidate, seconds)
    rest = resumed.propose(100)
    assert len(rest) == len({*rest} - {*earlier}) == 8
    assert resumed.propose(1) == []


def test_batches_in_flight_on_many_devices_do_not_overlap():
    tuner = Tuner(CountingSpace(a=powers(3)))
    measured = run(tuner, distance_from_8, 8)
    in_flight = [each for _ in range(8) for each in tuner.propose(BATCH)]
    assert len({*measured, *in_flight}) == 8 + 8 * BATCH


def test_equal_times_leave_the_search_going():
    assert len(run(Tuner(CountingSpace(a=powers(3))), lambda candidate: 1.0, 16)) == 16


def test_the_work_of_a_batch_does_not_grow_with_the_space():
    search_space = CountingSpace(lambda config: config["k0"] * config["k1"] <= 1024, a=powers(8))
    assert search_space.spaces["a"].size == 10**8
    times = run(Tuner(search_space), distance_from_8, 48)
    assert search_space.looks < 1000 * 48 / BATCH
    assert all(search_space.is_valid(each.config) for each in times)
    by_chance = run(Tuner(search_space, strategy="random"), distance_from_8, 480)
    assert min(times.values()) < min(by_chance.values())


def test_a_space_with_more_configs_than_a_machine_word_counts():
    assert len(run(Tuner(CountingSpace(a=powers(24))), distance_from_8, 8)) == 8


def test_a_template_that_starts_badly_keeps_a_small_share_of_the_trials():
    search_space = CountingSpace(
        steady=powers(3), peaked=Space(x=[1, 2, 4, 8, 16], y=[1, 2, 4, 8, 16])
    )
    starts = [Candidate(name, space.at(0)) for name, space in search_space.spaces.items()]

    def seconds(candidate):
        away = distance_from_8(candidate)
        return away if candidate.template == "peaked" else 2 + away / 10

    times = run(Tuner(search_space, starts=starts), seconds, 32)
    peaked = [seconds for each, seconds in times.items() if each.template == "peaked"]
    assert 4 <= len(peaked) < 16 and min(peaked) < peaked[0]


def test_exploration_grows_while_the_search_stalls_and_falls_with_progress():
    calm = _explorations([2, 1])
    assert _explorations([2, 1, *[1.5] * 40, 0.99]) == [2 * each for each in calm]
    assert _explorations([2, 1, *[1.5] * 40, 0.9]) == calm


def test_knobs_may_hold_anything_and_histories_next_to_nothing():
    space = Space(a=[None, "x", 2], b=[False, True], c=[-1, 0.5, math.inf], d=[(1, 2), (4, 3)])
    search_space = CountingSpace(a=space)
    first, second = (Candidate("a", space.at(index)) for index in (0, 7))
    tables = {}, {first: math.inf}, {second: 1.0}, {Candidate("gone", {"z": 1}): 1.0}
    tuner = Tuner(search_space, history=[History(search_space, each) for each in tables])
    times = run(tuner, lambda each: space.index(each.config) % 5 or math.inf, space.size)
    assert next(iter(times)) == second and tuner.propose(1) == []


def test_history_of_nothing_valid_here_leaves_an_empty_space_empty():
    theirs, ours = CountingSpace(a=powers(2)), CountingSpace(lambda config: False, a=powers(2))
    history = [History(theirs, {Candidate("a", {"k0": 1, "k1": 1}): 1.0})]
    assert Tuner(ours, history=history).propose(BATCH) == []


def test_the_model_has_features_though_its_first_draws_are_all_invalid():
    space = powers(4)
    search_space = CountingSpace(lambda c: c["k0"] == c["k1"] == c["k2"] == c["k3"], a=space)
    history = [History(search_space, {Candidate("a", space.at(0)): 1.0})]
    tuner = Tuner(search_space, seed=1, history=history)
    tuner.propose(1)
    assert tuner._optimizer._model._matrix.weights.any()


@pytest.mark.slow
def test_xgboosts_trees_steer_a_long_search(monkeypatch):
    def trials():
        return list(run(Tuner(CountingSpace(a=powers(4))), distance_from_8, 72))

    with_trees = trials()
    monkeypatch.setattr("autotune.search.cost_model._TREES_SHARE", 0)
    without = trials()
    assert with_trees[:64] == without[:64] and with_trees != without


@pytest.mark.slow
def test_only_a_long_search_imports_xgboost():
    program = """
import sys
from tests.search.test_tuner import *
search_space = CountingSpace(a=powers(4))
earlier = run(Tuner(search_space, strategy="random"), distance_from_8, 2000)
tuner = Tuner(search_space, history=[History(search_space, earlier)])
run(tuner, distance_from_8, 64)
print({"xgboost", "pandas", "scipy"} & set(sys.modules))
run(tuner, distance_from_8, 4)
print("xgboost" in sys.modules)"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.split() == ["set()", "True"]


def search_space_of(channels, size):
    workload = ops.conv2d((1, channels, size, size), (channels, channels, 3, 3), padding=1)
    return TemplateSearchSpace(templates_for(workload, Target(V100), "conv2d_nchw.cuda"))


def by_threads(search_space):
    return lambda candidate: 1 + abs(search_space.features(candidate)["plan threads"] - 7)


def test_a_real_space_of_many_millions_takes_under_a_second_a_batch():
    search_space = search_space_of(64, 56)
    assert search_space.spaces["conv2d_nchw.cuda"].size > 9e7
    started = time.thread_time()
    times = run(Tuner(search_space), by_threads(search_space), 8 * BATCH)
    assert (time.thread_time() - started) / 8 < 1
    assert min(times.values()) < 1.2


def test_another_shapes_best_is_refitted_and_tried_first():
    theirs, ours = search_space_of(64, 56), search_space_of(128, 28)
    times = run(Tuner(theirs, strategy="random"), by_threads(theirs), 40)
    best = min(times, key=times.get)
    [first] = Tuner(ours, history=[History(theirs, times)]).propose(1)
    assert first.config == ours.spaces[best.template].nearest(best.config)
