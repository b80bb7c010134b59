"""This module turns features into rows of numbers, and times into scores."""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from autotune.search.features import Features
from autotune.tensor import Array

_MOST_PAIRED = 10  # With more knobs than this, their pairs would swamp the other columns.
_MOST_LEVELS = 32  # A knob with more values than this gets no column for each.
# A weight is how much a kind of column is expected to matter. The columns of that kind share it.
_WEIGHTS = {"knob": 1.8, "factor": 1.6, "pair": 0.5, "product": 0.4, "plan": 1.8, "template": 1.5}
_LEVELS_WEIGHT = 0.35


class FeatureMatrix:
    """The columns of one search come from the features that occur in a sample of its space.

    They are the features, the products and ratios of knobs, and an indicator for each value of a
    knob. The indicators let one value be good or bad whatever its neighbours are.
    """

    def __init__(self, sample: Sequence[Features]) -> None:
        self.names = sorted({name for features in sample for name in features})
        raw = self.raw(sample)
        self.values = [np.unique(column[~np.isnan(column)]) for column in raw.T]
        # These stand in for features that a config lacks, such as other templates' knobs.
        self._absent = np.array([seen[0] if len(seen) > 1 else 0 for seen in self.values])
        self.sizes = [column for column in self.named("knob ") if len(self.values[column]) > 2]
        self._paired = self.sizes if len(self.sizes) <= _MOST_PAIRED else []
        self._pairs = np.array(list(itertools.combinations(self._paired, 2)), int).reshape(-1, 2).T
        few = [column for column in self.sizes if len(self.values[column]) <= _MOST_LEVELS]
        self._level_columns = [column for column in few for _ in self.values[column]]
        self._levels = np.array([value for column in few for value in self.values[column]])

        wide = self._widened(raw)
        kinds = [name.split()[0] for name in self.names] + ["pair"] * self._pairs.size + ["product"]
        # Knobs go first, so that it is their copies which are dropped.
        order = np.argsort([kind != "knob" for kind in kinds], kind="stable")
        self._informative = order[_informative_columns(wide[:, order])]
        self._centre = wide.mean(axis=0)[self._informative]
        self._range = np.ptp(wide, axis=0)[self._informative]
        kinds = [kinds[column] for column in self._informative]
        counts = Counter(kinds)
        weights = [_WEIGHTS.get(kind, 1) / max(counts[kind], 3) for kind in kinds]
        self.weights = np.array(weights + [0] * len(self._levels))
        level_weights = [_LEVELS_WEIGHT / max(len(few), 3)] * len(self._levels)
        self.linear_weights = np.array(weights + level_weights)

    def named(self, prefix: str) -> list[int]:
        """Return the columns of `raw` whose names start with `prefix`."""
        return [column for column, name in enumerate(self.names) if name.startswith(prefix)]

    def raw(self, features: Sequence[Features]) -> Array:
        """Return a column for each of `names`, with NaN where a config lacks that feature."""
        values = [list(map(each.get, self.names, itertools.repeat(np.nan))) for each in features]
        return np.array(values, float).reshape(len(features), len(self.names))

    def points(self, raw: Array) -> Array:
        """Return the columns that the weights describe, each with a range of about one."""
        scaled = (self._widened(raw)[:, self._informative] - self._centre) / self._range
        return np.hstack([scaled, raw[:, self._level_columns] == self._levels])

    def _widened(self, raw: Array) -> Array:
        """Add products and ratios, which are sums and differences since knobs are logarithms."""
        raw = np.where(np.isnan(raw), self._absent, raw)
        left, right = raw[:, self._pairs[0]], raw[:, self._pairs[1]]
        return np.column_stack([raw, left + right, left - right, raw[:, self._paired].sum(axis=1)])


def _informative_columns(rows: Array) -> list[int]:
    """Return the columns that vary and are not almost perfectly correlated with an earlier one."""
    varying = np.flatnonzero(np.ptp(rows, axis=0) > 1e-4)
    standard = (rows - rows.mean(axis=0))[:, varying] / rows.std(axis=0)[varying]
    is_alike = np.abs(standard.T @ standard) / len(rows) > 0.998
    return [int(column) for column in varying[~np.tril(is_alike, -1).any(axis=1)]]


def scores(seconds: Array, ordered: Array) -> Array:
    """Score times from 0 for a failure to 1 for the fastest of `ordered`, a workload's times.

    A score mixes rank and speed. Ranks keep a few fast configs from flattening the rest.
    """
    rank = 1 - np.searchsorted(ordered, seconds) / len(ordered)
    speed = max(ordered[0], 1e-12) / np.maximum(seconds, 1e-12)
    return np.asarray((np.isfinite(seconds) * rank**2 + speed) / 2)


def subsample(values: Array, count: int) -> Array:
    """Return at most `count` indices. A third are the best, and the rest are spread by rank."""
    order = np.argsort(-values, kind="stable")
    if len(order) <= count:
        return order
    best = count // 3
    spread = np.linspace(best, len(order) - 1, count - best).astype(int)
    return np.concatenate([order[:best], order[spread]])
