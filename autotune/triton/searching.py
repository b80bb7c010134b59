"""A list that is longer than the budget is searched, with the compiler's report as a filter."""

import math
from collections.abc import Mapping, Sequence

from autotune.cores import usable_cores
from autotune.search.search_space import Candidate, History
from autotune.search.tuner import Tuner
from autotune.triton.config_list import ConfigList
from autotune.triton.trials import Trials

_FEW_SPILLS = 16  # The fastest config often spills a few registers.
_COMPILES_PER_TRIAL = 4  # A config that is not run costs no trial, but it does cost time.
_TRIALS_PER_SPILLER = 16


def search(
    trials: Trials,
    configs: ConfigList,
    budget: int,
    starts: Sequence[Candidate],
    history: Sequence[History],
    known: Mapping[Candidate, float],
) -> None:
    """Run `budget` more configs. Those that spill wait for the last few trials."""
    tuner = Tuner(configs, seed=0, starts=starts, history=history)
    for candidate, seconds in known.items():
        tuner.observe(candidate, seconds)
    tried = [*trials.checked, *trials.failures]
    put_off: list[Candidate] = []
    most_compiles, left = len(tried) + _COMPILES_PER_TRIAL * budget, budget
    while len(tried) < most_compiles:
        times = trials.seconds
        for candidate in tried:
            tuner.observe(candidate, times.get(candidate, math.inf))
        free = left - min(len(put_off), budget // _TRIALS_PER_SPILLER)
        size = min(free, max(4, min(8, usable_cores())))
        if size <= 0 or not (batch := tuner.propose(size, free)):
            break
        tried += batch
        launchable = trials.compile(batch)
        # In some kernels every config spills, so the limit follows the least that was seen.
        limit = _FEW_SPILLS + 2 * min(trials.spills.values(), default=0)
        now = [each for each in launchable if trials.spills[each] <= limit or each in starts]
        put_off += [each for each in launchable if each not in now]
        trials.measure(now)
        left -= len(now)
    trials.measure(sorted(put_off, key=trials.spills.__getitem__)[:left])
