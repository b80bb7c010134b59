"""Timing configs against each other inside a running network."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from autotune.measure.timing import steadied
from autotune.runtime.executor import Executor
from autotune.search.search_space import Candidate
from autotune.tensor import Array

Timings = dict[Any, list[float]]  # for each thing that was timed, a sample from each turn

_FEWEST_TURNS, _MOST_TURNS = 5, 40
_SECONDS_EACH = 4  # for an assignment; a slower network gets fewer turns


class Assignment:
    """A model at each of its sizes, with one config for each workload's key."""

    def __init__(self, executors: list[Executor]) -> None:
        steps = [step for executor in executors for step in executor.schedule.steps]
        self.steps = {step.workload.key: step for step in steps}
        self.counts = Counter(step.workload.key for step in steps)
        self.candidates = {key: Candidate(s.template, s.config) for key, s in self.steps.items()}
        self.executors = executors
        for executor in executors:  # random inputs may make an index that no real one would
            executor.checks_indices = False
        self._runs = [(each, list(each.schedule.random_inputs().values())) for each in executors]

    def outputs(self) -> dict[str, Array]:
        return {
            f"{name} at size {number}": result
            for number, (executor, inputs) in enumerate(self._runs, 1)
            for name, result in zip(executor.schedule.outputs, executor.run(inputs), strict=True)
        }

    def time_steps(self) -> dict[str, float]:
        """Return the total time of the steps of each key."""
        totals: dict[str, float] = defaultdict(float)
        for executor, inputs in self._runs:
            timed = zip(executor.schedule.steps, executor.step_seconds(inputs, 1), strict=True)
            for step, seconds in timed:
                totals[step.workload.key] += max(seconds, 1e-9)
        return totals

    def time_whole(self) -> dict[int, float]:
        """Return the time of one call from NumPy to NumPy, for each size by its number."""
        seconds = {}
        for number, (executor, inputs) in enumerate(self._runs):
            executor.run(inputs)  # the last assignment's weights are in the caches
            start = time.perf_counter()
            executor.run(inputs)
            seconds[number] = time.perf_counter() - start
        return seconds


def time_in_turns(
    assignments: Sequence[Assignment],
    measure: Callable[[Assignment], dict[Any, float]],
    seconds: float,
) -> list[Timings]:
    """Each turn starts with the next assignment, so that none gains from its place."""
    deadline = time.monotonic() + min(seconds, _SECONDS_EACH * len(assignments))
    timings: list[Timings] = [defaultdict(list) for _ in assignments]
    for turn in range(_MOST_TURNS):
        if turn >= _FEWEST_TURNS and time.monotonic() > deadline:
            break
        for place in range(len(assignments)):
            number = (turn + place) % len(assignments)
            for name, sample in measure(assignments[number]).items():
                timings[number][name].append(sample)
    return timings


def estimates(timings: Sequence[Timings]) -> list[dict[Any, float]]:
    """Return each assignment's seconds for each thing that was timed."""
    columns = {name: steadied([each[name] for each in timings]) for name in timings[0]}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def is_faster(new: Sequence[float], old: Sequence[float], margin: float, deviations: float) -> bool:
    """A sign test: whether it gained `margin` in more turns than chance gives one of two equals."""
    wins = sum(ours < theirs * (1 - margin) for ours, theirs in zip(new, old, strict=True))
    return wins >= (len(new) + deviations * math.sqrt(len(new))) / 2
