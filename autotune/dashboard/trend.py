"""A trend tells a real change in a workload's times from noise. Times here are logarithms.

A change must show in two views. The relative view is our time less the machine's slowness, which
the peers reveal, so a busy machine raises no alarm. The fastest view is our fastest round alone, so
a peer that got faster raises none either.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from autotune.bench.results import Result
from autotune.tensor import Array

CONFIRMING_RUNS = 3
RUNS_TO_JUDGE = 2 * CONFIRMING_RUNS
SMALLEST_CHANGE = math.log(1.1)

_SMALLEST_JUMP = math.log(1.5)
_LONG_BASELINE, _SHORT_BASELINE = 15, 5  # These count runs.
_DRIFT_RUNS = 10
_NOISE_RUNS = 60
_PRIOR_RUNS = 10  # The device's median noise weighs as much as this many of a series' runs.
_LATEST = slice(-CONFIRMING_RUNS, None)


class View(NamedTuple):
    times: Array
    noise: float  # This is the standard deviation of one run.

    @staticmethod
    def of(times: Array) -> "View":
        """Estimate the noise from the jumps between runs, so that steps and spikes hardly count."""
        jumps = np.sort(np.abs(np.diff(times[-_NOISE_RUNS:])))[:-1]
        noise = np.minimum(jumps, 3 * np.median(jumps)).mean() if jumps.size else 0
        return View(times, float(noise))

    def pooled_with(self, device_noise: float) -> "View":
        """Blend in the noise of the device's other workloads, as a few runs may agree by luck."""
        weights = [min(len(self.times), _NOISE_RUNS), _PRIOR_RUNS]
        blended = math.sqrt(np.average([self.noise**2, device_noise**2], weights=weights))
        return View(self.times, max(self.noise, blended))

    @property
    def margin(self) -> float:
        """Return by how much each confirming run must exceed a baseline. Few runs widen it."""
        return max(SMALLEST_CHANGE, self.noise * (2.5 + 8 / max(len(self.times), 1)))

    def excess(self, baseline: slice) -> Array:
        return self.times - float(np.median(self.times[baseline]))

    def baselines(self, start: int) -> list[slice]:
        """Return three ranges of runs since `start`: the best, the most recent and the first."""
        stop = len(self.times) - CONFIRMING_RUNS
        length = min(_LONG_BASELINE, stop - start)
        levels = np.median(sliding_window_view(self.times[start:stop], length), axis=1)
        best = start + int(levels.argmin())
        short = min(_SHORT_BASELINE, length)
        return [slice(best, best + length), slice(stop - short, stop), slice(start, start + short)]

    def has_risen(self, baseline: slice) -> bool:
        excess = self.excess(baseline)
        if excess[_LATEST].min() > self.margin:
            return True
        # More runs see through more noise, which is how drift shows on a noisy machine.
        return bool(
            baseline.stop <= len(excess) - _DRIFT_RUNS
            and np.median(excess[-_DRIFT_RUNS:]) > max(SMALLEST_CHANGE, 0.8 * self.margin)
            and excess[_LATEST].min() > SMALLEST_CHANGE / 2
        )


class Slowdown(NamedTuple):
    size: float
    baseline: slice  # The slowdown is measured against these runs.


