"""The cost model: how good a config is likely to be, and how far off that may be."""

from collections.abc import Sequence

import numpy as np

from autotune.search.feature_matrix import FeatureMatrix, scores, subsample
from autotune.search.features import DISTANCE_FROM_PREFERRED, Features
from autotune.search.gaussian_process import GaussianProcess
from autotune.search.search_space import History
from autotune.search.transfer import source_models
from autotune.search.trees import fit_trees
from autotune.tensor import Array

_MOST_TRIALS = 256  # in one fit, which keeps it quick however long the run
_TREES_SHARE = 0.4

# The prior mean, in standard deviations of the scores. Trials correct it.
_ODD_KNOB = -0.2  # for each knob that is no power of two
_TRANSFER = 12.0  # for a config that is the best of every history, over one that is the worst
_FAR_FROM_PREFERRED = -2.0  # for a config far from what its template prefers
_HALF_LIFE = 8  # trials in which the last two halve, so that they cannot trap the search


class CostModel:
    """XGBoost and a Gaussian process, averaged. What the histories predict is among their inputs,
    so it keeps as much weight as the trials bear out.
    """

    def __init__(self, sample: Sequence[Features], history: Sequence[History]) -> None:
        self._matrix = FeatureMatrix(sample)
        self._source_models = source_models(self._matrix, history)
        shares = [1 / (1 + len(self._source_models))] * len(self._source_models)
        self._process = GaussianProcess(np.concatenate([self._matrix.weights, shares]))
        names = self._matrix.names
        self._odd = [column for column, name in enumerate(names) if name.startswith("factor odd ")]
        self._distance = [
            column for column, name in enumerate(names) if name == DISTANCE_FROM_PREFERRED
        ]

    def rows(self, features: Sequence[Features]) -> Array:
        """What the other methods take: the features, then each source model's prediction."""
        rows = self._matrix.rows(features)
        return np.column_stack([rows, *(model(rows) for model in self._source_models)])

    def fit(self, rows: Array, seconds: Array) -> None:
        self._prior_weight = 0.5 ** (len(rows) / _HALF_LIFE)
        all_scores = scores(seconds)
        kept = subsample(all_scores, _MOST_TRIALS)
        standardized = all_scores[kept] / (all_scores[kept].std() + 1e-6)
        residuals = standardized - self._prior_mean(rows[kept])
        residuals -= residuals.mean()
        self._trees = fit_trees(rows[kept], residuals, seed=len(rows))
        self._process.fit(self._points(rows[kept]), residuals)

    def assume(self, rows: Array) -> None:
        """Treat these as pending, so that a batch does not ask one question twice."""
        self._process.assume(self._points(rows))

    def upper_confidence_bound(self, rows: Array, exploration: float) -> Array:
        """The expected score plus `exploration` standard deviations. Higher is better."""
        mean, deviation = self._process.predict(self._points(rows))
        expected = _TREES_SHARE * self._trees(rows) + (1 - _TREES_SHARE) * mean
        return np.asarray(self._prior_mean(rows) + expected + exploration * deviation)

    def _transferred(self, rows: Array) -> Array:
        return rows[:, rows.shape[1] - len(self._source_models) :]

    def _points(self, rows: Array) -> Array:
        return np.hstack([self._matrix.scaled(rows), self._transferred(rows) - 0.5])

    def _prior_mean(self, rows: Array) -> Array:
        transferred = self._transferred(rows).sum(axis=1) / max(len(self._source_models), 1)
        fading = _TRANSFER * transferred + _FAR_FROM_PREFERRED * rows[:, self._distance].sum(axis=1)
        return np.asarray(_ODD_KNOB * rows[:, self._odd].sum(axis=1) + self._prior_weight * fading)
