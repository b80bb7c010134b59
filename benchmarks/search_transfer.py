"""How much does history help a live search? Run it on an idle machine.

    python benchmarks/search_transfer.py FOLDER

ResNet-18's first four distinct layers are tuned. Each later convolution is then tuned twice for
each seed: cold, and with those four as its only history. Shipped logs and the per-user store are
left out of both.

The searches are `tune`'s own, over the whole space. But a kernel is timed only once, in turns with
its layer's default as a yardstick, and every search that tries it gets that time. So both ways
are judged on the same figures, and drift in the machine's speed cancels. Seeds are added until the
time is spent. FOLDER keeps the table, and a second run on it goes on to more seeds.
"""

import argparse
import itertools
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import autotune
from autotune import devices, paths
from autotune.cli.output import show, show_table, tell
from autotune.cores import usable_cores
from autotune.devices.executable import Executable
from autotune.graph.builtin import NETWORKS
from autotune.measure.batch import Batch, Outcome
from autotune.measure.case import Case
from autotune.measure.check import Checker
from autotune.measure.turns import time_in_turns
from autotune.ops.workload import Workload
from autotune.plan import Program
from autotune.search.tuning import tune_all
from autotune.templates import templates_for

FIRST_LAYERS, MARGIN, MUST_REACH = 4, 1.05, 0.5
TURNS, TURN_SECONDS = 9, 0.003


class TablePool:
    """This pool answers for one layer from a table, and times only what the table lacks."""

    def __init__(self, layer: Workload, target: str, table: dict[str, float]) -> None:
        self.target, self.info = devices.require_device(target)
        self.layer, self.table, self._device = layer, table, devices.open_device(self.info)
        self._checker = Checker(self._device, Case.of(layer))
        template = templates_for(layer, self.target)[0]
        default = template.program(template.default)
        self._yardstick = self._checked(self._compiled(default))
        self.default_seconds = table.setdefault(
            default.digest, min(self._device.time(self._yardstick, 20) for _ in range(TURNS))
        )
        self._outcomes: list[tuple[Batch, int, Outcome]] = []

    def has_idle_device(self) -> bool:
        return not self._outcomes

    def submit(self, batch: Batch, case: Case) -> None:
        if new := {each.digest: each for each in batch.programs if each.digest not in self.table}:
            with ThreadPoolExecutor(usable_cores()) as threads:
                compiled = list(threads.map(self._compiled, new.values()))
            runs = [self._yardstick, *map(self._checked, compiled)]
            calls = max(3, math.ceil(TURN_SECONDS / self.default_seconds))
            turns = time_in_turns(runs, partial(self._device.time, calls=calls), TURNS)
            ratios = np.median(np.divide(turns[1:], turns[0]), axis=1)
            self.table |= zip(new, (ratios * self.default_seconds).tolist(), strict=True)
        for position, program in enumerate(batch.programs):
            self._outcomes.append((batch, position, Outcome(self.table[program.digest])))

    def next_outcome(self) -> tuple[Batch, int, Outcome]:
        return self._outcomes.pop(0)

    def close(self) -> None:
        """The table serves the next search too."""

    def _compiled(self, program: Program) -> Executable:
        return Executable(self._device, program, self.target)

    def _checked(self, executable: Executable) -> Callable[[], None]:
        buffers, fault = self._checker.check(executable)
        if fault:
            raise autotune.Error(f"a config of {self.layer} is wrong: {fault}")
        return partial(executable.run, buffers)


def search(pool: TablePool, log: Path, logs: list[Path], trials: int, seed: int) -> list[float]:
    """Return the seconds of each trial."""
    [task] = tune_all([pool.layer], pool, log, logs, trials=trials, seed=seed).tasks.values()
    return [record.seconds for record in task.trials]


