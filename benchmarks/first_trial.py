"""How long is it from the call to the first trial's record? Run it on an idle machine.

    python benchmarks/first_trial.py

Each run is a new process with empty caches, and reads the shipped logs as history. The clock covers
finding the device, the NumPy reference, starting the workers, and compiling, checking and timing
the first config. From Python it starts after `from autotune import ops`, and so includes importing
the search; for the command it starts before Python does. Python's bytecode is compiled beforehand,
as pip does when it installs.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import autotune
from autotune.cli.output import show, show_table

MUST_REACH = 1.5
SCRIPT = """
import sys, time
import numpy as np
import autotune
from autotune import ops

kind, target, log = sys.argv[1:]
if kind == "conv2d":
    workload = ops.conv2d((1, 96, 28, 28), (96, 96, 3, 3), padding=1)
elif kind == "ops.custom":
    vector = (1 << 20,), "float32"
    workload = ops.custom(
        name="twice",
        source='''__kernel void twice(__global const float *x, __global float *y) {
            for (int i = get_group_id(0) * N, end = i + N; i < end; i++) y[i] = 2 * x[i];
        }''',
        inputs={"x": vector},
        output=vector,
        knobs={"N": [2**n for n in range(6, 16)]},
        launch=lambda k: ((1 << 20) // k["N"], 1),
        reference=lambda x: 2 * x,
    )
else:
    @autotune.tunable(knobs={"block": [2**n for n in range(4, 11)]})
    def sums(x, *, block):
        return sum(x[i : i + block].sum(axis=0) for i in range(0, len(x), block))

    workload, target = sums.workload(np.ones((1024, 256))), None
print(time.time(), flush=True)
autotune.tune(workload, target, trials=4, log=log)
"""
COMMAND = "tune conv2d --data 1,96,28,28 --weight 96,96,3,3 --padding 1 --trials 4 --no-compare"


def seconds_to_first_trial(kind: str, target: str, bytecode: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        log = str(Path(folder, "first.log"))
        variables = {"AUTOTUNE_HOME": folder, "PYTHONPYCACHEPREFIX": bytecode}
        environment = os.environ | variables | {"PYTHONDONTWRITEBYTECODE": "", "AUTOTUNE_LOGS": ""}
        if kind == "the command":
            arguments = ["-m", "autotune", *COMMAND.split(), "--target", target, "--log", log]
        else:
            (script := Path(folder, "script.py")).write_text(SCRIPT)
            arguments = [str(script), kind, target, log]
        started = time.time()
        done = subprocess.run(
            [sys.executable, *arguments], env=environment, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(f"{kind} on {target} failed: {done.stderr}")
        if kind != "the command":
            started = float(done.stdout)
        return autotune.read_log(log)[0].timestamp - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--targets", nargs="+", default=["llvm", "opencl"])
    parser.add_argument("--runs", type=int, default=3, help="of which the median is taken")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    kinds = "conv2d", "ops.custom", "the command"
    cases = [(kind, target) for target in options.targets for kind in kinds]
    seconds = {}
    with tempfile.TemporaryDirectory() as bytecode:
        for case in [*cases, ("a function", "python")]:
            _, *runs = (seconds_to_first_trial(*case, bytecode) for _ in range(1 + options.runs))
            seconds[case] = statistics.median(runs)
    show_table(["tuning", "on", "seconds"], [[*c, f"{s:.2f}"] for c, s in seconds.items()])
    longest = max(taken for (kind, _), taken in seconds.items() if kind != "the command")
    show(f"The longest from a call is {longest:.2f} s; the goal is {MUST_REACH} s.")
    return 0 if longest <= MUST_REACH else 1


if __name__ == "__main__":
    sys.exit(main())
