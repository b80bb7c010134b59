import itertools
import math
from types import SimpleNamespace

import pytest

from autotune.measure import runner
from autotune.measure.batch import Outcome
from autotune.measure.turns import is_decided, paired_medians, time_in_turns
from autotune.records import ErrorNumber


def test_each_turn_starts_with_the_next_contender_and_samples_stay_with_their_own():
    clock = itertools.count()
    samples = time_in_turns("abc", lambda name: f"{name}{next(clock)}", 3)
    assert samples == [["a0", "a5", "a7"], ["b1", "b3", "b8"], ["c2", "c4", "c6"]]


def test_timing_stops_early_only_after_a_whole_turn():
    assert time_in_turns([1, 2], float, 15, is_decided) == [[1] * 6, [2] * 6]


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([[1, 3] * 3, [2, 4] * 3], True),  # however the machine's speed drifts
        ([[1] * 5, [2] * 5], False),
        ([[1] * 9, [2] * 8 + [0.9]], False),
        ([[1] * 6], True),
        ([], False),
    ],
)
def test_turns_end_once_one_program_has_won_them_all(samples, expected):
    assert is_decided(samples) == expected


def test_a_change_of_the_machines_speed_within_a_turn_favours_no_program():
    # It slows down just after the first program's third turn: plain medians would crown that one.
    samples = [[1.1, 1.1, 1.1, 2.2, 2.2], [1, 1, 2, 2, 2], [1.2, 1.2, 2.4, 2.4, 2.4]]
    assert paired_medians(samples) == pytest.approx([2, 2 / 1.1, 2.4 / 1.1])
    assert paired_medians([[3, 1, 2]]) == [2]
    assert paired_medians([]) == []


def test_a_program_that_fails_during_remeasurement_drops_out_and_the_others_go_on():
    wrong, crashed = Outcome(error=ErrorNumber.WRONG_ANSWER), Outcome(error=ErrorNumber.RUNTIME)
    scripts = [[], [Outcome(0.5), crashed], [Outcome(1.0)] * 6, [Outcome(2.0)] * 6]
    worker = SimpleNamespace(time=lambda batch, case, slot, *limits: scripts[slot].pop(0))
    prepared = [(worker, wrong), *[(worker, Outcome())] * 3]
    outcomes = dict(runner._remeasure(SimpleNamespace(best=math.inf), None, prepared))
    assert outcomes == {0: wrong, 1: crashed, 2: Outcome(1.0), 3: Outcome(2.0)}
    assert not any(scripts)
