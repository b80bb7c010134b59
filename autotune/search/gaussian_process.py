"""A Gaussian process learns from a handful of trials, and knows where it is uncertain."""

import numpy as np

from autotune.tensor import Array

_STEPS = 5  # Each fit takes this many steps from where the last one stopped.
_NOISE = 0.03  # This is the expected variance of the noise, where that of the values is one.
_NOISE_SPREAD = 3.0  # The worst value is e to this power times as noisy as the best.


class GaussianProcess:
    """The covariance is a rational quadratic kernel, plus a linear one for additive effects.

    Each column has a weight in either. Those of the first kernel are learned one by one
    (automatic relevance determination), under log-normal priors that suit tens of trials.
    """

    def __init__(self, weights: Array, linear_weights: Array) -> None:
        self._curved, self._linear_weights = np.flatnonzero(weights), linear_weights
        # Theta holds logarithms: of the weights, and of the kernels' and the noise's variances.
        self._prior_mean = np.log([*weights[self._curved], 1, 1, _NOISE])
        self._prior_deviation = np.array([*[0.8] * len(self._curved), 1, 0.7, 1.5])
        self._theta = self._prior_mean.copy()

    def fit(self, points: Array, values: Array) -> None:
        self._points = points.astype(float)
        # Slow configs scatter for reasons that say little about the fast ones.
        rank = np.searchsorted(np.sort(values), values) / len(values)
        self._noise = np.exp(_NOISE_SPREAD * (0.5 - rank))
        # Rprop is used because it needs no line search, so its cost is fixed.
        step, previous = np.full(len(self._theta), 0.2), np.zeros(len(self._theta))
        for _ in range(_STEPS):
            gradient = self._gradient(values)
            step *= np.where(gradient * previous < 0, 0.5, 1.2)
            self._theta += np.sign(gradient) * step
            previous = gradient
        self._inverse = self._inverted(*self._kernels(self._points))
        self._alpha = self._inverse @ values

    def assume(self, points: Array) -> None:
        """Condition on these points at their predicted means, which lowers the variance nearby."""
        self._points = np.vstack([self._points, points])
        self._alpha = np.concatenate([self._alpha, np.zeros(len(points))])
        self._noise = np.concatenate([self._noise, np.ones(len(points))])
        self._inverse = self._inverted(*self._kernels(self._points))

    def mean(self, points: Array) -> Array:
        curved, linear = self._kernels(points)
        return np.asarray((curved + linear + 1) @ self._alpha)

    def predict(self, points: Array) -> tuple[Array, Array]:
        """Return the means and the standard deviations."""
        curved, linear = self._kernels(points)
        covariance = curved + linear + 1
        signal, trend = np.exp(self._theta[-3:-1])
        prior_variance = signal + trend * (points**2 @ self._linear_weights) + 1
        variance = prior_variance - (covariance @ self._inverse * covariance).sum(axis=1)
        return covariance @ self._alpha, np.sqrt(np.maximum(variance, 1e-6))

    def _kernels(self, points: Array) -> tuple[Array, Array]:
        """Return each kernel's covariances between these points and the known ones."""
        inverse_scales = np.exp(self._theta[:-3] / 2)
        these, known = (each[:, self._curved] * inverse_scales for each in (points, self._points))
        squares = (these**2).sum(axis=1)[:, None] + (known**2).sum(axis=1) - 2 * these @ known.T
        signal, trend = np.exp(self._theta[-3:-1])
        return signal / (1 + squares), points @ (trend * self._linear_weights * self._points).T

    def _inverted(self, curved: Array, linear: Array) -> Array:
        noise = (np.exp(self._theta[-1]) + 1e-4) * self._noise
        return np.linalg.inv(curved + linear + 1 + np.diag(noise))

    def _gradient(self, values: Array) -> Array:
        """Return the gradient of the hyperparameters' log posterior."""
        curved, linear = self._kernels(self._points)
        inverse = self._inverted(curved, linear)
        alpha = inverse @ values
        residual = np.outer(alpha, alpha) - inverse
        points, slopes = self._points[:, self._curved], residual * curved**2
        spread = slopes.sum(axis=1) @ points**2 - (slopes @ points * points).sum(axis=0)
        likelihood = [
            *(-np.exp(self._theta[:-3] - self._theta[-3]) * spread),
            (residual * curved).sum() / 2,
            (residual * linear).sum() / 2,
            np.exp(self._theta[-1]) * (residual.diagonal() @ self._noise) / 2,
        ]
        return np.asarray(likelihood - (self._theta - self._prior_mean) / self._prior_deviation**2)
