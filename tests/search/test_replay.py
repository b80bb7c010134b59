import math
from itertools import combinations
from statistics import fmean

import pytest

from autotune.search.recorded import read_recording
from autotune.search.replay import fractions_of_optimum, replay
from tests.search.spaces import bowl, write_cache
from tests.support import outside_data


@pytest.fixture
def recorded(tmp_path):
    return lambda *arguments: read_recording(write_cache(tmp_path / "cache.json", *arguments))


def reached(recording, trials, seeds=3, **options):
    runs = [replay(recording, trials, seed=seed, **options) for seed in range(seeds)]
    return fmean(fractions_of_optimum(recording, visited)[-1] for visited in runs)


@pytest.mark.parametrize("tuner", ["xgb", "random"])
def test_a_seed_fixes_the_trials(recorded, tuner):
    first, again, other = (replay(recorded(), 18, seed=seed, strategy=tuner) for seed in (1, 1, 2))
    assert first == again != other
    assert len(set(first)) == 18


def test_a_short_search_is_the_start_of_a_longer_one(recorded):
    recording = recorded()
    for history in [], [recorded(bowl(columns=12))]:
        assert replay(recording, 10, history=history) == replay(recording, 20, history=history)[:10]


def test_the_first_trials_are_powers_of_two_but_the_times_overrule_that(recorded):
    knobs = {"a": [1, 2, 3, 4, 6, 8, 12, 16], "b": [1, 2, 3, 4, 6, 8, 12, 16], "c": [1, 2, 4]}
    recording = recorded(lambda c: 1 + (c["a"] % 3 > 0) + abs(c["b"] - 6) / 6 + c["c"] / 9, knobs)
    visited = replay(recording, 28)
    assert all(value % 3 for each in visited[:3] for value in each.config.values())
    assert fractions_of_optimum(recording, visited)[-1] == 1


def test_the_model_finds_in_tens_of_trials_what_chance_does_not(recorded):
    recording = recorded()
    assert reached(recording, 40) > 0.97
    assert reached(recording, 40, strategy="random") < 0.85


def test_times_that_cost_no_trial_cannot_sway_the_search(recorded):
    recording = recorded()
    visited = replay(recording, 24)
    paid_for, usual = [each.config for each in visited], bowl()
    altered = recorded(lambda config: usual(config) if config in paid_for else 1e-3)
    assert replay(altered, 24) == visited


def test_the_times_that_were_paid_for_do(recorded):
    one, other = replay(recorded(), 16), replay(recorded(bowl(1, 16, 16, "ij")), 16)
    assert one[:4] == other[:4] and one != other


def test_the_names_of_knobs_mean_nothing(recorded):
    def visited(first, second):
        knobs = {first: range(1, 20), second: range(1, 20)}
        recording = recorded(lambda c: 1 + abs(c[first] - 12) + abs(c[second] - 5) / 3, knobs)
        return [recording.keys[each] for each in replay(recording, 16)]

    assert visited("block_size_x", "tile_size_x") == visited("a", "b")


def test_grid_keeps_the_files_order_whatever_the_seed(recorded):
    recording = recorded()
    for seed in 0, 1:
        assert replay(recording, 10, seed=seed, strategy="grid") == list(recording.keys)[:10]


@pytest.mark.parametrize("tuner", ["random", "grid"])
def test_random_and_grid_heed_neither_times_nor_history(recorded, tuner):
    other = recorded(bowl(1, 16, 16, "ij"))
    assert replay(recorded(), 20, strategy=tuner) == replay(
        other, 20, strategy=tuner, history=[other]
    )


@pytest.mark.parametrize("tuner", ["xgb", "random", "grid"])
@pytest.mark.parametrize("size", [1, 5, 14])
def test_a_small_space_is_visited_once_and_absent_configs_never(recorded, tuner, size):
    knobs = {"a": range(size), "b": range(size)}
    recording = recorded(lambda c: 1.0 + c["a"] if c["a"] == c["b"] else None, knobs)
    visited = replay(recording, 50, strategy=tuner)
    assert sorted(each.config["a"] for each in visited) == list(range(size))


