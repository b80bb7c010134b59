"""The search: which configs to try next, given the times of those tried so far."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, islice
from random import Random

from threadpoolctl import ThreadpoolController

from autotune.errors import unknown
from autotune.search.draws import in_turns, listed, neighbours, valid
from autotune.search.guide import Guide
from autotune.search.landscape import Candidate, History, Landscape
from autotune.search.transfer import favourites

TUNERS = ("xgb", "random", "grid")
BATCH = 4  # trials between two fits of the model

_thread_pools = cache(ThreadpoolController)


class Search:
    """Proposes `starts`, then the best of `history`, then what the cost model finds promising.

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
        self._guide: Guide | None = None

        starts = list(valid(landscape, starts))
        order = None if tuner == "grid" else self._random
        streams = [valid(landscape, listed(landscape, name, order)) for name in landscape.spaces]
        if self._learns and starts:
            # Until there is a model, a good start's neighbour is a better bet than a draw.
            near = valid(landscape, neighbours(landscape, starts[0], self._random))
            streams.insert(0, islice(near, BATCH))
        self._unguided = in_turns(streams)
        inherited = islice(favourites(landscape, history), 4 * BATCH if self._learns else 0)
        self._opening = chain(starts, list(dict.fromkeys(valid(landscape, inherited)))[:BATCH])

    def observe(self, candidate: Candidate, seconds: float) -> None:
        """Learn a time, or `math.inf` for a failure. It replaces any earlier one."""
        if candidate in self._tried or self._landscape.features(candidate) is not None:
            self._tried[candidate] = seconds

    def propose(self, count: int, remaining: int | None = None) -> list[Candidate]:
        """Valid candidates that are new, fewer than `count` only when no more can be found.

        `remaining` is the number of trials left, these included, if that is known.
        """
        batch = self._take(self._opening, count)
        times = [seconds for seconds in self._tried.values() if seconds is not None]
        if self._learns and len(batch) < count and len(times) >= BATCH and min(times) < math.inf:
            batch += self._take(self._guided(count - len(batch), remaining), count - len(batch))
        return batch + self._take(self._unguided, count - len(batch))

    def _guided(self, count: int, remaining: int | None) -> Iterator[Candidate]:
        # The matrices are small, and idle BLAS threads spin on cores that may be timing a kernel.
        with _thread_pools().limit(limits=1, user_api="blas"):
            self._guide = self._guide or Guide(
                self._landscape, self._history, list(self._tried), self._random
            )
            return iter(self._guide.choose(count, remaining or math.inf, self._tried))

    def _take(self, stream: Iterator[Candidate], count: int) -> list[Candidate]:
        taken: list[Candidate] = []
        while len(taken) < count and (candidate := next(stream, None)):
            if candidate not in self._tried:
                self._tried[candidate] = None
                taken.append(candidate)
        return taken
