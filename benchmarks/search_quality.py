"""How near does the search come to the optimum of spaces that were measured exhaustively?

    python benchmarks/search_quality.py FOLDER --picture docs/search.png

FOLDER holds Kernel Tuner cache files named KERNEL-DEVICE.json.gz, from the FAIR Benchmark Hub for
Auto-Tuning (Willemsen, van Nieuwpoort and van Werkhoven; doi:10.5281/zenodo.15364124). A space's
history is every other file of its kernel. Nothing is timed but the search's own cost, so the
fractions do not depend on how busy the machine is. The search was developed on seeds from 1000 up,
so the default seeds played no part in its design.
"""

import argparse
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np

from autotune import Error
from autotune.cli.output import show, show_table
from autotune.cores import usable_cores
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


Curves = dict[str, dict[str, Array]]  # By way and space, a row for each seed and a column a trial.


def curve(path: Path, way: str, seed: int) -> tuple[list[float], float]:
    """Return the fraction of the optimum after each trial, and the CPU seconds of a trial.

    A shorter search tries the first configs of a longer one, so one run serves every budget.
    """
    recording, history = read(path), histories(path) if way == WARM else []
    tuner, started = "random" if way == RANDOM else "xgb", time.process_time()
    visited = replay(recording, BUDGETS[-1], seed=seed, strategy=tuner, history=history)
    cost = (time.process_time() - started) / len(visited)
    fractions = fractions_of_optimum(recording, visited)
    return fractions + fractions[-1:] * (BUDGETS[-1] - len(fractions)), cost


def histories(path: Path) -> list[Recording]:
    kernel = path.name.partition("-")[0]
    return [read(each) for each in sorted(path.parent.glob(f"{kernel}-*.json.gz")) if each != path]


def draw(curves: Curves, picture: Path) -> None:
    from matplotlib.figure import Figure

    panels = {
        name: {way: spaces[name] for way, spaces in curves.items() if name in spaces}
        for name in curves[COLD]
    }
    panels["mean of the spaces"] = {
        way: np.mean(list(curves[way].values()), axis=0) for way in (COLD, RANDOM)
    }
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


def mean_and_error(spaces: list[Array], trials: int) -> tuple[float, float]:
    """Return the mean over spaces and seeds after `trials`, and its standard error."""
    table = np.array([fractions[:, trials - 1] for fractions in spaces])
    seeds = table.shape[1]
    return table.mean(), np.sqrt(table.var(axis=1).sum() / max(seeds - 1, 1)) / len(spaces)


def show_way(way: str, spaces: dict[str, Array]) -> None:
    rows = [
        [name, *(f"{fractions[:, trials - 1].mean():.3f}" for trials in BUDGETS)]
        for name, fractions in spaces.items()
    ]
    figures = [mean_and_error(list(spaces.values()), trials) for trials in BUDGETS]
    rows.append(["mean", *(f"{mean:.3f}" for mean, _ in figures)])
    rows.append(["standard error", *(f"{error:.3f}" for _, error in figures)])
    show_table([way, *map(str, BUDGETS)], rows)
    show()


def show_goals(curves: Curves) -> bool:
    """Print the goals, and return whether all were reached."""
    cold, warm = list(curves[COLD].values()), list(curves[WARM].values())
    goals = [
        ("at 25 trials", mean_and_error(cold, 25), 0.84),
        ("at 50 trials", mean_and_error(cold, 50), 0.95),
        ("at 100 trials", mean_and_error(cold, 100), 0.96),
    ]
    if warm:
        gains = [fractions - curves[COLD][name] for name, fractions in curves[WARM].items()]
        least_gain = {n: min(mean_and_error([gain], n) for gain in gains) for n in (50, 100)}
        cold_twins = [curves[COLD][name] for name in curves[WARM]]
        goals += [
            ("with history at 10", mean_and_error(warm, 10), 0.90),
            (
                "with history at 25, against 50 without",
                mean_and_error(warm, 25),
                mean_and_error(cold_twins, 50)[0],
            ),
            ("least gain from history on a space, at 50", least_gain[50], -0.02),
            ("least gain from history on a space, at 100", least_gain[100], -0.03),
        ]
    rows = [
        [name, f"{value:.3f} ± {error:.3f}", f"{least:.3f}", "met" if value >= least else "MISSED"]
        for name, (value, error), least in goals
    ]
    show_table(["goal", "measured", "must reach", ""], rows)
    return all(value >= least for _, (value, _), least in goals)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the cache files are")
    parser.add_argument("--spaces", nargs="+", default=BASELINE_SPACES, metavar="NAME")
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--picture", type=Path, help="draw the curves here; needs matplotlib")
    options = parser.parse_args()
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    seeds = range(options.first_seed, options.first_seed + options.seeds)

    paths = {name: options.folder / f"{name}.json.gz" for name in options.spaces}
    for path in paths.values():
        read(path)  # A bad file is reported before any search runs.
    curves: Curves = {COLD: {}, WARM: {}, RANDOM: {}}
    costs = []
    with ProcessPoolExecutor(usable_cores()) as pool:
        for name, path in paths.items():
            for way in (COLD, WARM, RANDOM) if histories(path) else (COLD, RANDOM):
                rows, seconds = zip(*pool.map(partial(curve, path, way), seeds), strict=True)
                curves[way][name] = np.array(rows)
                costs.append(np.median(seconds))

    for way, spaces in curves.items():
        if spaces:
            show_way(way, spaces)
    show(f"The search took at most {1e3 * max(costs):.0f} ms of CPU time a trial.\n")
    if options.picture:
        draw(curves, options.picture)
    return 0 if show_goals(curves) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Error as error:
        sys.exit(f"error: {error}")
