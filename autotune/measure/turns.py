"""Rivals are timed in turns, so that a change in the machine's speed affects them all alike.

The tuner, the tuning of whole networks, `optimize` and the benchmarks all use this loop. Each
brings its own way to take one sample, which includes the warm-up that it needs. `samples[i][t]` is
the sample of contender i in turn t.
"""

import math
import operator
from collections.abc import Callable, Sequence
from statistics import median
from typing import TypeVar

C = TypeVar("C")
S = TypeVar("S")

_CLEAR_LEAD = 6  # One of two equals wins this many turns in a row once in 64 times.


def one_turn(contenders: Sequence[C], measure: Callable[[C], S], number: int) -> list[S]:
    """Sample each contender once. Each turn starts one further on, so none gains from its place."""
    order = [(number + place) % len(contenders) for place in range(len(contenders))]
    samples = {index: measure(contenders[index]) for index in order}
    return [samples[index] for index in sorted(samples)]


def time_in_turns(
    contenders: Sequence[C],
    measure: Callable[[C], S],
    turns: int,
    is_done: Callable[[list[list[S]]], bool] = lambda samples: False,
) -> list[list[S]]:
    """Return each contender's samples from `turns` turns, or from fewer if `is_done` says so."""
    samples: list[list[S]] = [[] for _ in contenders]
    for number in range(turns):
        for own, sample in zip(samples, one_turn(contenders, measure, number), strict=True):
            own.append(sample)
        if is_done(samples):
            break
    return samples


def paired_medians(samples: Sequence[Sequence[float]]) -> list[float]:
    """Return each contender's median, with the machine's drift from turn to turn divided out."""
    levels = [median(turn) for turn in zip(*samples, strict=True)]
    return [median(levels) * median(map(operator.truediv, each, levels)) for each in samples]


def is_decided(samples: Sequence[Sequence[float]]) -> bool:
    """Return whether one contender has been the fastest in every turn, and in enough of them."""
    winners = [turn.index(min(turn)) for turn in zip(*samples, strict=True)]
    return len(winners) >= _CLEAR_LEAD and len(set(winners)) == 1


def is_faster(new: Sequence[float], old: Sequence[float], margin: float, deviations: float) -> bool:
    """Apply a sign test: `new` must win by `margin` in more turns than chance would give it."""
    wins = sum(ours < theirs * (1 - margin) for ours, theirs in zip(new, old, strict=True))
    return wins >= (len(new) + deviations * math.sqrt(len(new))) / 2
