"""Transfer learning uses other shapes' and devices' best configs, and models of their scores."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from autotune.search.feature_matrix import FeatureMatrix, scores, subsample
from autotune.search.gaussian_process import GaussianProcess
from autotune.search.sampling import round_robin, valid
from autotune.search.search_space import Candidate, History, SearchSpace
from autotune.tensor import Array

_MOST_PROJECTED = 96
_ROWS_EACH, _ROWS_IN_ALL = 256, 1024  # The histories' models are fitted to this many trials.


class Transfer:
    """This holds the histories' best configs, and scores any config as each history would."""

    def __init__(self, search_space: SearchSpace, history: Sequence[History]) -> None:
        useful = [each for each in history if any(map(math.isfinite, each.seconds.values()))]
        self.sources = [
            _Source(each, max(3, min(_ROWS_EACH, _ROWS_IN_ALL // len(useful)))) for each in useful
        ]
        best = round_robin(source.fastest_first(search_space) for source in self.sources)
        self.candidates = list(valid(search_space, dict.fromkeys(islice(best, _MOST_PROJECTED))))


class _Source:
    def __init__(self, history: History, most_rows: int) -> None:
        self._history, self._most_rows = history, most_rows
        seconds, candidates = np.array(list(history.seconds.values())), list(history.seconds)
        order = np.argsort(seconds, kind="stable")
        self._ordered, self._ranked = seconds[order], [candidates[place] for place in order]
        self._projected: dict[Candidate, float] = {}
        self._process: GaussianProcess | None = None

    def fastest_first(self, search_space: SearchSpace) -> Iterator[Candidate]:
        """Yield the configs that ran, each as the nearest one of `search_space`."""
        for theirs, seconds in zip(self._ranked, self._ordered, strict=True):
            space = search_space.spaces.get(theirs.template)
            if space and seconds < math.inf and self._history.search_space.features(theirs):
                ours = Candidate(theirs.template, space.nearest({**space.at(0), **theirs.config}))
                self._projected.setdefault(ours, seconds)
                yield ours

    def predict(self, candidates: list[Candidate], points: Array, matrix: FeatureMatrix) -> Array:
        """Return the score of each config that this history timed, and a model's for the rest."""
        timed = self._history.seconds
        seconds = np.array([self._projected.get(c) or timed.get(c, np.nan) for c in candidates])
        predicted, is_new = scores(seconds, self._ordered), np.isnan(seconds)
        if is_new.any():
            self._process = self._process or self._fitted(matrix)
            # A guess never ranks above the best that was measured.
            guess = self._mean + self._deviation * self._process.mean(points[is_new])
            predicted[is_new] = guess.clip(0, 0.99)
        return predicted

    def _fitted(self, matrix: FeatureMatrix) -> GaussianProcess:
        all_scores = scores(self._ordered, self._ordered)
        features = {
            place: known
            for place in subsample(all_scores, self._most_rows)
            if (known := self._history.search_space.features(self._ranked[place])) is not None
        }
        values = all_scores[list(features)]
        # A log may keep only its best configs, so the mean starts from a middling score.
        self._mean, self._deviation = (0.5 + values.sum()) / (1 + len(values)), all_scores.std()
        process = GaussianProcess(matrix.weights, matrix.linear_weights)
        points = matrix.points(matrix.raw(list(features.values())))
        process.fit(points, (values - self._mean) / (self._deviation or 1))
        return process
