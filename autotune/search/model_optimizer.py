"""The optimizer maximises the cost model's expected improvement over a changing sample."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from random import Random
from statistics import median

import numpy as np

from autotune.search.cost_model import CostModel
from autotune.search.features import Features
from autotune.search.sampling import enumerate_configs, neighbours, round_robin, valid
from autotune.search.search_space import Candidate, SearchSpace
from autotune.search.transfer import Transfer
from autotune.tensor import Array

# These counts of configs set the cost of a batch. Planning one config takes about 100 µs.
_FIRST_SAMPLES, _LEAST_SAMPLES, _SAMPLES = 500, 4, 100
_CLIMBS, _CLIMB_WIDTH, _CLIMB_PLANS = 3, 5, 100
_KEPT, _SHORTLIST, _MOST_PENDING = 600, 200, 128

# Exploration multiplies the model's standard deviation. Each trial of a batch has its own.
_EXPLORATION = (0.7, 1.1, 1.6, 2.4)
_LAST_TRIALS = 8  # These come too late for a template that trails to catch up.
_GAIN = 1.03  # A smaller speed-up does not count as progress.
_PATIENCE = 20  # Exploration rises to double over this many trials without progress.
_APART = 1 / 3  # Warm starts differ in this share of the knobs, since one bad value can spoil all.


class ModelOptimizer:
    def __init__(
        self,
        search_space: SearchSpace,
        transfer: Transfer,
        tried: Sequence[Candidate],
        random: Random,
    ) -> None:
        self._search_space, self._transfer, self._random = search_space, transfer, random
        self._samples = round_robin(
            enumerate_configs(search_space, name, random) for name in search_space.spaces
        )
        # Where few samples are valid, neighbours show what the features range over.
        firsts = {each.template: each for each in reversed(tried)}.values()
        first = [
            *tried[:_FIRST_SAMPLES],
            *islice(round_robin(map(self._neighbours, firsts)), _CLIMB_PLANS),
            *islice(self._samples, _FIRST_SAMPLES),
            *transfer.candidates,
        ]
        sample = self._described(first)
        # The model has a column only for what varies in this sample, so one config would blind it.
        lacking = max(_LEAST_SAMPLES - len(sample), 0)
        sample |= self._described(islice(valid(search_space, self._samples), lacking))
        self._model = CostModel(list(sample.values()), transfer)
        self._rows = dict(zip(sample, self._model.rows(sample), strict=True))
        self._climbed: set[Candidate] = set()

    def warm_starts(self, count: int) -> list[Candidate]:
        """Return configs that the histories agree on, and that are unlike each other."""
        offered = self._transfer.candidates
        consensus = self._model.consensus(self._stack(offered))
        ranked = [offered[place] for place in np.argsort(-consensus, kind="stable")]
        chosen: list[Candidate] = []
        for each in ranked:
            if len(chosen) < count and all(self._are_apart(each, other) for other in chosen):
                chosen.append(each)
        return list(dict.fromkeys(chosen + ranked))[:count]

    def _are_apart(self, one: Candidate, other: Candidate) -> bool:
        if one.template != other.template:
            return True
        knobs = self._search_space.spaces[one.template].knobs
        free = [name for name, knob in knobs.items() if len(knob.values) > 1]
        return sum(one.config[name] != other.config[name] for name in free) >= _APART * len(free)

    def choose(
        self, count: int, remaining: float, tried: Mapping[Candidate, float | None]
    ) -> list[Candidate]:
        """Return up to `count` untried candidates. In `tried`, None stands for an unknown time."""
        self._add_to_sample(tried)
        seconds = {each: time for each, time in tried.items() if time is not None}
        self._model.fit(self._stack(seconds), np.array(list(seconds.values())))
        if in_flight := [each for each in tried if each not in seconds]:
            self._model.assume(self._stack(in_flight[-_MOST_PENDING:]))

        explorations = _explorations(list(seconds.values()))
        ranked = sorted(seconds, key=seconds.__getitem__)
        undersampled = None if remaining <= _LAST_TRIALS else self._undersampled(tried)
        leaders = [
            ranked[0],
            *islice((each for each in ranked if each.template == undersampled), 1),
        ]
        around = self._add_to_sample(chain(*map(self._neighbours, leaders)), 2 * _CLIMB_PLANS)
        promising = self._hill_climb(ranked, tried, median(explorations))

        chosen: list[Candidate] = []
        for turn in range(count):
            free = [each for each in promising if each not in chosen]
            if turn % len(_EXPLORATION) == 0:
                free = [each for each in free if each.template == undersampled] or free
            if not free:
                break
            rows = self._stack(free[:_SHORTLIST])
            exploration = explorations[(len(tried) + turn) % len(explorations)]
            place = int(self._model.expected_improvement(rows, exploration).argmax())
            self._model.assume(rows[place : place + 1])
            chosen.append(free[place])
        self._rows = {each: self._rows[each] for each in chain(tried, around, promising[:_KEPT])}
        return chosen

    def _hill_climb(
        self, ranked: list[Candidate], tried: Mapping[Candidate, object], exploration: float
    ) -> list[Candidate]:
        """Widen the sample and climb from its peaks. Return it with the most promising first."""
        self._add_to_sample(chain(islice(self._samples, _SAMPLES), self._crossovers(ranked[:8])))
        gains: dict[Candidate, float] = {}
        for climb in range(_CLIMBS + 1):
            if new := [each for each in self._rows if each not in gains and each not in tried]:
                values = self._model.expected_improvement(self._stack(new), exploration)
                gains.update(zip(new, values.tolist(), strict=True))
            order = sorted(gains, key=gains.__getitem__, reverse=True)
            if climb < _CLIMBS:
                peaks = list(islice((c for c in order if c not in self._climbed), _CLIMB_WIDTH))
                self._climbed.update(peaks)
                self._add_to_sample(round_robin(map(self._neighbours, peaks)), _CLIMB_PLANS)
        return order

    def _undersampled(self, tried: Mapping[Candidate, float | None]) -> str | None:
        """Return the template that most lacks trials. The faster one is, the more it deserves."""
        counts = Counter(each.template for each in tried)
        fastest = dict.fromkeys(self._search_space.spaces, math.inf)
        for each, seconds in tried.items():
            fastest[each.template] = min(fastest[each.template], seconds or math.inf)
        best = min(fastest.values())
        deficit = {
            name: 1 + (best / seconds or 0.5) * (2 + len(tried) / 10) - counts[name]
            for name, seconds in fastest.items()
            if seconds > best and counts[name] < self._search_space.listing(name).size
        }
        return max(
            (name for name in deficit if deficit[name] > 0), key=deficit.__getitem__, default=None
        )

    def _crossovers(self, parents: list[Candidate]) -> Iterable[Candidate]:
        """Yield mixtures of good configs. They reach valid configs that single moves cannot."""
        for _ in range(_SAMPLES // 2):
            one, other = self._random.choices(parents, k=2)
            if one.template == other.template:
                knobs = self._search_space.spaces[one.template].knobs
                config = {name: self._random.choice((one, other)).config[name] for name in knobs}
                yield Candidate(one.template, config)

    def _neighbours(self, centre: Candidate) -> list[Candidate]:
        return neighbours(self._search_space, centre, self._random)

    def _add_to_sample(
        self, candidates: Iterable[Candidate], plans: int | None = None
    ) -> list[Candidate]:
        """Add the valid candidates to the sample and return them. At most `plans` are planned."""
        offered = dict.fromkeys(candidates)
        new = islice((each for each in offered if each not in self._rows), plans)
        if found := self._described(new):
            self._rows.update(zip(found, self._model.rows(found), strict=True))
        return [each for each in offered if each in self._rows]

    def _described(self, candidates: Iterable[Candidate]) -> dict[Candidate, Features]:
        """Return the features of the candidates that are valid."""
        features = self._search_space.features
        return {each: known for each in candidates if (known := features(each)) is not None}

    def _stack(self, candidates: Iterable[Candidate]) -> Array:
        return np.array([self._rows[each] for each in candidates])


def _explorations(seconds: list[float]) -> list[float]:
    """Return the exploration of each trial of a batch. It grows while the search stalls."""
    good_enough = _GAIN * min(seconds)
    stalled = len(seconds) - 1 - next(n for n, each in enumerate(seconds) if each <= good_enough)
    return [each * (1 + min(stalled / _PATIENCE, 1)) for each in _EXPLORATION]
