"""The search: which configs to try next, given the times of those tried so far."""

import itertools
from collections.abc import Iterator, Sequence
from random import Random

from autotune.errors import unknown
from autotune.search.landscape import Candidate, History, Landscape

TUNERS = ("xgb", "random", "grid")
BATCH = 4  # trials between two fits of the model


class Search:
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
        self._landscape, self._random = landscape, Random(seed)
        self._seconds: dict[Candidate, float] = {}
        self._taken: set[Candidate] = set()
        self._stream = itertools.chain(starts, self._draws())

    def observe(self, candidate: Candidate, seconds: float) -> None:
        self._seconds[candidate] = seconds
        self._taken.add(candidate)

    def propose(self, count: int, remaining: int | None = None) -> list[Candidate]:
        batch: list[Candidate] = []
        while len(batch) < count and (candidate := next(self._stream, None)):
            if candidate not in self._taken and self._landscape.features(candidate) is not None:
                self._taken.add(candidate)
                batch.append(candidate)
        return batch

    def _draws(self) -> Iterator[Candidate]:
        for _ in range(100_000):
            for name, space in self._landscape.spaces.items():
                yield Candidate(name, space.sample(self._random))
