"""How near does the search come to the optimum of spaces that were measured exhaustively?

    python benchmarks/search_quality.py FOLDER --picture docs/search.png

FOLDER holds Kernel Tuner cache files named KERNEL-DEVICE.json.gz, from the FAIR Benchmark Hub for
Auto-Tuning (Willemsen, van Nieuwpoort and van Werkhoven; doi:10.5281/zenodo.15364124). A space's
history is every other file of its kernel. Nothing is timed but the search's own cost, so the
fractions do not depend on how busy the machine is.
"""

import argparse
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np

from autotune import Error
from autotune.cli.output import show, show_table
from autotune.search.recorded import Recording, read_recording
from autotune.search.replay import fractions_of_optimum, replay
from autotune.tensor import Array

BASELINE_SPACES = (
    "convolution-A100",
    "convolution-MI250X",
    "dedispersion-MI250X",
    "gemm-RTX_2080_Ti",
    "gemm-RTX_3090",
)
BUDGETS = (10, 25, 50, 100)
COLD, WARM, RANDOM = "no history", "with history", "random"
COLOURS = {WARM: "#d55e00", COLD: "#0072b2", RANDOM: "#777777"}

read = cache(read_recording)


def curves(path: Path, trials: int, seeds: range, way: str) -> Array:
    """Return the fraction of the optimum after each trial, with a row for each seed."""
    recording, history = read(path), histories(path) if way == WARM else []
    tuner = "random" if way == RANDOM else "xgb"
    runs = [replay(recording, trials, seed=seed, strategy=tuner, history=history) for seed in seeds]
    rows = [fractions_of_optimum(recording, visited) for visited in runs]
    return np.array([row + row[-1:] * (trials - len(row)) for row in rows])


def histories(path: Path) -> list[Recording]:
    kernel = path.name.partition("-")[0]
    return [read(each) for each in sorted(path.parent.glob(f"{kernel}-*.json.gz")) if each != path]


def draw(longest: dict[str, dict[str, Array]], picture: Path) -> None:
    from matplotlib.figure import Figure

    panels = {**longest, "mean of the spaces": {}}
    for way in COLD, RANDOM:
        panels["mean of the spaces"][way] = np.mean([ways[way] for ways in longest.values()], 0)
    rows = -(-len(panels) // 3)
    figure = Figure(figsize=(10, 2.8 * rows + 0.4), layout="constrained")
    for place, (name, ways) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(
            rows, 3, place, title=name, xlim=(0, BUDGETS[-1]), ylim=(0.4, 1.01)
        )
        for way, fractions in ways.items():
            trials = np.arange(1, fractions.shape[1] + 1)
            axes.plot(trials, fractions.mean(axis=0), color=COLOURS[way], label=way)
            quartiles = np.quantile(fractions, [0.25, 0.75], axis=0)
            axes.fill_between(trials, *quartiles, color=COLOURS[way], alpha=0.15, linewidth=0)
        axes.grid(alpha=0.3)
    figure.axes[0].legend(loc="lower right")
    figure.supxlabel("trials")
    figure.supylabel("fraction of optimum")
    figure.savefig(picture, dpi=100)


def show_goals(reached: dict[str, dict[int, dict[str, Array]]]) -> bool:
    """Print the goals, and return whether all were reached."""

    def mean(way: str, trials: int, spaces: list[str]) -> float:
        return float(np.mean([reached[way][trials][name] for name in spaces]))

    every, helped = list(reached[COLD][100]), list(reached[WARM][100])
    goals = [
        ("at 50 trials", mean(COLD, 50, every), 0.91),
        ("at 100 trials", mean(COLD, 100, every), 0.96),
    ]
    if helped:
        worst = min(mean(WARM, 100, [name]) - mean(COLD, 100, [name]) for name in helped)
        goals += [
            (
                "with history at 25, against 50 without",
                mean(WARM, 25, helped),
                mean(COLD, 50, helped),
            ),
            ("least gain from history on a space, at 100", worst, -0.03),
        ]
    rows = [
        [name, f"{value:.3f}", f"{least:.3f}", "met" if value >= least else "MISSED"]
        for name, value, least in goals
    ]
    show_table(["goal", "measured", "must reach", ""], rows)
    return all(value >= least for _, value, least in goals)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the cache files are")
    parser.add_argument("--spaces", nargs="+", default=BASELINE_SPACES, metavar="NAME")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--picture", type=Path, help="draw the curves here; needs matplotlib")
    options = parser.parse_args()
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    seeds = range(options.first_seed, options.first_seed + options.seeds)

    # The search plans for its budget, so each figure comes from runs of that very length.
    reached: dict[str, dict[int, dict[str, Array]]] = {
        way: {trials: {} for trials in BUDGETS} for way in (COLD, WARM, RANDOM)
    }
    longest: dict[str, dict[str, Array]] = {}
    costs = []
    for name in options.spaces:
        path = options.folder / f"{name}.json.gz"
        read(path)
        for way in (COLD, WARM, RANDOM) if histories(path) else (COLD, RANDOM):
            for trials in BUDGETS:
                started = time.process_time()
                fractions = curves(path, trials, seeds, way)
                reached[way][trials][name] = fractions[:, -1]
            costs.append((time.process_time() - started) / fractions.size)
            longest.setdefault(name, {})[way] = fractions

    for way, budgets in reached.items():
        if names := list(budgets[100]):
            tables = [np.array(list(spaces.values())) for spaces in budgets.values()]
            rows = [
                [name, *(f"{t[row].mean():.3f}" for t in tables)] for row, name in enumerate(names)
            ]
            rows.append(["mean", *(f"{table.mean():.3f}" for table in tables)])
            errors = [
                np.sqrt(table.var(axis=1).sum() / len(seeds)) / len(names) for table in tables
            ]
            rows.append(["standard error", *(f"{error:.3f}" for error in errors)])
            show_table([way, *map(str, BUDGETS)], rows)
            show()
    show(f"The search took at most {1e3 * max(costs):.0f} ms of CPU time a trial.\n")
    if options.picture:
        draw(longest, options.picture)
    return 0 if show_goals(reached) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Error as error:
        sys.exit(f"error: {error}")
