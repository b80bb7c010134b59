"""How many trials does history save, live? Run it on an idle machine.

    python benchmarks/search_transfer.py FOLDER

ResNet-18's first four distinct layers are tuned. Each later convolution is then tuned twice: cold,
and with those four as its only history. Shipped logs and the per-user store are left out of both.

One timing is too noisy for a 5% margin. So every config that led either search or was re-measured
by it is timed again, in turns with the others. The fastest is the best known, and a search's
figure is its first trial within 5% of that. FOLDER is left with the logs.
"""

import argparse
import math
import os
import sys
import time
from contextlib import closing
from pathlib import Path

import autotune
from autotune import paths
from autotune.cli.output import duration, show, show_table, tell
from autotune.graph.builtin import NETWORKS
from autotune.measure.batch import Batch
from autotune.measure.case import Case
from autotune.measure.local import LocalPool
from autotune.measure.turns import paired_medians
from autotune.ops.workload import Workload
from autotune.records import ErrorNumber, Record
from autotune.templates import templates_for

FIRST_LAYERS, MARGIN, MUST_REACH = 4, 1.05, 0.5
ROUNDS = 5  # of timing in turns; after one, copies of a kernel can still differ by the margin


def trials_of(records: list[Record]) -> list[Record]:
    return [r for r in records if not r.is_retiming and r.error != ErrorNumber.INVALID_CONFIG]


def contenders(records: list[Record]) -> list[Record]:
    """Return the records that were the best so far, and those that were re-measured."""
    best, found = math.inf, []
    for record in records:
        if record.seconds < best or (record.is_retiming and not record.error):
            best = min(best, record.seconds)
            found.append(record)
    return found


def timed_in_turns(layer: Workload, records: list[Record], target: str) -> dict[str, float]:
    """Time the records' configs in turns, and return their seconds by config key."""
    distinct = list({record.config_key: record for record in records}.values())
    with closing(LocalPool(target, None)) as pool:
        templates = {each.name: each for each in templates_for(layer, pool.target)}
        programs = [templates[record.template].program(record.config) for record in distinct]
        case, samples = Case.of(layer), [[] for _ in programs]
        for _ in range(ROUNDS):
            pool.submit(Batch(pool.target, programs, timeout=10, alternate=True), case)
            for _, position, outcome in (pool.next_outcome() for _ in programs):
                samples[position].append(outcome.seconds)
    keys = [record.config_key for record in distinct]
    return dict(zip(keys, paired_medians(samples), strict=True))


def trials_needed(records: list[Record], seconds: dict[str, float]) -> int | None:
    near = {key for key, taken in seconds.items() if taken <= MARGIN * min(seconds.values())}
    numbered = enumerate(trials_of(records), 1)
    return next((number for number, record in numbered if record.config_key in near), None)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a new folder for the logs")
    parser.add_argument("--target", default="opencl -device=cpu")
    parser.add_argument("--first-trials", type=int, default=32, help="for each of the first four")
    parser.add_argument("--trials", type=int, default=28, help="for each later layer, each way")
    parser.add_argument("--layers", type=int, default=7, help="how many of the later ones")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    folder: Path = options.folder
    if folder.exists() and any(folder.iterdir()):
        parser.error(f"{folder} is not empty")
    if min(options.first_trials, options.trials, options.layers) < 1:
        parser.error("--first-trials, --trials and --layers must each be at least 1")
    paths.REFERENCE_LOGS = folder / "no-reference-logs"
    paths.REFERENCE_LOGS.mkdir(parents=True)
    os.environ["AUTOTUNE_HOME"] = str(folder / "home")
    os.environ.pop("AUTOTUNE_LOGS", None)

    clocks = {time.monotonic: 0.0, time.process_time: 0.0}

    def tune(layer: Workload, trials: int, log: Path, logs: list[Path]) -> list[Record]:
        tell(f"{log.stem}: {layer}")
        started = {clock: clock() for clock in clocks}
        settings = {"trials": trials, "log": log, "logs": logs, "seed": options.seed}
        records = autotune.tune(layer, options.target, **settings).records
        for clock in clocks:
            clocks[clock] += clock() - started[clock]
        return records

    layers = [each for each in dict.fromkeys(NETWORKS["resnet18"]().layers) if each.op == "conv2d"]
    history = folder / "first.log"
    for layer in layers[:FIRST_LAYERS]:
        tune(layer, options.first_trials, history, [])

    rows: list[list[object]] = []
    totals = {"cold": 0, "warm": 0}
    for number, layer in enumerate(layers[FIRST_LAYERS:][: options.layers], FIRST_LAYERS + 1):
        runs = {
            way: tune(layer, options.trials, folder / f"{way}-{number}.log", logs)
            for way, logs in (("cold", []), ("warm", [history]))
        }
        shortlist = [record for records in runs.values() for record in contenders(records)]
        seconds = timed_in_turns(layer, shortlist, options.target)
        best = min(seconds.values())
        rows.append([str(layer).removeprefix("ops."), duration(best)])
        for way, records in runs.items():
            needed, first = trials_needed(records, seconds), trials_of(records)[0]
            totals[way] += needed or options.trials + 1
            start = best / seconds.get(first.config_key, math.inf)
            rows[-1] += [needed or f"over {options.trials}", f"{start:.2f}"]
    rows.append(["total", "", totals["cold"], "", totals["warm"], ""])
    show_table(["layer", "best known", "cold", "its trial 1", "warm", "its trial 1"], rows)
    ratio = totals["warm"] / totals["cold"]
    show("Trial 1 is given as a fraction of the best known speed.")
    show(f"A search that never came within 5% counts as {options.trials + 1} trials.")
    show(f"With history it took {ratio:.2f} of the trials; it must reach {MUST_REACH}.")
    share = clocks[time.process_time] / clocks[time.monotonic]
    show(f"The searching process, model and all, was busy for {share:.1%} of the tuning time.")
    return 0 if ratio <= MUST_REACH else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except autotune.Error as error:
        sys.exit(f"error: {error}")
