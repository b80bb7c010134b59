"""The tuner chooses which configs to try next, given the times of those tried so far."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache, cached_property
from itertools import chain, islice
from random import Random

from threadpoolctl import ThreadpoolController

from autotune.errors import unknown
from autotune.search.model_optimizer import ModelOptimizer
from autotune.search.sampling import (
    enumerate_configs,
    neighbours,
    powers_of_two_first,
    round_robin,
    valid,
)
from autotune.search.search_space import Candidate, History, SearchSpace
from autotune.search.transfer import Transfer

TUNERS = ("xgb", "random", "grid")
BATCH = 4  # The model is fitted again after this many trials.

_thread_pools = cache(ThreadpoolController)


class Tuner:
    """The tuner proposes `starts`, then the best of `history`, then the model optimizer's picks.

    After `starts`, the strategies "random" and "grid" ignore all times and history.
    """

    def __init__(
        self,
        search_space: SearchSpace,
        *,
        strategy: str = "xgb",
        seed: int = 0,
        starts: Sequence[Candidate] = (),
        history: Sequence[History] = (),
    ) -> None:
        if strategy not in TUNERS:
            raise unknown("tuner", strategy, TUNERS)
        self._search_space, self._history, self._random = search_space, history, Random(seed)
        self._learns = strategy == "xgb"
        self._tried: dict[Candidate, float | None] = {}  # A candidate in flight has None.

        self._starts = starts = list(valid(search_space, starts))
        order = None if strategy == "grid" else self._random
        streams = [enumerate_configs(search_space, name, order) for name in search_space.spaces]
        if self._learns:
            streams = list(map(powers_of_two_first, streams))
        streams = [valid(search_space, stream) for stream in streams]
        if self._learns and starts:
            # Until there is a model, a good start's neighbour is a better bet than a random sample.
            near = valid(search_space, neighbours(search_space, starts[0], self._random))
            streams.insert(0, islice(near, BATCH))
        self._model_free = round_robin(streams)
        self._initial = chain(starts, self._warm_starts())

    def observe(self, candidate: Candidate, seconds: float) -> None:
        """Learn a candidate's time, or `math.inf` for a failure. It replaces any earlier time."""
        if candidate in self._tried or self._search_space.features(candidate) is not None:
            self._tried[candidate] = seconds

    def propose(self, count: int, remaining: int | None = None) -> list[Candidate]:
        """Return `count` new valid candidates, or fewer if no more can be found.

        `remaining` is the number of trials left, these included, if that is known.
        """
        batch = self._take(self._initial, count)
        if self._learns and len(batch) < count:
            batch += self._take(
                self._model_based(count - len(batch), remaining), count - len(batch)
            )
        return batch + self._take(self._model_free, count - len(batch))

    @cached_property
    def _transfer(self) -> Transfer:
        return Transfer(self._search_space, self._history)

    @cached_property
    def _optimizer(self) -> ModelOptimizer:
        known = [*self._starts, *self._tried]
        return ModelOptimizer(self._search_space, self._transfer, known, self._random)

    def _warm_starts(self) -> Iterator[Candidate]:
        """Yield the history's picks. The history is not read until the starts are used up."""
        if self._learns and self._transfer.candidates:
            with _one_thread():
                picks = self._optimizer.warm_starts(BATCH)
            yield from picks

    def _model_based(self, count: int, remaining: int | None) -> Iterator[Candidate]:
        """Return the model's picks, or none if there are too few times to fit a model to."""
        times = [seconds for seconds in self._tried.values() if seconds is not None]
        if len(times) < BATCH or min(times) == math.inf:
            return iter(())
        with _one_thread():
            return iter(self._optimizer.choose(count, remaining or math.inf, self._tried))

    def _take(self, stream: Iterator[Candidate], count: int) -> list[Candidate]:
        taken: list[Candidate] = []
        while len(taken) < count and (candidate := next(stream, None)):
            if candidate not in self._tried:
                self._tried[candidate] = None
                taken.append(candidate)
        return taken


def _one_thread() -> AbstractContextManager[object]:
    """The matrices are small, and idle BLAS threads spin on cores that may be timing a kernel."""
    limit: AbstractContextManager[object] = _thread_pools().limit(limits=1, user_api="blas")
    return limit
