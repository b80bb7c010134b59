"""Choosing trials with the cost model, from a small moving sample of a space of any size."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from random import Random

import numpy as np

from autotune.search.draws import in_turns, listed, neighbours
from autotune.search.landscape import Candidate, History, Landscape
from autotune.search.model import CostModel
from autotune.search.transfer import favourites
from autotune.tensor import Array

# Counts of configs, which set what a batch costs: planning one takes some 100 µs.
_FIRST_DRAWS, _DRAWS, _FAVOURITES = 500, 100, 48
_CLIMBS, _CLIMB_WIDTH, _CLIMB_PLANS = 3, 5, 100
_KEPT, _SHORTLIST, _MOST_ASSUMED = 600, 100, 128

_DARING, _STUCK_DARING, _LAST_DARING = 3.0, 7.0, 1.0
LAST_TRIALS = 8  # these descend, since no trials are left to use what exploring would teach


class Guide:
    def __init__(
        self,
        landscape: Landscape,
        history: Sequence[History],
        tried: Sequence[Candidate],
        random: Random,
    ) -> None:
        self._landscape, self._random = landscape, random
        self._draws = in_turns(listed(landscape, name, random) for name in landscape.spaces)
        # Where few draws are valid, neighbours show what the features range over.
        firsts = {each.template: each for each in reversed(tried)}.values()
        first = [
            *tried[:_FIRST_DRAWS],
            *islice(in_turns(map(self._neighbours, firsts)), _CLIMB_PLANS),
            *islice(self._draws, _FIRST_DRAWS),
            *islice(favourites(landscape, history), _FAVOURITES),
        ]
        sample = {each: known for each in first if (known := landscape.features(each)) is not None}
        self._model = CostModel(list(sample.values()), history)
        self._rows = dict(zip(sample, self._model.rows(list(sample.values())), strict=True))
        self._climbed: set[Candidate] = set()

    def choose(
        self, count: int, remaining: float, tried: Mapping[Candidate, float | None], is_stuck: bool
    ) -> list[Candidate]:
        """Up to `count` untried candidates. `tried` has None for those of unknown time."""
        self._admit(tried)
        seconds = {each: time for each, time in tried.items() if time is not None}
        self._model.fit(self._stack(seconds), np.array(list(seconds.values())))
        if in_flight := [each for each in tried if each not in seconds]:
            self._model.assume(self._stack(in_flight[-_MOST_ASSUMED:]))

        is_ending = remaining <= LAST_TRIALS
        daring = _LAST_DARING if is_ending else _STUCK_DARING if is_stuck else _DARING
        ranked = sorted(seconds, key=seconds.__getitem__)
        overdue = None if is_ending else self._overdue(tried)
        leaders = [ranked[0], *islice((each for each in ranked if each.template == overdue), 1)]
        around = self._admit(chain(*map(self._neighbours, leaders)), 2 * _CLIMB_PLANS)
        promising = self._survey(ranked, tried, daring)

        # Each trial of the batch has a list to choose from; one whose list is empty takes any.
        lists = [[each for each in promising if each.template == overdue]] if overdue else []
        descent = [each for each in around if each.template == ranked[0].template]
        lists += [promising, descent] if is_ending else [promising, promising, promising, descent]
        chosen: list[Candidate] = []
        for turn in range(count):
            for choices in (lists[turn % len(lists)], promising):
                if free := [each for each in choices if each not in tried and each not in chosen]:
                    rows = self._stack(free[:_SHORTLIST])
                    place = int(self._model.promise(rows, daring).argmax())
                    self._model.assume(rows[place : place + 1])
                    chosen.append(free[place])
                    break
        self._rows = {each: self._rows[each] for each in chain(tried, around, promising[:_KEPT])}
        return chosen

    def _survey(
        self, ranked: list[Candidate], tried: Mapping[Candidate, object], daring: float
    ) -> list[Candidate]:
        """Widen the sample and climb the model from its peaks. The most promising come first."""
        self._admit(chain(islice(self._draws, _DRAWS), self._crosses(ranked[:8])))
        promise: dict[Candidate, float] = {}
        for climb in range(_CLIMBS + 1):
            if new := [each for each in self._rows if each not in promise and each not in tried]:
                values = self._model.promise(self._stack(new), daring)
                promise.update(zip(new, values.tolist(), strict=True))
            order = sorted(promise, key=promise.__getitem__, reverse=True)
            if climb < _CLIMBS:
                peaks = list(islice((c for c in order if c not in self._climbed), _CLIMB_WIDTH))
                self._climbed.update(peaks)
                self._admit(in_turns(map(self._neighbours, peaks)), _CLIMB_PLANS)
        return order

    def _overdue(self, tried: Mapping[Candidate, float | None]) -> str | None:
        """The template furthest short of its share, which grows with how near the best it is."""
        counts = Counter(each.template for each in tried)
        fastest = dict.fromkeys(self._landscape.spaces, math.inf)
        for each, seconds in tried.items():
            fastest[each.template] = min(fastest[each.template], seconds or math.inf)
        best = min(fastest.values())
        lack = {
            name: 1 + (best / seconds or 0.5) * (2 + len(tried) / 10) - counts[name]
            for name, seconds in fastest.items()
            if seconds > best and counts[name] < self._landscape.listing(name).size
        }
        return max((name for name in lack if lack[name] > 0), key=lack.__getitem__, default=None)

    def _crosses(self, parents: list[Candidate]) -> Iterable[Candidate]:
        """Mixtures of good configs, which reach what constraints bar to single moves."""
        for _ in range(_DRAWS // 2):
            one, other = self._random.choices(parents, k=2)
            if one.template == other.template:
                knobs = self._landscape.spaces[one.template].knobs
                config = {name: self._random.choice((one, other)).config[name] for name in knobs}
                yield Candidate(one.template, config)

    def _neighbours(self, centre: Candidate) -> list[Candidate]:
        return neighbours(self._landscape, centre, self._random)

    def _admit(self, candidates: Iterable[Candidate], plans: int | None = None) -> list[Candidate]:
        """Add the valid ones to the sample and return them, planning at most `plans`."""
        offered = dict.fromkeys(candidates)
        new = islice((each for each in offered if each not in self._rows), plans)
        found = {c: known for c in new if (known := self._landscape.features(c)) is not None}
        if found:
            self._rows.update(zip(found, self._model.rows(list(found.values())), strict=True))
        return [each for each in offered if each in self._rows]

    def _stack(self, candidates: Iterable[Candidate]) -> Array:
        return np.array([self._rows[each] for each in candidates])