def report(pools: list[TablePool], seconds: np.ndarray) -> bool:
    """Show the figures of `seconds[seed, layer, way, trial]`, and return whether they suffice."""
    seeds, _, _, trials = seconds.shape
    best = np.array([min(pool.table.values()) for pool in pools])[:, None, None]
    speed = best / np.minimum.accumulate(seconds, axis=-1)
    needed = 1 + (speed < 1 / MARGIN).sum(axis=-1)
    marks = sorted({1, min(4, trials), (trials + 1) // 2, trials})

    def row(label: str, layers: slice) -> list[str]:
        speeds, counts = speed[:, layers].mean(axis=(0, 1)), needed[:, layers].mean(axis=(0, 1))
        pairs = ["{:.2f} / {:.2f}".format(*speeds[:, mark - 1]) for mark in marks]
        return [label, *pairs, "{:.1f} / {:.1f}".format(*counts)]

    labels = [str(pool.layer).removeprefix("ops.conv2d") for pool in pools]
    rows = [row(label, slice(place, place + 1)) for place, label in enumerate(labels)]
    headings = ["layer", *(f"after {mark}" for mark in marks), "trials to 5%"]
    show_table(headings, [*rows, row("mean", slice(None))])
    show(f"Each cell is cold / warm, a mean of {seeds} seeds. Speeds are shares of the best known.")
    show(f"A search that never came within 5% counts as {trials + 1} trials.")
    cold, warm = needed.sum(axis=1).T
    ratio = warm.sum() / cold.sum()
    spread = statistics.stdev((warm - ratio * cold).tolist()) / cold.mean() / math.sqrt(seeds)
    show(f"With history it took {ratio:.2f} ± {spread:.2f} of the trials; the goal is {MUST_REACH}")
    start = (seconds[:, :, 0, 0] / seconds[:, :, 1, 0]).min()
    show(f"Its worst first trial had {start:.2f} of the default's speed; the goal is 1")
    return bool(ratio <= MUST_REACH and start >= 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the table of times")
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--first-trials", type=int, default=32, help="for each of the first four")
    parser.add_argument("--trials", type=int, default=20, help="for each later layer, each way")
    parser.add_argument("--layers", type=int, default=7, help="how many of the later ones")
    parser.add_argument("--minutes", type=float, default=5, help="though two seeds always run")
    options = parser.parse_args()
    if min(options.first_trials, options.trials, options.layers) < 1:
        parser.error("--first-trials, --trials and --layers must each be at least 1")
    deadline = time.monotonic() + 60 * options.minutes
    options.folder.mkdir(parents=True, exist_ok=True)
    stored = options.folder / f"{devices.require_device(options.target)[0].kind.name}-times.json"
    tables = json.loads(stored.read_text()) if stored.exists() else {}

    with tempfile.TemporaryDirectory() as scratch:
        paths.REFERENCE_LOGS = Path(scratch, "no-reference-logs")
        paths.REFERENCE_LOGS.mkdir()
        os.environ["AUTOTUNE_HOME"] = str(Path(scratch, "home"))
        os.environ.pop("AUTOTUNE_LOGS", None)
        layers = [x for x in dict.fromkeys(NETWORKS["resnet18"]().layers) if x.op == "conv2d"]
        pools = [
            TablePool(layer, options.target, tables.setdefault(str(layer), {}))
            for layer in layers[: FIRST_LAYERS + options.layers]
        ]
        history, later = Path(scratch, "first.log"), pools[FIRST_LAYERS:]
        for pool in pools[:FIRST_LAYERS]:
            search(pool, history, [], options.first_trials, seed=0)
        names, seconds = (Path(scratch, f"{number}.log") for number in itertools.count()), []
        for seed in itertools.count():
            tell(f"seed {seed}")
            started, run = time.monotonic(), partial(search, trials=options.trials, seed=seed)
            seconds.append([[run(p, next(names), h) for h in ([], [history])] for p in later])
            stored.write_text(json.dumps(tables))
            if seed and 2 * time.monotonic() - started > deadline:
                break
    return 0 if report(later, np.array(seconds)) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except autotune.Error as error:
        sys.exit(f"error: {error}")
