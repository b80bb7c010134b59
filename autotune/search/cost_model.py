"""The cost model predicts how good a config is, and how uncertain that prediction is."""

from collections.abc import Sequence

import numpy as np

from autotune.search.feature_matrix import FeatureMatrix, scores, subsample
from autotune.search.features import DISTANCE_FROM_PREFERRED, Features
from autotune.search.gaussian_process import GaussianProcess
from autotune.search.search_space import History
from autotune.search.transfer import source_models
from autotune.search.trees import fit_trees
from autotune.tensor import Array

_MOST_TRIALS = 256  # A fit takes at most this many trials, so that it stays quick.
_TREES_SHARE = 0.4

# These terms make up the prior mean, in standard deviations of the scores. Trials correct it.
_ODD_KNOB = -0.2  # This is added for each knob that is not a power of two.
_TRANSFER = 12.0  # The best config of every history gains this much over the worst.
_FAR_FROM_PREFERRED = -2.0  # This is added for a config far from its template's preferred one.
_HALF_LIFE = 8  # The last two terms halve in this many trials, so they cannot trap the search.


class CostModel:
    """The model averages XGBoost and a Gaussian process.

    Predictions from the histories are among their inputs, so the trials decide how much they count.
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
        """Return the rows that the other methods take: features, then transferred predictions."""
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
        """Treat these rows as being measured, so that a batch does not pick similar ones."""
        self._process.assume(self._points(rows))

    def upper_confidence_bound(self, rows: Array, exploration: float) -> Array:
        """Return the expected score plus `exploration` standard deviations. Higher is better."""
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
