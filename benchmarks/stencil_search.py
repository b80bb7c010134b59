"""Time to come within 5% of the best config of the manual's stencil, beside Kernel Tuner.

    python -m benchmarks.stencil_search

Every config is timed once. Each tool then tunes for real, with cold caches, which gives the cost of
its start and of a trial. The searches are replayed on those times and costs, over many seeds.
Ours pays for fitting its model; Kernel Tuner's strategies are given their computing for free.
"""

import argparse
import importlib.util
import json
import math
import random
import statistics
import sys
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from autotune import devices, tune
from autotune.catalogue import user_file
from autotune.cli.output import show, show_table
from autotune.devices import pocl
from autotune.ops.user.kernel import Custom
from autotune.search.search_space import Candidate, TemplateSearchSpace
from autotune.search.task_scheduler import DEFAULT_TRIALS
from autotune.search.tuner import BATCH, Tuner
from autotune.templates import templates_for
from benchmarks.trial_rate import with_cold_caches
from tests.manual import write_examples

DEVICE = "opencl:0"  # the one that Kernel Tuner takes
NEAR, MOST_SHARE = 1.05, 0.5
# All but brute force, and those that need a package which Kernel Tuner leaves optional.
STRATEGIES = (
    *("random_sample", "genetic_algorithm", "diff_evo", "pso", "firefly_algorithm", "mls"),
    *("ordered_greedy_mls", "greedy_mls", "greedy_ils", "simulated_annealing", "dual_annealing"),
    *("basinhopping", "minimize", "bayes_opt"),
)

Times = dict[tuple[int, ...], float]  # by knob values


class Reached(BaseException):
    """This ends one of Kernel Tuner's searches. Its own handlers do not catch a BaseException."""


def manuals_stencil(folder: Path, values: int) -> Custom:
    stencil = user_file.load_one(f"{write_examples('own-kernels.md', folder)}/stencil.py:stencil")
    assert isinstance(stencil, Custom)
    return replace(stencil, knobs=tuple((name, each[:values]) for name, each in stencil.knobs))


def point(stencil: Custom, config: Any) -> tuple[int, ...]:
    return tuple(config[name] for name, _ in stencil.knobs)


def kernel_tuner(stencil: Custom, on_trial: Any, **options: Any) -> None:
    from kernel_tuner import tune_kernel

    size = stencil.output.shape[0]
    grid = np.random.default_rng(0).random(stencil.inputs["grid"].shape, np.float32)
    answer = stencil.reference(grid).astype(np.float32)
    knobs = {name: list(values) for name, values in stencil.knobs}
    tune_kernel(
        *(stencil.name, stencil.text, (size, size), [grid, np.zeros_like(answer)], knobs),
        block_size_names=["THREADS_X", "THREADS_Y"],
        grid_div_x=["THREADS_X", "TILE_X"],
        grid_div_y=["THREADS_Y", "TILE_Y"],
        restrictions=[f"THREADS_X * TILE_X <= {size}"],
        compiler_options=list(stencil.options),
        answer=[None, answer],
        atol=1e-4,
        metrics={"seen": lambda result: on_trial(result) or 0},
        lang="OpenCL",
        quiet=True,
        **options,
    )


def clock_at_each_trial(tool: str, stencil: Custom, trials: int) -> list[float]:
    if tool == "autotune":
        started = time.time()
        records = tune(stencil, device=DEVICE, trials=trials).records
        return [record.timestamp - started for record in records if not record.is_retiming]
    importlib.import_module("kernel_tuner")  # off the clock
    import pyopencl

    started, clocks = time.time(), list[float]()
    pocl.wheel.correct_processor(pyopencl.get_platforms()[0].get_devices()[0])
    search = {"strategy": "random_sample", "strategy_options": {"max_fevals": trials}}
    kernel_tuner(stencil, lambda _: clocks.append(time.time() - started), **search)
    return clocks


def costs(tool: str, values: int) -> tuple[float, float]:
    """Return the seconds that a tool takes to start, and for each trial."""
    module = "-m", "benchmarks.stencil_search"
    clocks = json.loads(with_cold_caches(tool, *module, "--only", tool, "--values", str(values)))
    each, start = statistics.linear_regression(range(1, len(clocks) + 1), clocks)
    return max(start, 0), each


