"""This module finds the layers to lower that save the most time within an error budget.

Independent roundings add up in the square of the error. So each layer has a cost, which is the
square that it causes alone, and the choice is a knapsack problem. The costs only rank the layers:
whether a choice keeps the budget is always measured.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autotune.graph.trials import Trials

Table = Mapping[str, Mapping[str, float]]  # by option, and then by layer

_PROBED_SAMPLES = 6
_SPLITS = 10  # for each option. Each costs two trials.
_NEGLIGIBLE = 0.02  # A group that costs less of the budget is not worth splitting.
_HOPELESS = 10  # Nor is an option whose layers cost so many budgets each, in every quarter.
_ROUNDS = 6


def predicted(errors: Sequence[float]) -> float:
    """Return an error that other inputs like these samples will seldom pass.

    The largest of a few understates the largest of many, so fewer samples get a wider margin.
    """
    if not all(map(math.isfinite, errors)):
        return math.inf
    spread = statistics.fmean(errors) + 4 * statistics.pstdev(errors)
    return max(spread, max(errors) * (1 + 2.5 / math.sqrt(len(errors))))


def search(
    trials: "Trials", gains: Table, tolerance: float, searched: range, everything: range
) -> dict[str, str]:
    """Choose on the `searched` samples, and confirm on `everything`."""
    free = {option: dict.fromkeys(saved, 0.0) for option, saved in gains.items()}
    fastest = _packed(gains, free, 0)
    errors = trials.errors(fastest, searched)
    if all(predicted(trials.errors(fastest, each)) <= tolerance for each in (searched, everything)):
        return fastest
    worst = sorted(searched, key=errors.__getitem__)[-_PROBED_SAMPLES:]
    budget = (tolerance / predicted([1.0] * len(searched))) ** 2
    costs = {
        o: _costs(trials, o, list(saved), worst, budget) for o, saved in gains.items() if saved
    }
    layers = _fitted(trials, gains, costs, tolerance, searched, budget)
    if (bound := predicted(trials.errors(layers, everything))) <= tolerance:
        return layers
    capacity = _total(costs, layers) * _scale(tolerance, bound)
    return _fitted(trials, gains, costs, tolerance, everything, capacity)


def _costs(
    trials: "Trials", option: str, names: list[str], samples: Sequence[int], budget: float
) -> dict[str, float]:
    """Halve the costliest run of layers again and again, which singles out the sensitive ones."""

    def cost(group: Sequence[str]) -> float:
        errors = trials.errors(dict.fromkeys(group, option), samples)
        return statistics.fmean(each * each for each in errors)

    groups = {tuple(names): cost(names)}
    for _ in range(_SPLITS):
        large = [g for g, each in groups.items() if len(g) > 1 and each > _NEGLIGIBLE * budget]
        least = min(each / len(g) for g, each in groups.items())
        if not large or (len(groups) >= 4 and least > _HOPELESS * budget):
            break
        del groups[group := max(large, key=groups.__getitem__)]
        middle = len(group) // 2
        groups |= {half: cost(half) for half in (group[:middle], group[middle:])}
    return {name: each / len(group) for group, each in groups.items() for name in group}


def _fitted(
    trials: "Trials", gains: Table, costs: Table, tolerance: float, samples: range, capacity: float
) -> dict[str, str]:
    """Adjust the knapsack's capacity until the measured error just keeps the budget."""
    best, passed, failed = dict[str, str](), 0.0, math.inf
    for _ in range(_ROUNDS):
        layers = _packed(gains, costs, capacity)
        bound, spent = predicted(trials.errors(layers, samples)), _total(costs, layers)
        if bound <= tolerance:
            best, passed = max(best, layers, key=lambda each: _total(gains, each)), capacity
            capacity *= _scale(tolerance, bound)
        else:
            failed = spent
            capacity = spent * _scale(tolerance, bound)
        if not passed < capacity < failed:
            capacity = (passed + failed) / 2 if failed < math.inf else 1.2 * passed
        capacity = min(capacity, 2 * tolerance**2)  # Costs seldom overstate by more.
    return best


def _scale(tolerance: float, bound: float) -> float:
    """Return the factor on the costs that should bring the error to a little under the budget."""
    return min(max(0.9 * (tolerance / bound) ** 2, 0.1), 4) if bound else 4


def _packed(gains: Table, costs: Table, capacity: float) -> dict[str, str]:
    """Greedily take the change that saves most for its cost, as long as one fits."""
    layers: dict[str, str] = {}
    while True:
        changes = []
        for option, saved in gains.items():
            for name, gain in saved.items():
                cost = costs[option][name]
                if now := layers.get(name):
                    gain, cost = gain - gains[now][name], cost - costs[now][name]
                if gain > 0 and cost <= capacity:
                    changes.append((gain / cost if cost > 0 else math.inf, -cost, name, option))
        if not changes:
            return layers
        _, refund, name, option = max(changes)
        layers[name], capacity = option, capacity + refund


def _total(table: Table, layers: Mapping[str, str]) -> float:
    return sum(table[option][name] for name, option in layers.items())
