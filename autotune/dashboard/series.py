"""A series holds the results of one workload on one device, and has a status."""

import json
import statistics
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from autotune.bench.history import Acceptance
from autotune.bench.results import Result, Run
from autotune.dashboard.devices import Device, digest, hardware
from autotune.dashboard.trend import RUNS_TO_JUDGE, Slowdown, Trend

RETIREMENT = timedelta(days=14)
_RECENT_RUNS = 10  # An improvement is reported for this many runs.


class Status(StrEnum):
    """The most urgent status comes first."""

    BROKEN = "broken"  # It fails, and it used to work.
    REGRESSED = "regressed"
    FAILING = "failing"  # It never worked, or its failure is accepted.
    SUSPECT = "suspect"  # It is much slower, but not yet for long enough.
    IMPROVED = "improved"
    ACCEPTED = "accepted"  # It has regressed, and that was accepted.
    STEADY = "steady"
    NEW = "new"  # It has too few runs to judge.
    RETIRED = "retired"  # It is no longer run.


class Point(NamedTuple):
    run: Run
    result: Result


class Change(NamedTuple):
    """This is the change behind a status. Its positions are indices into `Series.timed`."""

    size: float
    before: int  # This is the last run at the old level.
    step: float | None  # This much of it came with the next run. Drift has None.


@dataclass(eq=False)
class Series:
    device: Device
    points: list[Point]  # The oldest comes first.
    acceptances: list[Acceptance] = field(default_factory=list)  # The oldest comes first.
    # The fields below are worked out from the other series.
    device_noise: tuple[float, float] = (0, 0)  # This is the device's median noise in each view.
    worked_elsewhere: bool = False  # It worked earlier, with other cores or another method.
    is_retired: bool = False

    @property
    def latest(self) -> Result:
        return self.points[-1].result

    @property
    def operator(self) -> str:
        return str(self.latest.workload.get("operator"))

    @cached_property
    def ids(self) -> list[str]:
        """Return an id for each driver that the series has run on, so that old links still work."""
        began = self.device.runs[0].started
        machines = dict.fromkeys(run.device for run, _ in self.points if run.started >= began)
        workload = _key(self.latest.workload)
        return ["w" + digest(workload + machine.model_dump_json()) for machine in machines]

    @property
    def id(self) -> str:
        return self.ids[0]

    @cached_property
    def timed(self) -> list[Point]:
        return [point for point in self.points if point.result.samples]

    @cached_property
    def failures(self) -> list[Point]:
        """Return the runs since the workload last worked."""
        worked = (n for n, point in enumerate(self.points, 1) if point.result.samples)
        return self.points[max(worked, default=0) :]

    @cached_property
    def own_trend(self) -> Trend:
        drivers = [point.run.device.driver for point in self.timed]
        updates = [n for n in range(1, len(drivers)) if drivers[n] != drivers[n - 1]]
        return Trend.of([point.result for point in self.timed], updates)

    @cached_property
    def trend(self) -> Trend:
        return self.own_trend.pooled_with(*self.device_noise)

    @cached_property
    def start(self) -> int:
        """Return the index of the first judged run in `timed`. Accepted failures do not move it."""
        failed = {run.started for run, result in self.points if not result.samples}
        since = max((a.since for a in self.acceptances if a.until not in failed), default=None)
        return sum(point.run.started < since for point in self.timed) if since else 0

    @cached_property
    def slowdown(self) -> Slowdown | None:
        return self.trend.slowdown(self.start)

    @cached_property
    def steps(self) -> dict[int, float]:
        return self.trend.steps()

    @cached_property
    def status(self) -> Status:
        if self.failures:
            is_accepted = any(a.until >= self.failures[0].run.started for a in self.acceptances)
            if (self.timed or self.worked_elsewhere) and not is_accepted:
                return Status.BROKEN
        elif self.slowdown:
            return Status.REGRESSED
        if self.is_retired:
            return Status.RETIRED
        if self.failures:
            return Status.FAILING
        if self.trend.jump(self.start):
            return Status.SUSPECT
        step = max(self.steps, default=None)
        if step and self.steps[step] < 0 and step >= len(self.timed) - _RECENT_RUNS:
            return Status.IMPROVED
        is_judged = len(self.timed) - self.start >= RUNS_TO_JUDGE
        if self.start and (not is_judged or self.trend.slowdown()):
            return Status.ACCEPTED
        return Status.STEADY if is_judged else Status.NEW

    @property
    def is_alarm(self) -> bool:
        return self.status in (Status.BROKEN, Status.REGRESSED)

    @cached_property
    def change(self) -> Change | None:
        if self.status == Status.IMPROVED:
            position, size = max(self.steps.items())
            return Change(size, position - 1, size)
        if self.status == Status.SUSPECT and (jump := self.trend.jump(self.start)):
            return Change(jump.size, jump.baseline.stop - 1, jump.size)
        if self.status != Status.REGRESSED or not self.slowdown:
            return None
        size, baseline = self.slowdown
        rises = [(step, run) for run, step in self.steps.items() if run > baseline.start]
        step, position = max(rises, default=(0, 0))
        if step < size / 3:
            return Change(size, baseline.stop - 1, None)
        # Within the noise the two are one change, which must have one figure wherever it is shown.
        return Change(step if abs(size - step) < self.trend.margin else size, position - 1, step)

    def before(self, acceptance: Acceptance) -> "Series":
        """Return the series as it stood when the acceptance was made."""
        points = [point for point in self.points if point.run.started <= acceptance.until]
        earlier = [each for each in self.acceptances if each.until < acceptance.until]
        return replace(self, points=points, acceptances=earlier)


def from_devices(devices: list[Device]) -> list[Series]:
    """Return every series, with the most urgent first and otherwise in the suite's order."""
    everything = [series for device in devices for series in _series_on(device)]
    first_worked: dict[object, datetime] = {}
    for series in sorted((s for s in everything if s.timed), key=lambda s: s.timed[0].run.started):
        first_worked.setdefault(_hardware_and_workload(series), series.timed[0].run.started)
    for series in everything:
        began, ended = series.points[0].run.started, series.points[-1].run.started
        series.worked_elsewhere = first_worked.get(_hardware_and_workload(series), began) < began
        is_dropped = devices[0].runs[-1].started - ended > RETIREMENT
        series.is_retired = is_dropped or bool(series.device.retirement)
    return sorted(everything, key=lambda series: list(Status).index(series.status))


def _series_on(device: Device) -> list[Series]:
    gathered: dict[str, list[Point]] = {}
    for runs in (device.runs, device.inherited):
        for run in reversed(runs):
            for result in run.results:
                if (key := _key(result.workload)) in gathered or runs is device.runs:
                    gathered.setdefault(key, []).append(Point(run, result))
    found = {key: Series(device, newest_first[::-1]) for key, newest_first in gathered.items()}
    for acceptance in device.acceptances:
        series = found.get(_key(acceptance.workload))
        if series and acceptance not in series.acceptances:
            series.acceptances.append(acceptance)
    if judged := [s.own_trend for s in found.values() if len(s.timed) >= RUNS_TO_JUDGE]:
        relative = statistics.median(trend.relative.noise for trend in judged)
        fastest = statistics.median(trend.fastest.noise for trend in judged)
        for series in found.values():
            series.device_noise = relative, fastest
    return list(found.values())


def _hardware_and_workload(series: Series) -> object:
    return hardware(series.device.machine), _key(series.latest.workload)


def _key(workload: dict[str, Any]) -> str:
    return json.dumps(workload, sort_keys=True)
