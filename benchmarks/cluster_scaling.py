"""Simulated: trials per second on one Dask worker and on eight, and what eight cost the search.

    python benchmarks/cluster_scaling.py FOLDER/gemm-RTX_3090.json.gz

The scheduler, the workers and the search are real, each a process on 127.0.0.1. The devices are
not: each sleeps as long as the Kernel Tuner cache says that a config took to compile and time, and
answers with the recorded time. Quality is replayed without sleeping, with a batch in flight for
each device, and is the mean over the seeds.
"""

import argparse
import gzip
import importlib
import json
import logging
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, cast

from autotune import Error, Target, ops, paths
from autotune.cli.output import show, show_table
from autotune.devices import DeviceInfo
from autotune.measure import cluster, dask_worker
from autotune.measure.batch import Batch, Outcome
from autotune.measure.case import Case
from autotune.measure.runner import Runner
from autotune.ops.workload import Workload
from autotune.records import ErrorNumber
from autotune.search.recorded import Recording, read_recording
from autotune.search.replay import fractions_of_optimum
from autotune.search.search_space import Candidate
from autotune.search.task_scheduler import TaskScheduler
from autotune.search.tuner import BATCH, Tuner
from autotune.search.tuning import tune_all

HOST, START_SECONDS = "127.0.0.1", 120
TARGET = "cuda -model=replayed -max_num_threads=1024 -max_shared_memory_per_block=49152"
BUDGETS = (50, 100)
MUST_REACH = 6.5 / 8  # of linear scaling


class Trial(NamedTuple):
    seconds: float  # of the kernel
    cost: float  # of compiling and timing it


class ReplayedRunner:
    info = DeviceInfo("cuda:0", "replayed", "sleep", "", Target(TARGET), 2**34, 2**34)

    def __init__(self, cache: Path) -> None:
        recording = read_recording(cache)
        with (gzip.open if cache.suffix == ".gz" else open)(cache, "rb") as file:
            entries = json.load(file)["cache"]
        self._trials = {}
        for candidate, key in recording.keys.items():
            cost = sum(entries[key].get(part, 0) for part in ("compile_time", "benchmark_time"))
            defines = frozenset((name, str(value)) for name, value in candidate.config.items())
            self._trials[defines] = Trial(recording.seconds[candidate], cost / 1e3)

    def measure(self, batch: Batch, case: Case) -> Iterator[tuple[int, Outcome]]:
        for position, program in enumerate(batch.programs):
            trial = self._trials[frozenset(re.findall(r"#define (\w+) (.*)", program.source))]
            time.sleep(0 if batch.alternate else trial.cost)  # Re-measurement is not counted.
            error = ErrorNumber.RUNTIME if trial.seconds == math.inf else ErrorNumber.NONE
            yield position, Outcome(trial.seconds, error, spent=trial.cost)

    def close(self) -> None:
        pass


def as_workload(recording: Recording) -> Workload:
    [(template, space)] = recording.search_space.spaces.items()
    return ops.custom(
        name="replayed",
        source="",
        inputs={"x": ((1024,), "float32")},
        output=((1024,), "float32"),
        knobs={name: knob.values for name, knob in space.knobs.items()},
        reference=lambda x: x,
        launch=lambda config: ((1,), (1,)),
        restrict=lambda config: Candidate(template, config) in recording.keys,
    )


@contextmanager
def started(cache: Path, workers: int, folder: Path) -> Iterator[str]:
    """Start a cluster, and yield its scheduler's address once all workers have joined."""
    processes: list[subprocess.Popen[bytes]] = []
    file, said = folder / f"scheduler-{workers}.json", folder / "stderr"
    deadline = time.monotonic() + START_SECONDS

    def start(*arguments: object) -> None:
        with said.open("ab") as stderr:
            command = [sys.executable, *map(str, arguments)]
            processes.append(subprocess.Popen(command, stderr=stderr))

    def wait() -> None:
        if time.monotonic() > deadline or any(each.poll() is not None for each in processes):
            raise Error(f"the cluster did not start:\n{said.read_text()[-2000:]}")
        time.sleep(0.5)

    try:
        where = ["--host", HOST, "--port", 0, "--dashboard-address", f"{HOST}:0", "--no-dashboard"]
        start("-m", "distributed.cli.dask_scheduler", *where, "--scheduler-file", file)
        while not (file.exists() and file.read_text().endswith("}")):
            wait()
        address = json.loads(file.read_text())["address"]
        for _ in range(workers):
            start(__file__, cache, "--serve", address)
        while len(cluster.worker_devices(address)) < workers:
            wait()
        yield address
    finally:
        for process in processes:
            process.kill()
            process.wait()


