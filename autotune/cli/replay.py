"""`autotune replay` runs the search on a recorded space, with no device."""

from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from autotune.cli.app import app
from autotune.cli.output import AsJson, duration, show, show_json, show_table
from autotune.errors import Error

_MILESTONES = (10, 25, 50, 100, 200, 500, 1000)


@app.command()
def replay(
    cache: Annotated[Path, typer.Argument(help="A Kernel Tuner cache file: .json or .json.gz.")],
    trials: Annotated[int, typer.Option(help="Trials of each run.")] = 100,
    seeds: Annotated[int, typer.Option(help="How many runs; their seeds count from 0.")] = 1,
    tuner: Annotated[str, typer.Option(help="xgb, random or grid.")] = "xgb",
    history: Annotated[
        list[Path] | None,
        typer.Option(help="A cache of the same kernel to learn from. May be repeated."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run the search on a recorded space, and show how near it comes to the optimum."""
    from autotune.search import replay as replays
    from autotune.search.recorded import read_recording

    for flag, number in (("--trials", trials), ("--seeds", seeds)):
        if number < 1:
            raise Error(f"{flag} must be at least 1, not {number}")
    recording = read_recording(cache)
    earlier = [read_recording(path) for path in history or []]
    for path, other in zip(history or [], earlier, strict=True):
        if not other.knobs & recording.knobs:
            raise Error(f"{path} shares no knob with {cache}; --history takes the same kernel's")
    runs = [
        replays.replay(recording, trials, seed=seed, strategy=tuner, history=earlier)
        for seed in range(seeds)
    ]
    curves = [replays.fractions_of_optimum(recording, visited) for visited in runs]
    optimum = min(recording.seconds, key=recording.seconds.__getitem__)
    if as_json:
        results = [
            {
                "seed": seed,
                "visited": [recording.keys[each] for each in runs[seed]],
                "fraction_of_optimum": curves[seed][-1],
            }
            for seed in range(seeds)
        ]
        show_json({"optimum": recording.keys[optimum], "runs": results})
        return
    best = f"{duration(recording.seconds[optimum])} at {recording.keys[optimum]}"
    show(f"{len(recording.seconds):,} configs; the optimum is {best}")
    spent, rows = len(runs[0]), []
    for count in (*(each for each in _MILESTONES if each < spent), spent):
        reached = [curve[count - 1] for curve in curves]
        rows.append([count, *(f"{summary(reached):.3f}" for summary in (fmean, min, max))])
    show_table(["trials", "fraction of optimum", "worst seed", "best seed"], rows)
