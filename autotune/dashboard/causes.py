"""This module traces a change of time to the driver, the kernel or some steps of a network."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from autotune.bench.results import ProfileRow, Result
from autotune.bench.wording import plural
from autotune.dashboard.series import Point, Series
from autotune.dashboard.trend import CONFIRMING_RUNS

_MOST_CULPRITS = 5
_LEAST_SHARE = 0.1  # A step is named if it accounts for this share of the time lost.


class Event(NamedTuple):
    """An event is a run in which the driver or the kernel changed, or the time stepped."""

    point: Point
    size: float | None
    causes: list[str]


class Culprit(NamedTuple):
    step: ProfileRow
    before: float  # This is in seconds, and is 0 for a new step.
    after: float
    share: float  # This is a share of the time that all slower steps lost.


def events(series: Series) -> list[Event]:
    found = []
    for position, point in enumerate(series.timed[1:], 1):
        causes = differences(series.timed[position - 1], point)
        if causes or position in series.steps:
            found.append(Event(point, series.steps.get(position), causes))
    return found


def differences(before: Point, after: Point) -> list[str]:
    """Describe how the driver and the kernel changed between two runs."""
    old, new = before.run.device.driver, after.run.device.driver
    changed = [f"the driver changed from {old} to {new}"] if old != new else []
    is_built = after.result.samples or after.result.template
    return changed + (_kernel_differences(before.result, after.result) if is_built else [])


def culprits(series: Series) -> list[Culprit]:
    """Return the steps that account for a network's slowdown, if its profile shows it."""
    if not series.change or series.change.size < 0:
        return []
    positions, split = range(len(series.timed)), series.change.before + 1
    before = _profile(series, positions[:split][-CONFIRMING_RUNS:])
    after = _profile(series, positions[split:][-CONFIRMING_RUNS:])
    least = sum(before.values()) * math.exp(series.change.size / 3)
    if not before or sum(after.values()) <= least:
        return []
    steps = {_identity(step): step for step in series.latest.steps}
    lost = {key: max(after[key] - before.get(key, 0), 0) for key in steps}
    whole = sum(lost.values())
    worst = sorted(lost, key=lambda key: -lost[key])[:_MOST_CULPRITS]
    found = [
        Culprit(steps[key], before.get(key, 0), after[key], lost[key] / whole) for key in worst
    ]
    return [each for each in found if each.share >= min(_LEAST_SHARE, found[0].share / 2)]


def _profile(series: Series, positions: range) -> dict[object, float]:
    """Return each step's median time over those runs, scaled to the machine's latest speed."""
    profiles = []
    for position in positions:
        scale = math.exp(series.trend.machine[-1] - series.trend.machine[position])
        times: dict[object, float] = {}
        for step in series.timed[position].result.steps:
            times[_identity(step)] = times.get(_identity(step), 0) + step.seconds * scale
        profiles.append(times)
    return {key: statistics.median(p[key] for p in profiles if key in p) for key in profiles[-1]}


def _identity(step: ProfileRow) -> object:
    """Identify a step in a way that survives a change of layout or template."""
    return tuple(step.nodes) or step.workload, step.kind


def _kernel_differences(before: Result, after: Result) -> list[str]:
    changed = _changed(*({"origin": r.origin, "template": r.template} for r in (before, after)))
    if before.steps and after.steps:
        old_steps, new_steps = (
            Counter((step.workload, step.template, step.origin) for step in result.steps)
            for result in (before, after)
        )
        changed += _changed({"steps": len(before.steps)}, {"steps": len(after.steps)})
        if others := (new_steps - old_steps).total():
            changed.append(f"{plural(others, 'step')} of a new workload, template or origin")
        if not changed and before.source_hash != after.source_hash:
            changed.append("same steps, new source")
    elif before.template == after.template:
        knobs = _changed(before.config or {}, after.config or {})
        changed += knobs
        if not knobs and before.source_hash != after.source_hash:
            changed.append("same config, new source")
    return changed


def _changed(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    names = (name for name in {**old, **new} if old.get(name) != new.get(name))
    return [f"{name} {old.get(name)} → {new.get(name)}" for name in names]
