"""This module times the alternatives to a model's decisions, and logs the choice."""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from autotune.errors import Error
from autotune.graph.baseline import Baseline
from autotune.graph.decisions import RULE, SPACE, Forced, logged
from autotune.graph.packing import digest
from autotune.graph.remeasurement import Assignment, time_assignments, totals
from autotune.graph.variants import Variant, specialised_workloads, variants_of
from autotune.measure.runner import exclusive_use
from autotune.measure.turns import is_faster, paired_medians
from autotune.records import Record, line, writing
from autotune.records.index import LogIndex
from autotune.records.record import WholeModel
from autotune.search.settings import Settings

_SHARE_OF_TIME = 0.25  # No alternative is started after this share of the time.
_LEAST_GAIN = 0.02  # An alternative must save this share of the model's time.


class Alternative(NamedTuple):
    """These are the model's seconds, summed over its sizes, without this value and with it."""

    decision: str
    value: str
    before: float
    after: float
    is_kept: bool


def decide(
    baseline: Baseline, settings: Settings, seconds_left: float, tell: Callable[[str], None]
) -> tuple[Baseline, list[Alternative]]:
    """Return the baseline with the best decisions, and what was tried."""
    model, linker = baseline.compiler.whole_model, baseline.compiler.linker
    record, contest = logged(model, linker), _Contest(baseline, tell)
    if record and record.digest != _sizes_digest(baseline.variants) and not settings.retune:
        # A change would leave those sizes untuned.
        tell("Keeping the layout and fusion that were chosen at other sizes; see --retune")
    elif not settings.template and not linker.target.is_emulated:
        contest.run(_SHARE_OF_TIME * seconds_left)
    if contest.tried:
        writing.append(settings.log, [contest.log_line()])
    elif record and not (
        settings.log.exists() and record in LogIndex(settings.log).records(model.key)
    ):
        writing.append(settings.log, [record.text])  # The log's configs are of no use without it.
    return contest.best, contest.tried


class _Contest:
    """Each alternative in turn is timed against the best so far."""

    def __init__(self, baseline: Baseline, tell: Callable[[str], None]) -> None:
        self.best, self.tried, self._tell = baseline, list[Alternative](), tell
        self._seen = [specialised_workloads(baseline.variants)]
        assert baseline.compiler.linker.info
        self._device = baseline.compiler.linker.info

    def run(self, seconds: float) -> None:
        stop = time.monotonic() + seconds
        for name in SPACE.knobs:
            for value, forced in _alternatives(self.best.variants, name).items():
                if time.monotonic() > stop:
                    return
                try:
                    self._try(name, value, forced, stop)
                except Exception as error:  # Whatever fails here, the model runs without it.
                    warnings.warn(f"{name}={value} is left out: {error}", stacklevel=1)

    def log_line(self) -> str:
        compiler, last = self.best.compiler, self.tried[-1]
        record = Record(
            compiler.whole_model,
            compiler.linker.target,
            WholeModel.op,
            dict.fromkeys(SPACE.knobs, RULE) | dict(compiler.decided),
            last.after if last.is_kept else last.before,
            timestamp=time.time(),
            is_retiming=True,
            is_in_network=True,
            digest=_sizes_digest(self.best.variants),
            runtime=self._device.runtime,
        )
        return line.encode(record, SPACE, self._device, spent=0)

    def _try(self, name: str, value: str, forced: Forced, stop: float) -> None:
        best, compiler = self.best, self.best.compiler
        # The weights that only the alternative needs are freed with its linker.
        linker = replace(compiler.linker, constants=dict(compiler.linker.constants))
        variants = variants_of(
            compiler.source, best.sizes, linker.target, compiler.numerics, forced
        )
        if _sizes_digest(variants) != _sizes_digest(best.variants):
            raise Error("a branch or a part of the model does not compile with it")
        if (workloads := specialised_workloads(variants)) in self._seen:
            return
        self._seen.append(workloads)
        self._tell(f"Timing the network with {name}={value}")
        networks = [each.network for each in variants if each.is_specialised]
        rival = Assignment([linker.executor(partial(replace, each), "") for each in networks])
        old, new = self._timed(rival, (stop - time.monotonic()) / len(SPACE.knobs))
        if is_kept := is_faster(new, old, _LEAST_GAIN, deviations=2):
            # This also compiles and checks the steps that only symbolic sizes have.
            winner = Baseline(replace(compiler, linker=linker, forced=forced), best.sizes, variants)
            if fault := best.fault_in(rival) if best.doubt else winner.doubt:
                raise Error(fault)
            self.best = winner
        before, after = paired_medians([old, new])
        self.tried.append(Alternative(name, value, before, after, is_kept))

    def _timed(self, rival: Assignment, seconds: float) -> list[list[float]]:
        both = [self.best.specialised(self.best.assignment), rival]
        with exclusive_use(self._device):
            return [*map(totals, time_assignments(both, Assignment.time_whole, seconds))]


def _alternatives(variants: Sequence[Variant], name: str) -> dict[str, Forced]:
    """Return what to force for each value that would change some variant."""
    asked = [each.network.decisions for each in variants if each.is_specialised]
    return {forced.get(name, RULE): forced for each in asked for forced in each.alternatives(name)}


def _sizes_digest(variants: Sequence[Variant]) -> str:
    """Return a hash of what is timed: the inputs' shapes in each size, branch and part."""
    networks = [each.network for each in variants if each.is_specialised]
    shapes = sorted([view.shape for view in each.inputs.values()] for each in networks)
    return digest(str(shapes).encode())[:16]