class Trend(NamedTuple):
    relative: View
    fastest: View
    machine: Array  # This is how slow the machine was in each run.

    @staticmethod
    def of(results: Sequence[Result], updates: Sequence[int]) -> "Trend":
        """Make a trend. `updates` are the indices of the runs at which the driver changed."""
        machine = _without_updates(_machine_slowness(results), updates)
        medians = np.log([result.seconds or math.nan for result in results])
        fastest = np.log([min(result.samples) for result in results])
        return Trend(View.of(medians - machine), View.of(fastest), machine)

    def pooled_with(self, relative_noise: float, fastest_noise: float) -> "Trend":
        relative = self.relative.pooled_with(relative_noise)
        return Trend(relative, self.fastest.pooled_with(fastest_noise), self.machine)

    @property
    def margin(self) -> float:
        return min(self.relative.margin, self.fastest.margin)

    def slowdown(self, start: int = 0) -> Slowdown | None:
        """Return the regression that holds at the last run, however long after `start` it began."""
        if len(self.machine) - start < RUNS_TO_JUDGE:
            return None
        for view in (self.relative, self.fastest):
            for baseline in filter(view.has_risen, view.baselines(start)):
                if slowdown := self._agreed(baseline, _LATEST):
                    return slowdown
        return None

    def jump(self, start: int = 0) -> Slowdown | None:
        """Return a large slowdown in the last few runs, which are too few to rule out a spike."""
        count = len(self.machine)
        for stop in range(max(count - CONFIRMING_RUNS + 1, start + CONFIRMING_RUNS), count):
            baseline = slice(max(stop - _SHORT_BASELINE, start), stop)
            least = self.relative.excess(baseline)[stop:].min()
            is_large = least > max(self.relative.margin, _SMALLEST_JUMP)
            if is_large and (slowdown := self._agreed(baseline, slice(stop, None))):
                return slowdown
        return None

    def steps(self) -> dict[int, float]:
        """Map each run at which a lasting change began to its size. A negative one is faster."""
        found: dict[int, float] = {}
        if len(self.machine) < RUNS_TO_JUDGE:
            return found
        series = np.stack([self.relative.times, self.fastest.times, self.machine])
        before, after = np.split(sliding_window_view(series, RUNS_TO_JUDGE, axis=1), 2, axis=2)
        excess = after - np.median(before, axis=2, keepdims=True)
        sizes = np.median(excess, axis=2)
        signs = np.sign(sizes[0])
        least = (excess * signs[:, None]).min(axis=2)
        holds = (least[0] > self.relative.margin) | (least[1] > self.fastest.margin)
        for window in np.flatnonzero(holds).tolist():
            is_seen = found and window < max(found)  # The windows just after a step see it too.
            if not is_seen and self._is_real(*sizes[:, window] * signs[window]):
                found[window + CONFIRMING_RUNS] = float(sizes[0, window])
        return found

    def _agreed(self, baseline: slice, latest: slice) -> Slowdown | None:
        relative, fastest, machine = (
            float(np.median(times[latest]) - np.median(times[baseline]))
            for times in (self.relative.times, self.fastest.times, self.machine)
        )
        return Slowdown(relative, baseline) if self._is_real(relative, fastest, machine) else None

    def _is_real(self, relative: float, fastest: float, machine: float) -> bool:
        """Return whether both views agree, and the change is not small beside the machine's."""
        is_ours = fastest > relative / 2 - 2 * self.fastest.noise
        return is_ours and relative > max(SMALLEST_CHANGE, machine / 2)


def _machine_slowness(results: Sequence[Result]) -> Array:
    """Return the peers' mean time in each run. A new peer joins at the level the rest show."""
    offsets: dict[tuple[str, str], float] = {}
    levels: list[float] = []
    for result in results:
        times = {(name, p.version): math.log(p.seconds) for name, p in result.peers.items()}
        known = [times[peer] - offsets[peer] for peer in times if peer in offsets]
        known = known or levels[-_SHORT_BASELINE:] or [0.0]
        levels.append(sum(known) / len(known))
        offsets |= {peer: times[peer] - levels[-1] for peer in times if peer not in offsets}
    return np.array(levels)


def _without_updates(machine: Array, updates: Sequence[int]) -> Array:
    """Remove large shifts at driver updates, since peers may share the driver that slowed us."""
    machine = machine.copy()
    for run in updates:
        before, after = machine[:run][-_SHORT_BASELINE:], machine[run:][:_SHORT_BASELINE]
        if abs(shift := np.median(after) - np.median(before)) > _SMALLEST_JUMP:
            machine[run:] -= shift
    return machine