def our_trials(stencil: Custom, times: Times, seed: int) -> int:
    [template] = templates_for(stencil, devices.require_device(None, DEVICE)[0])
    default = Candidate(template.name, {name: values[0] for name, values in stencil.knobs})
    tuner = Tuner(TemplateSearchSpace([template]), seed=seed, starts=[default])
    trials, near = 0, NEAR * min(times.values())
    while batch := tuner.propose(BATCH, max(DEFAULT_TRIALS - trials, 0) or None):
        for candidate in batch:
            trials, seconds = trials + 1, times[point(stencil, candidate.config)]
            if seconds <= near:
                return trials
            tuner.observe(candidate, seconds)
    raise AssertionError("the search ended before it had tried every config")


def their_trials(stencil: Custom, times: Times, cache: Path, strategy: str, seed: int) -> float:
    """Count a strategy's trials. If it stops short it starts again, and only new configs count."""
    seen, near = set(), NEAR * min(times.values())

    def on_trial(result: dict[str, Any]) -> None:
        seen.add(tried := point(stencil, result))
        if times.get(tried, math.inf) <= near:
            raise Reached

    random.seed(seed)
    np.random.seed(seed)
    search = {"strategy": strategy, "strategy_options": {"max_fevals": len(times)}}
    try:
        for _ in range(3):
            kernel_tuner(stencil, on_trial, cache=str(cache), simulation_mode=True, **search)
    except Reached:
        return len(seen & times.keys())
    return math.inf


def write_cache(stencil: Custom, times: Times, path: Path) -> None:
    knobs, spent = dict(stencil.knobs), ("compile_time", "verification_time", "benchmark_time")
    entries = {
        ",".join(map(str, values)): dict(zip(knobs, values, strict=True), time=1e3 * seconds)
        | dict.fromkeys(spent, 0)
        for values, seconds in times.items()
    }
    head = {"device_name": DEVICE, "kernel_name": stencil.name, "objective": "time"}
    space = {"problem_size": stencil.output.shape, "tune_params_keys": list(knobs)}
    path.write_text(json.dumps({**head, **space, "tune_params": knobs, "cache": entries}, indent=0))


def compare(stencil: Custom, folder: Path, options: argparse.Namespace) -> float:
    """Return our time divided by that of Kernel Tuner's best strategy."""
    log, seeds = options.log or folder / "all.log", range(options.seeds)
    records = tune(stencil, device=DEVICE, tuner="random", trials=10_000, log=log).records
    times = {point(stencil, r.config): r.seconds for r in records if not r.is_retiming}
    near = sum(seconds <= NEAR * min(times.values()) for seconds in times.values())
    show(f"{near} of {len(times)} configs are within 5% of {1e6 * min(times.values()):.0f} µs")
    write_cache(stencil, times, cache := folder / "cache.json")

    def row(name: str, trials: list[float], cost: tuple[float, float]) -> tuple[float, list[str]]:
        seconds = cost[0] + cost[1] * (median := statistics.median(trials))
        return seconds, [name, f"{median:g}", *(f"{each:.2f}" for each in (*cost, seconds))]

    our_cost, their_cost = (costs(tool, options.values) for tool in ("autotune", "Kernel Tuner"))
    ours = row("autotune", [our_trials(stencil, times, seed) for seed in seeds], our_cost)
    with warnings.catch_warnings(action="ignore"):
        theirs = sorted(
            row(name, [their_trials(stencil, times, cache, name, s) for s in seeds], their_cost)
            for name in STRATEGIES
        )
    headings = ["search", "median trials", "start, s", "a trial, s", "seconds"]
    show_table(headings, [cells for _, cells in (ours, *theirs)])
    return ours[0] / theirs[0][0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=15)
    parser.add_argument("--values", type=int, default=4, choices=range(2, 5), help="of each knob")
    parser.add_argument("--log", type=Path, help="keep the configs' times here, and reuse them")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    if not importlib.util.find_spec("kernel_tuner"):
        parser.error("the peer is missing: pip install kernel_tuner")
    with tempfile.TemporaryDirectory() as folder:
        stencil = manuals_stencil(Path(folder), options.values)
        if options.only:
            clocks = clock_at_each_trial(options.only, stencil, trials=2 * options.values**2)
            print(json.dumps(clocks))
            return 0
        share = compare(stencil, Path(folder), options)
    show(f"{share:.2f} of the time of Kernel Tuner's best; it must be at most {MOST_SHARE}")
    return 0 if share <= MOST_SHARE else 1


if __name__ == "__main__":
    sys.exit(main())