def rates(workload: Workload, address: str, trials: int, log: Path) -> tuple[float, float]:
    """Return the trials per second, and the mean number of devices that were busy."""
    moments: dict[int, float] = {}

    def note(tuning: TaskScheduler) -> None:
        moments.setdefault(tuning.trials, time.monotonic())

    tune_all([workload], cluster.ClusterPool(address, TARGET), log, None, note, trials=trials)
    done = max(moments)
    lines = log.read_text().splitlines()[:done]
    slept = sum(json.loads(line)["result"][2] for line in lines)
    seconds = moments[done] - moments[0]
    return done / seconds, slept / seconds


def quality(recording: Recording, devices: int, trials: int, seed: int) -> float:
    tuner, visited = Tuner(recording.search_space, seed=seed), list[Candidate]()
    in_flight: deque[list[Candidate]] = deque()
    while remaining := trials - len(visited):
        if len(in_flight) == devices:
            for candidate in in_flight.popleft():
                tuner.observe(candidate, recording.seconds[candidate])
        if not (batch := tuner.propose(min(BATCH, remaining), remaining)):
            break
        in_flight.append(batch)
        visited += batch
    return fractions_of_optimum(recording, visited)[-1]


def show_scaling(cache: Path, recording: Recording, most: int, trials_each: int) -> bool:
    """Print the rates with one worker and with many, and return whether they scale enough."""
    importlib.import_module("xgboost")  # or the first run alone would pay for that
    workload, measured = as_workload(recording), {}
    with tempfile.TemporaryDirectory() as name:
        paths.REFERENCE_LOGS = folder = Path(name)
        os.environ["AUTOTUNE_HOME"] = name
        os.environ.pop("AUTOTUNE_LOGS", None)
        for workers in 1, most:
            with started(cache, workers, folder) as address:
                log = folder / "trials.log"
                measured[workers] = rates(workload, address, workers * trials_each, log)
                log.unlink()
    rows = [[n, n * trials_each, *(f"{x:.2f}" for x in both)] for n, both in measured.items()]
    show_table(["workers", "trials", "trials per second", "devices busy"], rows)
    # The two runs try different configs, whose costs differ. Busy time is free of that.
    speedup, busier = (many / one for one, many in zip(*measured.values(), strict=True))
    show(f"{speedup:.2f}× the trials per second, and {busier:.2f}× the devices busy")
    show(f"Both must reach {MUST_REACH * most:.3g}×.\n")
    return bool(min(speedup, busier) >= MUST_REACH * most)


def show_quality(recording: Recording, most: int, seeds: range) -> None:
    rows = [
        [n, *(f"{fmean(quality(recording, n, b, seed) for seed in seeds):.3f}" for b in BUDGETS)]
        for n in (1, most)
    ]
    show_table(["workers", *(f"fraction of optimum at {each}" for each in BUDGETS)], rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cache", type=Path, help="with compile_time and benchmark_time")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--trials", type=int, default=48, help="for each worker")
    parser.add_argument("--seeds", type=int, default=10, help="for quality")
    parser.add_argument("--quality-only", action="store_true", help="start no cluster")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    logging.getLogger("distributed").setLevel(logging.WARNING)
    if options.serve:
        runner = cast(Runner, ReplayedRunner(options.cache))
        dask_worker.serve(options.serve, runner, HOST, insecure=True, on_ready=lambda address: None)
        return 0
    if min(options.workers - 1, options.trials, options.seeds) < 1:
        parser.error("--workers must be at least 2, and --trials and --seeds at least 1")

    recording = read_recording(options.cache)
    show(f"Simulated devices that replay {options.cache.name}")
    scales = options.quality_only or show_scaling(
        options.cache, recording, options.workers, options.trials
    )
    show_quality(recording, options.workers, range(options.seeds))
    return 0 if scales else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Error as error:
        sys.exit(f"error: {error}")
