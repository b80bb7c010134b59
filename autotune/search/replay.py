"""A replay runs the search of `tune` with a recording in place of a device."""

from collections.abc import Sequence
from itertools import accumulate

from autotune.search.recorded import Recording
from autotune.search.search_space import Candidate
from autotune.search.tuner import BATCH, Tuner


def replay(
    recording: Recording,
    trials: int,
    *,
    seed: int = 0,
    strategy: str = "xgb",
    history: Sequence[Recording] = (),
) -> list[Candidate]:
    """Return the candidates in the order tried. A small space gives fewer than `trials`."""
    earlier = [each.as_history() for each in history]
    tuner = Tuner(recording.search_space, strategy=strategy, seed=seed, history=earlier)
    visited: list[Candidate] = []
    while remaining := trials - len(visited):
        batch = tuner.propose(min(BATCH, remaining), remaining)
        if not batch:
            break
        for candidate in batch:
            tuner.observe(candidate, recording.seconds[candidate])
        visited += batch
    return visited


def fractions_of_optimum(recording: Recording, visited: Sequence[Candidate]) -> list[float]:
    """Return, for each trial, the space's best time divided by the best time so far."""
    optimum = min(recording.seconds.values())
    return list(accumulate((optimum / recording.seconds[each] for each in visited), max))
