"""The search: which configs to try next, given the times of those tried so far."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, islice
from random import Random

from threadpoolctl import ThreadpoolController

from autotune.errors import unknown
from autotune.search import restart
from autotune.search.draws import in_turns, listed, neighbours, valid
from autotune.search.guide import Guide
from autotune.search.landscape import Candidate, History, Landscape
from autotune.search.transfer import favourites

TUNERS = ("xgb", "random", "grid")
BATCH = 4  # trials between two fits of the model

_thread_pools = cache(ThreadpoolController)


class Search:
    """Proposes `starts`, then the best of `history`, then what the cost model finds promising.

    Should it stall, it may start afresh without the history: see `restart`.
    The tuners "random" and "grid" follow `starts` with no regard to times or history.
    """

    def __init__(
        self,
        landscape: Landscape,
        *,
        tuner: str = "xgb",
        seed: int = 0,
        starts: Sequence[Candidate] = (),
        history: Sequence[History] = (),
    ) -> None:
        if tuner not in TUNERS:
            raise unknown("tuner", tuner, TUNERS)
        self._landscape, self._history, self._random = landscape, history, Random(seed)
        self._learns = tuner == "xgb"
        self._tried: dict[Candidate, float | None] = {}  # None while it is being measured
        self._guides: dict[bool, Guide] = {}  # by whether it is that of a fresh search
        self._hidden: set[Candidate] = set()  # trials whose times a fresh search is not shown
        self._may_restart = bool(history)

        self._starts = starts = list(valid(landscape, starts))
        order = None if tuner == "grid" else self._random
        streams = [valid(landscape, listed(landscape, name, order)) for name in landscape.spaces]
        if self._learns and starts:
            # Until there is a model, a good start's neighbour is a better bet than a draw.
            near = valid(landscape, neighbours(landscape, starts[0], self._random))
            streams.insert(0, islice(near, BATCH))
        self._unguided = in_turns(streams)
        inherited = islice(favourites(landscape, history), 4 * BATCH if self._learns else 0)
        self._inherited = list(dict.fromkeys(valid(landscape, inherited)))[:BATCH]
        self._opening = chain(starts, self._inherited)

    def observe(self, candidate: Candidate, seconds: float) -> None:
        """Learn a time, or `math.inf` for a failure. It replaces any earlier one."""
        if candidate in self._tried or self._landscape.features(candidate) is not None:
            self._tried[candidate] = seconds

    def propose(self, count: int, remaining: int | None = None) -> list[Candidate]:
        """Valid candidates that are new, fewer than `count` only when no more can be found.

        `remaining` is the number of trials left, these included, if that is known.
        """
        batch = self._take(self._opening, count)
        if self._learns and len(batch) < count:
            self._reconsider_history(remaining)
            batch += self._take(self._guided(count - len(batch), remaining), count - len(batch))
        return batch + self._take(self._unguided, count - len(batch))

    def _reconsider_history(self, remaining: int | None) -> None:
        if self._may_restart and restart.is_due(self._tried, self._inherited, remaining):
            self._may_restart, self._hidden = False, self._tried.keys() - self._starts
        elif self._hidden and restart.has_lost(self._tried, self._hidden, remaining):
            self._hidden = set()

    def _guided(self, count: int, remaining: int | None) -> Iterator[Candidate]:
        """Nothing, until there are times enough to fit a model to."""
        shown = {**self._tried, **dict.fromkeys(self._hidden)}
        times = [seconds for seconds in shown.values() if seconds is not None]
        if len(times) < BATCH or min(times) == math.inf:
            return iter(())
        is_fresh = bool(self._hidden)
        # The matrices are small, and idle BLAS threads spin on cores that may be timing a kernel.
        with _thread_pools().limit(limits=1, user_api="blas"):
            if is_fresh not in self._guides:
                history = () if is_fresh else self._history
                self._guides[is_fresh] = Guide(self._landscape, history, list(shown), self._random)
            guide = self._guides[is_fresh]
            is_stuck = restart.is_stuck(self._tried, self._hidden)
            return iter(guide.choose(count, remaining or math.inf, shown, is_stuck))

    def _take(self, stream: Iterator[Candidate], count: int) -> list[Candidate]:
        taken: list[Candidate] = []
        while len(taken) < count and (candidate := next(stream, None)):
            if candidate not in self._tried:
                self._tried[candidate] = None
                taken.append(candidate)
        return taken
