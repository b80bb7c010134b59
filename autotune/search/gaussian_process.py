"""A small Gaussian process estimates the uncertainty of a prediction, which trees cannot."""

import numpy as np

from autotune.tensor import Array

_STEPS = 6  # Each fit takes this many steps from where the last one stopped.
_TREND = 1.4  # A column's linear trend has this variance, relative to the column's weight.
_NOISE = 0.015  # This is the expected variance of the noise, where that of the scores is one.


class GaussianProcess:
    """The covariance is a Matérn 3/2 kernel with learned column weights, plus a linear trend."""

    def __init__(self, weights: Array) -> None:
        self._trend = _TREND * weights
        # Theta holds the logarithms of the weights, the signal's variance and the noise's.
        self._prior_mean = np.log([*weights, 1, _NOISE])
        self._prior_deviation = np.array([*[0.7] * len(weights), 1, 1.5])
        self._theta = self._prior_mean.copy()

    def fit(self, points: Array, values: Array) -> None:
        self._points = points.astype(float)
        # Rprop is used because it needs no line search, so its cost is fixed.
        step, previous = np.full(len(self._theta), 0.3), np.zeros(len(self._theta))
        for _ in range(_STEPS):
            self._invert()
            gradient = self._gradient(values)
            step *= np.where(gradient * previous < 0, 0.5, 1.2)
            self._theta += np.sign(gradient) * step
            previous = gradient
        self._invert()
        self._alpha = self._inverse @ values

    def assume(self, points: Array) -> None:
        """Condition on these points at their predicted means, which lowers the variance nearby."""
        self._points = np.vstack([self._points, points])
        self._alpha = np.concatenate([self._alpha, np.zeros(len(points))])
        self._invert()

    def predict(self, points: Array) -> tuple[Array, Array]:
        """Return the means and the standard deviations."""
        points = points.astype(float)
        covariance = self._covariance(points)
        prior_variance = np.exp(self._theta[-2]) + 1 + points**2 @ self._trend
        variance = prior_variance - (covariance @ self._inverse * covariance).sum(axis=1)
        return covariance @ self._alpha, np.sqrt(np.maximum(variance, 0))

    def _distances(self, points: Array) -> Array:
        inverse_scales = np.sqrt(3 * np.exp(self._theta[:-2]))
        these, known = points * inverse_scales, self._points * inverse_scales
        squares = (these**2).sum(axis=1)[:, None] + (known**2).sum(axis=1) - 2 * these @ known.T
        return np.asarray(np.sqrt(np.maximum(squares, 0)))

    def _covariance(self, points: Array) -> Array:
        distances = self._distances(points)
        matern = (1 + distances) * np.exp(self._theta[-2] - distances)
        return np.asarray(matern + 1 + points * self._trend @ self._points.T)

    def _invert(self) -> None:
        noise = (np.exp(self._theta[-1]) + 1e-4) * np.eye(len(self._points))
        self._inverse = np.linalg.inv(self._covariance(self._points) + noise)

    def _gradient(self, values: Array) -> Array:
        """Return the gradient of the hyperparameters' log posterior."""
        alpha = self._inverse @ values
        residual = np.outer(alpha, alpha) - self._inverse
        points, distances = self._points, self._distances(self._points)
        decayed = residual * np.exp(self._theta[-2] - distances)
        spread = decayed.sum(axis=1) @ points**2 - (decayed @ points * points).sum(axis=0)
        likelihood = [
            *(-1.5 * np.exp(self._theta[:-2]) * spread),
            (decayed * (1 + distances)).sum() / 2,
            np.exp(self._theta[-1]) * np.trace(residual) / 2,
        ]
        return np.asarray(likelihood - (self._theta - self._prior_mean) / self._prior_deviation**2)
