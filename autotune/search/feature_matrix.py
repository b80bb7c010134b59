"""This module turns features into rows of numbers, and times into scores."""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from autotune.search.features import Features
from autotune.tensor import Array

_MOST_PAIRED = 10  # With more knobs than this, their pairs would swamp the other columns.
# A weight is how much a kind of column is expected to matter. The columns of that kind share it.
_WEIGHTS = {"knob": 1.8, "factor": 0.8, "pair": 0.8, "plan": 1.8, "template": 1.5}


class FeatureMatrix:
    """The columns of one search are the features that occur in a sample of its space."""

    def __init__(self, sample: Sequence[Features]) -> None:
        self.names = sorted({name for features in sample for name in features})
        # These stand in for features that a config lacks, such as other templates' knobs.
        met = {name: {each[name] for each in sample if name in each} for name in self.names}
        self._absent = {name: min(seen) if len(seen) > 1 else 0 for name, seen in met.items()}
        raw = self._raw(sample)
        sizes = [
            column
            for column, name in enumerate(self.names)
            if name.startswith("knob ") and len(np.unique(raw[:, column])) > 2
        ]
        pairs = list(itertools.combinations(sizes, 2)) if len(sizes) <= _MOST_PAIRED else []
        self._pairs = np.array(pairs, int).reshape(-1, 2).T
        rows = self.rows(sample)
        self._informative = _informative_columns(rows)
        self._centre = rows.mean(axis=0)[self._informative]
        self._range = np.ptp(rows, axis=0)[self._informative]
        all_kinds = [name.split()[0] for name in self.names] + ["pair"] * 2 * len(pairs)
        kinds = [all_kinds[column] for column in self._informative]
        counts = Counter(kinds)
        self.weights = np.array([_WEIGHTS.get(kind, 1) / max(counts[kind], 3) for kind in kinds])

    def rows(self, features: Sequence[Features]) -> Array:
        """Return the features, then the logarithms of each pair of knobs' product and ratio."""
        raw = self._raw(features)
        left, right = raw[:, self._pairs[0]], raw[:, self._pairs[1]]
        return np.hstack([raw, left + right, left - right])

    def scaled(self, rows: Array) -> Array:
        """Return the columns that `weights` describes, centred and scaled to a range of one."""
        return np.asarray((rows[:, self._informative] - self._centre) / self._range)

    def _raw(self, features: Sequence[Features]) -> Array:
        values = [list(map(each.get, self.names, self._absent.values())) for each in features]
        return np.array(values, np.float32).reshape(len(features), len(self.names))


def _informative_columns(rows: Array) -> list[int]:
    """Return the columns that vary and are not almost perfectly correlated with an earlier one."""
    varying = np.flatnonzero(np.ptp(rows, axis=0) > 1e-4)
    standard = (rows - rows.mean(axis=0))[:, varying] / rows.std(axis=0)[varying]
    is_alike = np.abs(standard.T @ standard) / len(rows) > 0.998
    return [int(column) for column in varying[~np.tril(is_alike, -1).any(axis=1)]]


def scores(seconds: Array) -> Array:
    """Turn the times of one workload into scores, from 0 for a failure to 1 for the fastest.

    A score mixes rank and speed. Ranks keep a few fast configs from flattening the rest.
    """
    ran = np.isfinite(seconds)
    if not ran.any():
        return np.zeros(len(seconds))
    seconds = np.maximum(seconds, 1e-12)
    rank = 1 - np.searchsorted(np.sort(seconds), seconds) / len(seconds)
    return np.asarray((ran * rank**2 + seconds.min() / seconds) / 2)


def subsample(values: Array, count: int) -> Array:
    """Return at most `count` indices. A third are the best, and the rest are spread by rank."""
    order = np.argsort(-values, kind="stable")
    if len(order) <= count:
        return order
    best = count // 3
    spread = np.linspace(best, len(order) - 1, count - best).astype(int)
    return np.concatenate([order[:best], order[spread]])
