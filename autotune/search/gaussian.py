"""A small Gaussian process. Trees cannot say how little they know of a region; this can."""

import numpy as np

from autotune.tensor import Array

_STEPS = 6  # of each fit, which goes on from where the last one stopped
_TREND = 1.4  # the variance of a linear trend along a column, over that column's weight
_NOISE = 0.015  # its expected variance, the scores' being one


class GaussianProcess:
    """A Matérn 3/2 kernel that learns how much each column matters, plus a linear trend."""

    def __init__(self, weights: Array) -> None:
        self._trend = _TREND * weights
        # Logarithms of the columns' weights, the signal's variance and the noise's.
        self._expected = np.log([*weights, 1, _NOISE])
        self._leeway = np.array([*[0.7] * len(weights), 1, 1.5])
        self._settings = self._expected.copy()

    def fit(self, points: Array, values: Array) -> None:
        self._points = points.astype(float)
        # Rprop: it needs no line search, and its cost is fixed.
        step, previous = np.full(len(self._settings), 0.3), np.zeros(len(self._settings))
        for _ in range(_STEPS):
            self._invert()
            slope = self._slope(values)
            step *= np.where(slope * previous < 0, 0.5, 1.2)
            self._settings += np.sign(slope) * step
            previous = slope
        self._invert()
        self._pull = self._inverse @ values

    def assume(self, points: Array) -> None:
        """Take these to turn out as predicted, which leaves less doubt around them."""
        self._points = np.vstack([self._points, points])
        self._pull = np.concatenate([self._pull, np.zeros(len(points))])
        self._invert()

    def predict(self, points: Array) -> tuple[Array, Array]:
        """Means and standard deviations."""
        points = points.astype(float)
        covariance = self._covariance(points)
        unseen = np.exp(self._settings[-2]) + 1 + points**2 @ self._trend
        variance = unseen - (covariance @ self._inverse * covariance).sum(axis=1)
        return covariance @ self._pull, np.sqrt(np.maximum(variance, 0))

    def _distances(self, points: Array) -> Array:
        stretch = np.sqrt(3 * np.exp(self._settings[:-2]))
        these, known = points * stretch, self._points * stretch
        squares = (these**2).sum(axis=1)[:, None] + (known**2).sum(axis=1) - 2 * these @ known.T
        return np.asarray(np.sqrt(np.maximum(squares, 0)))

    def _covariance(self, points: Array) -> Array:
        distances = self._distances(points)
        matern = (1 + distances) * np.exp(self._settings[-2] - distances)
        return np.asarray(matern + 1 + points * self._trend @ self._points.T)

    def _invert(self) -> None:
        noise = (np.exp(self._settings[-1]) + 1e-4) * np.eye(len(self._points))
        self._inverse = np.linalg.inv(self._covariance(self._points) + noise)

    def _slope(self, values: Array) -> Array:
        """The gradient of the settings' log posterior."""
        pull = self._inverse @ values
        surprise = np.outer(pull, pull) - self._inverse
        points, distances = self._points, self._distances(self._points)
        decayed = surprise * np.exp(self._settings[-2] - distances)
        apart = decayed.sum(axis=1) @ points**2 - (decayed @ points * points).sum(axis=0)
        likelihood = [
            *(-1.5 * np.exp(self._settings[:-2]) * apart),
            (decayed * (1 + distances)).sum() / 2,
            np.exp(self._settings[-1]) * np.trace(surprise) / 2,
        ]
        return np.asarray(likelihood - (self._settings - self._expected) / self._leeway**2)
