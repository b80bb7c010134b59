"""These rules decide when to set the history aside and start a fresh search.

Giving a wrong prior less weight is not enough to escape it: the trials that it led to crowd around
its optimum, and a model fitted to them stays there too. So the fresh search is told which configs
were tried, which makes it look elsewhere, but their times are hidden from it.
"""

import math
from collections.abc import Collection, Mapping

from autotune.search.model_optimizer import LAST_TRIALS
from autotune.search.search_space import Candidate

Trials = Mapping[Candidate, float | None]  # They are in order, and one in flight has None.

_GAIN = 1.03  # A smaller speed-up does not count as progress.
_MISLED = 1.2  # History has misled if all its warm starts take this many times the best time.
_PATIENCE_IF_MISLED, _PATIENCE = 8, 32  # These count trials without progress.
_LEAST_TRIALS, _MOST_TRIALS = 48, 64  # A fresh search needs the first and gets the second.


def is_due(tried: Trials, warm_starts: Collection[Candidate], remaining: int | None) -> bool:
    """Return whether the search has stalled with enough trials left for a fresh one."""
    if remaining is not None and remaining < _LEAST_TRIALS:
        return False
    seconds = [each for each in tried.values() if each is not None]
    best = min(seconds, default=math.inf)
    has_misled = all((tried.get(each) or 0) > _MISLED * best for each in warm_starts)
    # A run that may end at any moment has more to lose by starting again.
    patience = _PATIENCE_IF_MISLED if has_misled and remaining else _PATIENCE
    return _has_stalled(seconds, patience)


def is_stuck(tried: Trials, hidden: Collection[Candidate]) -> bool:
    """Return whether the fresh search has stalled without beating the first one."""
    fresh = [seconds for each, seconds in tried.items() if seconds and each not in hidden]
    to_beat = min((tried[each] or math.inf for each in hidden), default=math.inf)
    return _has_stalled(fresh, _PATIENCE_IF_MISLED) and to_beat < min(fresh)


def has_lost(tried: Trials, hidden: Collection[Candidate], remaining: int | None) -> bool:
    """Return whether the fresh search has used up its trials without beating the first one."""
    is_over = len(tried) - len(hidden) >= _MOST_TRIALS or (remaining or math.inf) <= LAST_TRIALS
    return is_over and min(tried, key=lambda each: tried[each] or math.inf) in hidden


def _has_stalled(seconds: list[float], patience: int) -> bool:
    return min(seconds[:-patience], default=math.inf) < _GAIN * min(seconds, default=math.inf)
