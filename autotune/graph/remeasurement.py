"""This module times configs against each other inside a running network."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from autotune.devices.device import wall_time
from autotune.measure.turns import paired_medians, time_in_turns
from autotune.runtime.executor import Executor
from autotune.search.search_space import Candidate
from autotune.tensor import Array

Timings = dict[Any, list[float]]  # Each thing that was timed has a sample from each turn.

_FEWEST_TURNS, _MOST_TURNS = 5, 40
_SECONDS_EACH = 4  # An assignment gets this long, so a slower network gets fewer turns.


class Assignment:
    """An assignment is a model, at each of its sizes, with one config for each workload's key."""

    def __init__(self, executors: list[Executor]) -> None:
        steps = [step for executor in executors for step in executor.schedule.steps]
        self.steps = {step.workload.key: step for step in steps}
        self.counts = Counter(step.workload.key for step in steps)
        self.candidates = {key: Candidate(s.template, s.config) for key, s in self.steps.items()}
        self.executors = executors
        for executor in executors:  # Random inputs may make an index that no real input would.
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
            executor.run(inputs)  # The caches still hold the previous assignment's weights.
            seconds[number] = wall_time(partial(executor.run, inputs), 1)
        return seconds


def time_assignments(
    assignments: Sequence[Assignment],
    measure: Callable[[Assignment], dict[Any, float]],
    seconds: float,
) -> list[Timings]:
    """Time the assignments in turns for about `seconds`, and return the timings of each."""
    deadline = time.monotonic() + min(seconds, _SECONDS_EACH * len(assignments))

    def is_done(samples: list[list[dict[Any, float]]]) -> bool:
        return len(samples[0]) >= _FEWEST_TURNS and time.monotonic() > deadline

    samples = time_in_turns(assignments, measure, _MOST_TURNS, is_done)
    return [{name: [turn[name] for turn in turns] for name in turns[0]} for turns in samples]


def estimates(timings: Sequence[Timings]) -> list[dict[Any, float]]:
    """Return each assignment's seconds for each thing that was timed."""
    columns = {name: paired_medians([each[name] for each in timings]) for name in timings[0]}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def totals(timings: Timings) -> list[float]:
    """Return the seconds of each turn, over all that was timed."""
    return [sum(turn) for turn in zip(*timings.values(), strict=True)]
