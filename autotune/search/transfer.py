"""What other shapes and devices have to say: their best configs, and models of their scores."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from autotune.search.draws import in_turns
from autotune.search.landscape import Candidate, History, Landscape
from autotune.search.table import Table, scores, thinned
from autotune.search.trees import Predictor, boosted

_ENOUGH_ALONE = 200  # trials; shorter histories share one model
_MOST_ALONE = 6
_ROWS_EACH, _ROWS_IN_ALL = 1500, 4500


def favourites(landscape: Landscape, history: Sequence[History]) -> Iterator[Candidate]:
    """The fastest of each history in turns, as this landscape has them, valid or not."""
    for theirs in in_turns(map(_fastest_first, history)):
        if space := landscape.spaces.get(theirs.template):
            wanted = {**space.at(0), **theirs.config}
            yield Candidate(theirs.template, space.nearest(wanted))


def _fastest_first(history: History) -> Iterator[Candidate]:
    for candidate in sorted(history.seconds, key=history.seconds.__getitem__):
        has_run = math.isfinite(history.seconds[candidate])
        if has_run and history.landscape.features(candidate) is not None:
            yield candidate


def advisers(table: Table, history: Sequence[History]) -> list[Predictor]:
    """Models that score rows as the histories would. Kept apart, each earns its own weight."""
    alone = [each for each in history if len(each.seconds) >= _ENOUGH_ALONE][:_MOST_ALONE]
    others = [each for each in history if not any(each is long for long in alone)]
    groups = [[each] for each in alone] + ([others] if others else [])
    models = []
    for group in groups:
        rows_each = max(3, min(_ROWS_EACH, _ROWS_IN_ALL // len(groups)) // len(group))
        features, merits = [], []
        for landscape, seconds in group:
            candidates, all_merits = list(seconds), scores(np.array(list(seconds.values())))
            for place in thinned(all_merits, rows_each):
                if (known := landscape.features(candidates[place])) is not None:
                    features.append(known)
                    merits.append(all_merits[place])
        if len(set(merits)) > 1:
            models.append(boosted(table.rows(features), np.array(merits), seed=0))
    return models