def test_failures_cost_trials_and_teach(recorded):
    usual = bowl()
    recording = recorded(lambda c: "CompilationFailedConfig" if c["rows"] < 8 else usual(c))

    def failures(tuner):
        runs = [replay(recording, 32, seed=seed, strategy=tuner) for seed in range(3)]
        return sum(recording.seconds[each] == math.inf for run in runs for each in run)

    assert 0 < failures("xgb") < 0.6 * failures("random")


def test_a_space_in_which_one_config_runs(recorded):
    recording = recorded(lambda c: 2.0 if c["a"] == 7 else "RuntimeFailedConfig", {"a": range(20)})
    fractions = fractions_of_optimum(recording, replay(recording, 20))
    assert set(fractions) == {0, 1} and fractions == sorted(fractions)


def test_history_of_a_like_device_saves_trials(recorded):
    recording, like = recorded(), recorded(bowl(columns=6, depth=4, scale=30))
    assert reached(recording, 12, history=[like]) > max(0.95, reached(recording, 12) + 0.1)


def test_the_first_trial_is_what_the_histories_agree_on(recorded):
    history = [recorded(bowl(rows=rows)) for rows in (4, 16)]
    [first] = replay(recorded(), 1, history=history)
    assert first.config["rows"] == 8


def test_warm_starts_differ_in_more_than_one_knob(recorded):
    recording = recorded()
    for one, other in combinations(replay(recording, 4, history=[recording]), 2):
        assert len(one.config.items() - other.config.items()) > 1


def test_even_three_records_are_history(recorded):
    few = recorded(
        None, {"rows": [1, 8, 32], "columns": [4], "depth": [2], "order": ["ji"], "staged": [True]}
    )
    assert reached(recorded(), 1, history=[few]) == 1


def test_how_fast_the_other_device_is_makes_no_difference(recorded):
    slow, fast = (recorded(bowl(columns=12, scale=scale)) for scale in (1024, 1 / 1024))
    assert replay(recorded(), 16, history=[slow]) == replay(recorded(), 16, history=[fast])


def test_misleading_history_does_not_trap_the_search(recorded):
    recording, opposite = recorded(), recorded(bowl(1, 16, 16, "ij"))
    assert reached(recording, 4, history=[opposite]) < 0.3
    assert reached(recording, 60, history=[opposite]) > 0.97


def test_history_may_have_other_knobs_and_values(recorded):
    knobs = {"rows": [3, 9, 64], "order": ["kj", "ji"], "extra": [0, 1]}
    other = recorded(lambda c: 1 + abs(c["rows"] - 9) + (c["order"] != "ji"), knobs)
    visited = replay(recorded(), 12, history=[other])
    assert (visited[0].config["rows"], visited[0].config["order"]) == (8, "ji")
    assert len(set(visited)) == 12


@pytest.mark.slow
def test_a_space_measured_on_a_gpu():
    recording = read_recording(outside_data("recorded-spaces/gemm-RTX_3090.json.gz"))
    assert len(recording.seconds) == 17_956
    assert reached(recording, 100, seeds=5) > 0.96


@pytest.mark.slow
def test_history_that_is_mostly_right_does_not_hide_what_is_fast_only_here():
    recording, history = (
        read_recording(outside_data(f"recorded-spaces/gemm-RTX_{device}.json.gz"))
        for device in ("2080_Ti", "3090")
    )
    assert reached(recording, 100, 6, history=[history]) > 0.96


@pytest.mark.slow
def test_history_that_points_to_the_wrong_basin_of_a_real_space():
    recording, *history = (
        read_recording(outside_data(f"recorded-spaces/convolution-{device}.json.gz"))
        for device in ("A100", "MI250X", "W6600")
    )
    assert reached(recording, 100, 10, history=history) > reached(recording, 100, 10) - 0.03
