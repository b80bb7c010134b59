"""The cost model: how good a config is likely to be, and how far off that may be."""

from collections.abc import Sequence

import numpy as np

from autotune.search.features import STRAY, Features
from autotune.search.gaussian import GaussianProcess
from autotune.search.landscape import History
from autotune.search.table import Table, scores, thinned
from autotune.search.transfer import advisers
from autotune.search.trees import boosted
from autotune.tensor import Array

_MOST_TRIALS = 256  # in one fit, which keeps it quick however long the run
_TREES_SHARE = 0.4

# Hunches, in standard deviations of the scores. Trials correct them.
_ODD_KNOB = -0.2  # for each knob that is no power of two
_ADVICE = 12.0  # for a config that is the best of every history, over one that is the worst
_STRAY = -2.0  # for a config far from what its template prefers
_HALF_LIFE = 8  # trials in which the last two halve, so that they cannot trap the search


class CostModel:
    """XGBoost and a Gaussian process, averaged. What the histories predict is among their inputs,
    so advice keeps as much weight as the trials bear out.
    """

    def __init__(self, sample: Sequence[Features], history: Sequence[History]) -> None:
        self._table = Table(sample)
        self._advisers = advisers(self._table, history)
        shares = [1 / (1 + len(self._advisers))] * len(self._advisers)
        self._process = GaussianProcess(np.concatenate([self._table.weights, shares]))
        names = self._table.names
        self._odd = [column for column, name in enumerate(names) if name.startswith("factor odd ")]
        self._stray = [column for column, name in enumerate(names) if name == STRAY]

    def rows(self, features: Sequence[Features]) -> Array:
        """What the other methods take: the table's columns, then one for each adviser."""
        rows = self._table.rows(features)
        return np.column_stack([rows, *(adviser(rows) for adviser in self._advisers)])

    def fit(self, rows: Array, seconds: Array) -> None:
        self._faith = 0.5 ** (len(rows) / _HALF_LIFE)
        merits = scores(seconds)
        kept = thinned(merits, _MOST_TRIALS)
        unexplained = merits[kept] / (merits[kept].std() + 1e-6) - self._hunch(rows[kept])
        unexplained -= unexplained.mean()
        self._trees = boosted(rows[kept], unexplained, seed=len(rows))
        self._process.fit(self._points(rows[kept]), unexplained)

    def assume(self, rows: Array) -> None:
        """Count on these being measured, so that a batch does not ask one question twice."""
        self._process.assume(self._points(rows))

    def promise(self, rows: Array, daring: float) -> Array:
        """The expected score plus `daring` standard deviations. Higher is better."""
        mean, deviation = self._process.predict(self._points(rows))
        expected = _TREES_SHARE * self._trees(rows) + (1 - _TREES_SHARE) * mean
        return np.asarray(self._hunch(rows) + expected + daring * deviation)

    def _advice(self, rows: Array) -> Array:
        return rows[:, rows.shape[1] - len(self._advisers) :]

    def _points(self, rows: Array) -> Array:
        return np.hstack([self._table.scaled(rows), self._advice(rows) - 0.5])

    def _hunch(self, rows: Array) -> Array:
        advice = self._advice(rows).sum(axis=1) / max(len(self._advisers), 1)
        fading = _ADVICE * advice + _STRAY * rows[:, self._stray].sum(axis=1)
        return np.asarray(_ODD_KNOB * rows[:, self._odd].sum(axis=1) + self._faith * fading)
