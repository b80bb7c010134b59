"""The prior says which configs tend to be fast in any kernel, before a trial says otherwise."""

import numpy as np

from autotune.search.feature_matrix import FeatureMatrix
from autotune.search.features import DISTANCE_FROM_PREFERRED, ODD
from autotune.tensor import Array

# Each of these is added for one knob, in standard deviations of the scores.
_ODD_KNOB = -0.7  # Warps, vectors, cache lines and most shapes come in powers of two.
_EXTREME = -0.1  # An author lists values on either side of the one that seems best.
_SWITCH_ON = 0.2  # A switch is there because it is expected to help.
# A template's preferred config says more than these rules do, so beside one they count for less.
_BESIDE_PREFERRED = 0.3
_FAR_FROM_PREFERRED = -2.0


class Prior:
    def __init__(self, matrix: FeatureMatrix, sample: Array) -> None:
        values = matrix.values
        self._odd, self._sizes = matrix.named(ODD), matrix.sizes
        self._switches = [
            column
            for column in matrix.named("knob ")
            if len(values[column]) == 2 and values[column][0] == 0
        ]
        self._least, self._most = (
            np.array([values[column][end] for column in self._sizes]) for end in (0, -1)
        )
        self._distance = matrix.named(DISTANCE_FROM_PREFERRED)
        has_preferred = any(len(values[column]) > 1 for column in self._distance)
        self._strength = _BESIDE_PREFERRED if has_preferred else 1
        self._centre = np.nanmean(self._terms(sample), axis=0)

    def of_knobs(self, raw: Array) -> Array:
        # Each term is centred, or a template would be judged by how many knobs it has.
        return np.asarray(self._strength * np.nansum(self._terms(raw) - self._centre, axis=1))

    def of_template(self, raw: Array) -> Array:
        return np.asarray(_FAR_FROM_PREFERRED * np.nansum(raw[:, self._distance], axis=1))

    def _terms(self, raw: Array) -> Array:
        place = 2 * (raw[:, self._sizes] - self._least) / (self._most - self._least) - 1
        odd, switches = raw[:, self._odd], np.sign(raw[:, self._switches])
        return np.hstack([_ODD_KNOB * odd, _EXTREME * place**2, _SWITCH_ON * switches])
