"""The five networks with this code and with another checkout's, side by side.

    git worktree add ../before main
    python benchmarks/against_checkout.py ../before --target llvm

Each has a process and a cache of its own, and the two take turns. A time is the median of three
runs. It exits with 1 if a network is over 3% slower here.
"""

import argparse
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from common import add_repeat_flags

from autotune import disk_cache
from autotune.bench import zoo
from autotune.cli.output import duration, show_table, tell
from autotune.measure.turns import time_in_turns

MOST_SLOWDOWN = 0.03

# It prints an empty line when it is ready, and then a time for each line that it reads.
TIMER = """
import json, sys, warnings
import numpy as np
import autotune
from autotune.bench.timing import NETWORK_SAMPLING, on_host, sample, wait_until_idle

warnings.simplefilter("ignore")
model = autotune.compile(sys.argv[1], sys.argv[2], shapes=json.loads(sys.argv[3]))
random = np.random.default_rng(0)
inputs = {
    name: random.standard_normal(shape, dtype) if dtype == "float32" else np.ones(shape, dtype)
    for name, (shape, dtype) in model.inputs.items()
}
timer = on_host("", lambda: model(**inputs), None).time
print(flush=True)
for _ in sys.stdin:
    seconds = sample(timer, NETWORK_SAMPLING)
    wait_until_idle()
    print(seconds, flush=True)
"""


def started(checkout, label, network, target):
    home = disk_cache.private_folder(f"side-by-side-{label}")  # so neither reads a tuned log
    words = [TIMER, network.file(), target, json.dumps(dict(network.shapes))]
    return subprocess.Popen(
        [sys.executable, "-c", *words],
        cwd=checkout,  # which Python searches first
        env=os.environ | {"AUTOTUNE_HOME": str(home)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def answer(process):
    return process.stdout.readline() or sys.exit("error: a timer has stopped")


def sample(process):
    print(file=process.stdin, flush=True)
    return float(answer(process))


def one_run(checkouts, network, flags):
    """Return each checkout's time."""
    with ExitStack() as stack:
        processes = [
            stack.enter_context(started(checkout, label, network, flags.target))
            for label, checkout in checkouts.items()
        ]
        for process in processes:
            answer(process)
        samples = time_in_turns(processes, sample, flags.rounds)
    return [median(each) for each in samples]


def main():
    names = [network.name for network in zoo.NETWORKS.values()]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path, help="a checkout of autotune")
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--network", action="append", choices=names, help="by default, all")
    add_repeat_flags(parser)
    flags = parser.parse_args()
    if not (flags.other / "autotune/__init__.py").is_file():
        parser.error(f"{flags.other} is not a checkout of autotune")
    checkouts, rows, changes = {"here": Path(__file__).parents[1], "other": flags.other}, [], []
    for label, network in zoo.NETWORKS.items():
        if network.name in (flags.network or names):
            runs = [one_run(checkouts, network, flags) for _ in range(flags.runs)]
            each = [ours / theirs - 1 for ours, theirs in runs]
            times = (duration(median(seconds)) for seconds in zip(*runs, strict=True))
            rows.append(
                [label, *times, f"{median(each):+.1%}", " ".join(f"{x:+.1%}" for x in each)]
            )
            changes.append(median(each))
            tell(f"{label}: {changes[-1]:+.1%}")
    show_table(["Network", "Here", "Other", "Change", "By run"], rows)
    return int(max(changes) > MOST_SLOWDOWN)


if __name__ == "__main__":
    sys.exit(main())
