"""A user's function may allow only a tiny share of a space. This module finds those configs.

The function is watched as it reads knobs. Its answer holds for every config that agrees on the
knobs that it read, so one call can rule out, or count, a whole branch of the space.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import accumulate, islice
from random import Random
from typing import Any

from autotune.space import Config, Listing, Space, Split

Order = Callable[[str], Sequence[Any]]  # This gives a knob's values in the order to try them.

# These count calls of the function, each of which takes some microseconds.
_NEARBY_CALLS, _QUICK_CALLS, _MOST_CALLS = 2_000, 200_000, 3_000_000
_PLENTY = 5000  # Few searches use up so many configs, so the rest are drawn and not listed.
_SAMPLES, _DENSE = 1000, 0.05  # If this share is allowed, it is enough to sample and reject.


class RestrictedSpace(Space):
    """`size`, `at` and `index` still cover every combination, since logs hold those numbers."""

    def __init__(self, restrict: Callable[[Any], Any], /, **knobs: Split | Sequence[Any]) -> None:
        super().__init__(**knobs)
        self._restrict = restrict

    def allows(self, config: Config) -> bool:
        return bool(self._restrict(dict(config)))

    def count(self) -> tuple[int, bool]:
        walk = self._walk(self._values)
        found = sum(map(self._branch_size, _allowed(walk, _MOST_CALLS)))
        if _has_ended(walk):
            return found, True
        return max(found, round(self._allowed_share(_QUICK_CALLS) * self.size)), False

    @cached_property
    def listing(self) -> Listing:
        if self._allowed_share(_SAMPLES) >= _DENSE:
            return self
        walk = self._walk(self._values)
        branches = list(islice(_allowed(walk, _QUICK_CALLS), _PLENTY))
        if (upcoming := list(islice(walk, 1))) and self.allows(self._drawn(0)):
            return _Numbered(_QUICK_CALLS, self._drawn)
        branches += [*_allowed(iter(upcoming), 1), *_allowed(walk, _MOST_CALLS)]
        starts = [0, *accumulate(map(self._branch_size, branches))]

        def at(index: int) -> Config:
            place = bisect_right(starts, index) - 1
            return self._within(branches[place], index - starts[place])

        return _Numbered(starts[-1], at)

    def nearest(self, wanted: Mapping[str, Any]) -> Config:
        """Return an allowed config near `wanted`, or a forbidden one if none can be found."""
        if self.allows(start := super().nearest(wanted)):
            return start
        ordered = {name: self._nearest_first(name, value) for name, value in start.items()}
        branches = _allowed(self._walk(ordered.__getitem__), _NEARBY_CALLS)
        found = [start | branch for branch in branches] or islice(self.samples(), 64)
        return min(found, key=partial(self.distance, start), default=start)

    def neighbours(self, config: Config) -> Iterator[Config]:
        """Yield the allowed moves. A forbidden one is paired with a move that makes up for it."""
        seen = [config]
        for name, knob in self.knobs.items():
            for value in knob.steps(config[name]):
                if (moved := self._mended({**config, name: value}, name)) and moved not in seen:
                    seen.append(moved)
                    yield moved

    def samples(self) -> Iterator[Config]:
        """Yield allowed configs, which are all of them unless there are thousands."""
        size, random = self.listing.size, Random(0)
        draws = (random.randrange(size) for _ in range(_NEARBY_CALLS))
        indexes = range(size) if size <= 10 * _NEARBY_CALLS else draws
        return filter(self.allows, map(self.listing.at, indexes))

    def _mended(self, config: Config, moved: str) -> Config | None:
        probe = _Probe(self, lambda name: [config[name]])
        if probe.is_allowed(self._restrict):
            return config
        mends = (
            {**config, name: value}
            for name in probe.read
            if name != moved
            for value in self.knobs[name].steps(config[name])
        )
        return min(filter(self.allows, mends), key=partial(self.distance, config), default=None)

    def _walk(self, order: Order) -> Iterator[Config | None]:
        """Call the function once for each branch. Yield the knobs of an allowed one, else None."""
        probe, has_more = _Probe(self, order), True
        while has_more:
            yield dict(probe.read) if probe.is_allowed(self._restrict) else None
            has_more = probe.advance()

    def _drawn(self, seed: int) -> Config:
        """Return a random config that is probably allowed, from short walks in shuffled orders."""
        random = Random(seed)

        def shuffled(name: str) -> list[Any]:
            return random.sample(self._values(name), len(self._values(name)))

        tries = (branch for _ in range(20) for branch in _allowed(self._walk(shuffled), 200))
        return self.at(random.randrange(self.size)) | next(tries, {})

    def _allowed_share(self, samples: int) -> float:
        size, random = self.size, Random(0)
        return sum(self.allows(self.at(random.randrange(size))) for _ in range(samples)) / samples

    def _values(self, name: str) -> list[Any]:
        return self.knobs[name].values

    def _nearest_first(self, name: str, wanted: Any) -> list[Any]:
        return sorted(self._values(name), key=lambda each: self.knobs[name].distance(each, wanted))

    def _branch_size(self, branch: Config) -> int:
        return math.prod(len(self._values(name)) for name in self.knobs if name not in branch)

    def _within(self, branch: Config, index: int) -> Config:
        config = {}
        for name in self.knobs:
            values = [branch[name]] if name in branch else self._values(name)
            index, digit = divmod(index, len(values))
            config[name] = values[digit]
        return config


class _Numbered:
    def __init__(self, size: int, at: Callable[[int], Config]) -> None:
        self.size, self._at = size, at

    def at(self, index: int) -> Config:
        return self._at(index)


class _Probe(Mapping[str, Any]):
    """This stands in for a config, and gives a knob a value only when it is read."""

    def __init__(self, space: Space, order: Order) -> None:
        self._names, self._order = space.knobs, order
        self.read: Config = {}
        self._untried: list[tuple[str, Iterator[Any]]] = []

    def is_allowed(self, restrict: Callable[[Any], Any]) -> bool:
        try:
            return bool(restrict(self))
        except Exception:  # It may need a real dict. A true fault will be raised again.
            return bool(restrict(dict(self)))

    def advance(self) -> bool:
        """Step to the next branch, depth first. Return whether there is one."""
        while self._untried:
            name, values = self._untried[-1]
            for self.read[name] in values:
                return True
            del self.read[name], self._untried[-1]
        return False

    def __getitem__(self, name: str) -> Any:
        if name not in self.read:
            values = iter(self._order(name))
            self.read[name] = next(values)
            self._untried.append((name, values))
        return self.read[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _allowed(walk: Iterator[Config | None], calls: int) -> Iterator[Config]:
    return (branch for branch in islice(walk, calls) if branch is not None)


def _has_ended(walk: Iterator[Config | None]) -> bool:
    return not list(islice(walk, 1))
