"""The tuner chooses which configs to try next, given the times of those tried so far."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, islice
from random import Random

from threadpoolctl import ThreadpoolController

from autotune.errors import unknown
from autotune.search import restart
from autotune.search.model_optimizer import ModelOptimizer
from autotune.search.sampling import enumerate_configs, neighbours, round_robin, valid
from autotune.search.search_space import Candidate, History, SearchSpace
from autotune.search.transfer import warm_start_candidates

TUNERS = ("xgb", "random", "grid")
BATCH = 4  # The model is fitted again after this many trials.

_thread_pools = cache(ThreadpoolController)


class Tuner:
    """The tuner proposes `starts`, then the best of `history`, then the model optimizer's picks.

    If it stalls, it may start afresh without the history, as `restart` describes. After `starts`,
    the strategies "random" and "grid" ignore all times and history.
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
        self._optimizers: dict[bool, ModelOptimizer] = {}  # The fresh search's has the key True.
        self._hidden: set[Candidate] = set()  # A fresh search is not shown these trials' times.
        self._may_restart = bool(history)

        self._starts = starts = list(valid(search_space, starts))
        order = None if strategy == "grid" else self._random
        streams = [
            valid(search_space, enumerate_configs(search_space, name, order))
            for name in search_space.spaces
        ]
        if self._learns and starts:
            # Until there is a model, a good start's neighbour is a better bet than a random sample.
            near = valid(search_space, neighbours(search_space, starts[0], self._random))
            streams.insert(0, islice(near, BATCH))
        self._model_free = round_robin(streams)
        transferred = islice(
            warm_start_candidates(search_space, history), 4 * BATCH if self._learns else 0
        )
        self._warm_starts = list(dict.fromkeys(valid(search_space, transferred)))[:BATCH]
        self._initial = chain(starts, self._warm_starts)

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
            self._reconsider_history(remaining)
            batch += self._take(
                self._model_based(count - len(batch), remaining), count - len(batch)
            )
        return batch + self._take(self._model_free, count - len(batch))

    def _reconsider_history(self, remaining: int | None) -> None:
        if self._may_restart and restart.is_due(self._tried, self._warm_starts, remaining):
            self._may_restart, self._hidden = False, self._tried.keys() - self._starts
        elif self._hidden and restart.has_lost(self._tried, self._hidden, remaining):
            self._hidden = set()

    def _model_based(self, count: int, remaining: int | None) -> Iterator[Candidate]:
        """Return the model's picks, or none if there are too few times to fit a model to."""
        shown = {**self._tried, **dict.fromkeys(self._hidden)}
        times = [seconds for seconds in shown.values() if seconds is not None]
        if len(times) < BATCH or min(times) == math.inf:
            return iter(())
        is_fresh = bool(self._hidden)
        # The matrices are small, and idle BLAS threads spin on cores that may be timing a kernel.
        with _thread_pools().limit(limits=1, user_api="blas"):
            if is_fresh not in self._optimizers:
                history = () if is_fresh else self._history
                self._optimizers[is_fresh] = ModelOptimizer(
                    self._search_space, history, list(shown), self._random
                )
            optimizer = self._optimizers[is_fresh]
            is_stuck = restart.is_stuck(self._tried, self._hidden)
            return iter(optimizer.choose(count, remaining or math.inf, shown, is_stuck))

    def _take(self, stream: Iterator[Candidate], count: int) -> list[Candidate]:
        taken: list[Candidate] = []
        while len(taken) < count and (candidate := next(stream, None)):
            if candidate not in self._tried:
                self._tried[candidate] = None
                taken.append(candidate)
        return taken
