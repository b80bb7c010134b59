"""This module chooses the kernels of a step whose sizes are symbolic.

Configs are tuned and looked up at fixed sizes. So the workload is looked up at a few examples, and
each config that is found serves the calls whose `dispatch_size` is nearest to its own.
"""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from autotune.dispatch import Selection, Sources
from autotune.dispatch.sources import nearest_workloads
from autotune.errors import InvalidConfig
from autotune.extent import NeedsSize, Sizes, at, is_positive, symbols_in
from autotune.ops.convolution import Convolution
from autotune.ops.epilogue import Fusable
from autotune.ops.products import Product
from autotune.ops.scaled_attention import StridedAttention
from autotune.ops.workload import Workload
from autotune.target import Target
from autotune.templates import Template, templates_for
from autotune.tensor import MAX_ELEMENTS

Selections = Callable[[Workload, str | None], Iterator[Selection]]  # The str names a template.

_FEW_ROWS = (1, 2, 4, 8, 16, 32)  # Among these, a GEMV or its like gives way to a GEMM.
_NEIGHBOURS = 16
_LARGER = (16, 256)  # A GPU's large examples have so many times the typical one's batch.


class Choice(NamedTuple):
    selections: Iterator[Selection]  # for the symbolic workload, the best first
    is_chosen: int  # an extent that is 1 at the sizes where this kernel runs, and else 0


class _Example(NamedTuple):
    rows: int
    workload: Workload
    template: str | None = None


def choices(
    workload: Workload, example: Sizes, target: Target, sources: Sources, lookup: Selections
) -> list[Choice]:
    templates = {each.name: each for each in templates_for(workload, target)}
    typical = at(workload, example)
    tuned = list(_tuned(workload, typical, target, sources))
    examples = {each.rows: each for each in _defaults(workload, example, templates, target)}
    if tuned:  # The sizes that the user tuned are the typical ones.
        examples = {n: each for n, each in examples.items() if n < min(t.rows for t in tuned) // 2}
        examples = {n: each for n, each in examples.items() if each.template}
    examples |= {each.rows: each for each in tuned}

    def selections(each: _Example) -> Iterator[Selection]:
        return _carried(lookup(each.workload, each.template), templates, workload)

    def kernel(each: _Example) -> tuple[str, Any]:
        first = next(selections(each))
        return first.template.name, first.config

    ordered = [examples[rows] for rows in sorted(examples)]
    runs = [list(run) for _, run in groupby(ordered, kernel)]
    limits = [math.isqrt(low[-1].rows * high[0].rows) for low, high in pairwise(runs)]
    above = [1, *(is_positive(workload.dispatch_size - limit) for limit in limits), 0]
    return [
        Choice(selections(run[-1]), low - high)
        for run, (low, high) in zip(runs, pairwise(above), strict=True)
    ]


def _defaults(
    workload: Workload, example: Sizes, templates: dict[str, Template[Any]], target: Target
) -> Iterator[_Example]:
    """Yield the typical example, and before it the small ones at which another template leads.

    A GPU also gets large ones, as the typical one needs small tiles and split-K to fill it.
    """

    def leader(each: Workload) -> str | None:
        return next((t.name for t in templates_for(each, target) if t.name in templates), None)

    typical = at(workload, example)
    if isinstance(workload, Product | StridedAttention) and len(templates) > 1:
        varied, usual, smaller = sorted(symbols_in(workload.dispatch_size)), leader(typical), None
        for count in _FEW_ROWS if varied else ():
            sizes = {
                **example,
                **dict.fromkeys(varied, 1),
                max(varied, key=example.__getitem__): count,
            }
            small = at(workload, sizes)
            if min(small.buffer_sizes) <= 0 or small.dispatch_size >= typical.dispatch_size:
                continue
            if (name := leader(small)) == usual:
                if smaller:  # This marks where the usual template takes over.
                    yield _Example(small.dispatch_size, typical)
                break
            smaller = _Example(small.dispatch_size, small, name)
            yield smaller
    yield _Example(typical.dispatch_size, typical)
    names = sorted(symbols_in(workload.dispatch_size))
    if names and not target.is_cpu and isinstance(workload, Product | Convolution):
        batch = min(names, key=example.__getitem__)
        for factor in _LARGER:
            large = at(workload, {**example, batch: factor * example[batch]})
            if all(0 < t.size <= MAX_ELEMENTS for t in (*large.inputs.values(), large.output)):
                yield _Example(large.dispatch_size, large)


def _tuned(
    workload: Workload, typical: Workload, target: Target, sources: Sources
) -> Iterator[_Example]:
    """Yield the sizes of this workload that the user's logs hold."""
    if not isinstance(workload, Fusable):
        return
    own = [source for source in sources if source.origin == "tuned"]
    with suppress(NeedsSize):
        pattern = json.loads(workload.key)
        for _, index, key in nearest_workloads(own, typical, target.is_cpu, _NEIGHBOURS):
            timed = next((record.workload for record in index.leaders(key)), None)
            if isinstance(timed, Workload) and _matches(pattern, json.loads(key)):
                yield _Example(timed.computed_as.dispatch_size, timed)


def _matches(pattern: Any, found: Any) -> bool:
    """Compare two keys as JSON. A symbolic extent matches any number."""
    if isinstance(pattern, dict) and isinstance(found, dict):
        return pattern.keys() == found.keys() and all(_matches(pattern[k], found[k]) for k in found)
    if isinstance(pattern, list) and isinstance(found, list):
        return len(pattern) == len(found) and all(map(_matches, pattern, found))
    return bool(pattern == found) or (isinstance(pattern, dict) and isinstance(found, int))


def _carried(
    found: Iterator[Selection], templates: dict[str, Template[Any]], workload: Workload
) -> Iterator[Selection]:
    """Yield the selections whose templates take the symbols, as selections for the workload."""
    is_any = False
    for selection in found:
        if template := templates.get(selection.template.name):
            with suppress(InvalidConfig):
                template.checked_plan(selection.config)
                is_any = True
                yield replace(selection, template=template, record=None)
    if not is_any:
        raise NeedsSize(f"no config takes the sizes of {workload} at run time")
