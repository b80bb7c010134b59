import math

import pytest

from autotune.measure.timing import timed

DURATION = 0.04


class Kernel:
    """Gives its first calls' times, then its usual one, and counts the calls."""

    def __init__(self, usual, first=()):
        self.usual, self.first, self.calls = usual, list(first), 0

    def __call__(self, calls):
        times = [self.first.pop(0) if self.first else self.usual for _ in range(calls)]
        self.calls += calls
        return sorted(times)[calls // 2]


@pytest.mark.parametrize(
    ("usual", "best", "calls"),
    [
        (1e-3, math.inf, 44),
        (1e-3, 0.9e-3, 44),
        (1e-3, 0.7e-3, 14),  # behind
        (1e-3, 0.4e-3, 4),  # hopeless
        (1e-2, 0.4e-3, 2),
        (1e-1, 0.4e-3, 1),
        (1e-1, 1e-1, 4),
        (1.0, 1.0, 1),
        (1e-6, 1e-6, 204),
    ],
)
def test_calls_are_spent_on_contenders(usual, best, calls):
    kernel = Kernel(usual)
    assert timed(kernel, DURATION, best) == usual
    assert kernel.calls == calls


@pytest.mark.parametrize("first", [[3e-2], [2e-3, 3e-2], [3e-3, 1.9e-3, 1.7e-3, 1.5e-3], [1e-4]])
def test_a_contender_is_not_judged_by_its_first_calls(first):
    assert timed(Kernel(1e-3, first), DURATION, best=1e-3) == 1e-3


def test_a_clock_too_coarse_for_the_kernel_still_gives_a_time():
    assert timed(Kernel(0.0), DURATION, math.inf) > 0
