"""Untuned speed on the ONNX files that people download, against ONNX Runtime with its defaults.

    pip install '.[bench]' torchvision timm
    python benchmarks/published.py --target llvm

Missing files are first fetched or made, and only that needs torchvision and timm. Each file must
pass `autotune check`, and spend 90% of its time in our kernels. The ratios must reach 1.2 as a
geometric mean, and none may fall below 0.9.
"""

import argparse
import statistics
import subprocess
import sys
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
from published_files import RECIPES, files

import autotune
from autotune import Error, devices, disk_cache
from autotune.bench import wording
from autotune.bench.isolation import Isolated
from autotune.bench.timing import NETWORK_SAMPLING, ROUNDS, sample, wait_until_idle
from autotune.cli.output import duration, show, show_table, tell
from autotune.devices.device import wall_time
from autotune.measure.turns import time_in_turns

MEAN_GOAL, LOWEST_GOAL, SHARE_GOAL = 1.2, 0.9, 0.9
TIMEOUT_SECONDS = 1800


class Timing(NamedTuple):
    ours: float
    theirs: float
    share: float  # of our time that our own kernels take

    @property
    def ratio(self):
        return self.theirs / self.ours


def passes_check(model, inputs, target):
    command = ["autotune", "check", model, "--input", inputs, "--target", target]
    try:
        done = subprocess.run(
            [sys.executable, "-m", *command],
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        tell(f"{model.stem}: {error}")
        return False
    if done.returncode:
        tell(f"{model.stem}: {done.stdout}{done.stderr}".strip())
    return not done.returncode


def timed(path, inputs_path, target, rounds):
    """Both sides open the file as it is, with its symbolic dimensions."""
    inputs, model = dict(np.load(inputs_path)), autotune.compile(path, target)
    onnxruntime.set_default_logger_severity(3)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    calls = partial(model, **inputs), partial(session.run, None, inputs)
    for call in calls:
        call()
    samples = time_in_turns(
        calls, lambda call: sample(partial(wall_time, call), NETWORK_SAMPLING), rounds
    )
    wait_until_idle()
    steps = model.profile(**inputs)
    share = steps.seconds[steps.template != "onnxruntime"].sum() / steps.seconds.sum()
    return Timing(*map(statistics.median, samples), share)


def alone(name, function, *arguments):
    """In a process of its own, a file's threads, memory and failures disturb no other file."""
    try:
        with Isolated(TIMEOUT_SECONDS) as child:
            return child.call(function, *arguments)
    except Error as error:
        tell(f"{name}: {error}")
        return None


def cells(timing):
    if not timing:
        return [""] * 4
    times = duration(timing.ours), duration(timing.theirs)
    return [*times, wording.rounded_ratio(timing.ratio), f"{timing.share:.0%}"]


def reaches_goals(timings):
    ran = {name: timing for name, timing in timings.items() if timing}
    if not ran:
        return False
    mean = statistics.geometric_mean(timing.ratio for timing in ran.values())
    slowest = min(ran, key=lambda name: ran[name].ratio)
    least = min(ran, key=lambda name: ran[name].share)
    lowest, share = ran[slowest].ratio, ran[least].share
    show(f"Geometric mean of {len(ran)}: {wording.rounded_ratio(mean)} (the goal is {MEAN_GOAL}×)")
    show(f"Lowest: {wording.rounded_ratio(lowest)}, {slowest} (the goal is {LOWEST_GOAL}×)")
    show(f"Least in our kernels: {share:.0%}, {least} (the goal is {SHARE_GOAL:.0%})")
    return ran == timings and mean >= MEAN_GOAL and lowest >= LOWEST_GOAL and share >= SHARE_GOAL


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--folder", type=Path, help="where the files and their inputs are kept")
    parser.add_argument("--only", default="*", metavar="PATTERN", help="such as 'whisper-*'")
    parser.add_argument("--agreement", action="store_true", help="check, but do not time")
    parser.add_argument("--files", action="store_true", help="only fetch or make the files")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    flags = parser.parse_args()
    folder = flags.folder or disk_cache.private_folder("published")
    names = [name for name in RECIPES if fnmatchcase(name, flags.only)]
    if not names:
        parser.error(f"no file matches; the names are {', '.join(RECIPES)}")
    if flags.files:
        return int(None in [alone(name, files, name, folder) for name in names])
    _, info = devices.require_device(flags.target)
    if not (info.target.is_cpu or flags.agreement):
        parser.error("ONNX Runtime is timed on the CPU, so another target needs --agreement")
    show(f"{info.name}, {info.target.compute_units} cores, target {flags.target}")
    rows, timings, passing = [], {}, 0
    for name in names:
        pair = alone(name, files, name, folder)
        passing += (passes := bool(pair) and passes_check(*pair, flags.target))
        if not flags.agreement:
            timings[name] = pair and alone(name, timed, *pair, flags.target, flags.rounds)
        rows.append([name, "passes" if passes else "FAILS", *cells(timings.get(name))])
        tell("  ".join(rows[-1]))
    show_table(["File", "Check", "Time", "ONNX Runtime", "Ratio", "In our kernels"], rows)
    show(f"\n{passing} of {len(names)} pass `autotune check`")
    is_fast = flags.agreement or reaches_goals(timings)
    return int(passing < len(names) or not is_fast)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Error as error:
        sys.exit(f"error: {error}")
