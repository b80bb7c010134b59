"""Transfer learning uses other shapes' and devices' best configs, and models of their scores."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from autotune.search.feature_matrix import FeatureMatrix, scores, subsample
from autotune.search.sampling import round_robin
from autotune.search.search_space import Candidate, History, SearchSpace
from autotune.search.trees import Predictor, fit_trees

_ENOUGH_ALONE = 200  # Histories with fewer trials than this share one model.
_MOST_ALONE = 6
_ROWS_EACH, _ROWS_IN_ALL = 1500, 4500


def warm_start_candidates(
    search_space: SearchSpace, history: Sequence[History]
) -> Iterator[Candidate]:
    """Yield each history's fastest configs in rotation, projected into this space."""
    for theirs in round_robin(map(_fastest_first, history)):
        if space := search_space.spaces.get(theirs.template):
            wanted = {**space.at(0), **theirs.config}
            yield Candidate(theirs.template, space.nearest(wanted))


def _fastest_first(history: History) -> Iterator[Candidate]:
    for candidate in sorted(history.seconds, key=history.seconds.__getitem__):
        has_run = math.isfinite(history.seconds[candidate])
        if has_run and history.search_space.features(candidate) is not None:
            yield candidate


def source_models(matrix: FeatureMatrix, history: Sequence[History]) -> list[Predictor]:
    """Fit models that score rows as the histories would. Each can then earn its own weight."""
    alone = [each for each in history if len(each.seconds) >= _ENOUGH_ALONE][:_MOST_ALONE]
    others = [each for each in history if not any(each is long for long in alone)]
    groups = [[each] for each in alone] + ([others] if others else [])
    models = []
    for group in groups:
        rows_each = max(3, min(_ROWS_EACH, _ROWS_IN_ALL // len(groups)) // len(group))
        features, labels = [], []
        for search_space, seconds in group:
            candidates, all_scores = list(seconds), scores(np.array(list(seconds.values())))
            for place in subsample(all_scores, rows_each):
                if (known := search_space.features(candidates[place])) is not None:
                    features.append(known)
                    labels.append(all_scores[place])
        if len(set(labels)) > 1:
            models.append(fit_trees(matrix.rows(features), np.array(labels), seed=0))
    return models
