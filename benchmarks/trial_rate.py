"""Trials per second on one user kernel, beside Kernel Tuner. Run it on an idle machine.

    python benchmarks/trial_rate.py

Each tuner compiles, checks and times every config of the same OpenCL kernel, with its own default
settings, in a new process with empty caches. The clock covers the whole call, so ours includes
starting the workers, fitting the model and re-measuring the fastest configs.

Ours runs three ways: as it comes, with PoCL's whole header as Kernel Tuner has it, and on llvm.
A work-group has one item there, so `block_size_x` makes a new program but the same launch.
"""

import argparse
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from autotune.cli.output import show, show_table
from autotune.devices import pocl
from autotune.measure.turns import time_in_turns

SIZE, MUST_REACH = 256, 1.3
SOURCE = """
__kernel void product(__global const float *a, __global const float *b, __global float *c) {
    const int column = get_global_id(0) * COLUMNS, row = get_global_id(1) * ROWS;
    float sums[ROWS][COLUMNS] = {{0}};
    for (int k = 0; k < SIZE; k++)
        for (int i = 0; i < ROWS; i++)
            for (int j = 0; j < COLUMNS; j++)
                sums[i][j] += a[(row + i) * SIZE + k] * b[k * SIZE + column + j];
    for (int i = 0; i < ROWS; i++)
        for (int j = 0; j < COLUMNS; j++)
            c[(row + i) * SIZE + column + j] = sums[i][j];
}
""".replace("SIZE", str(SIZE))

Knobs = dict[str, list[int]]
Tuning = Callable[[], int]  # gives the number of configs that ran and were right


def ours(knobs: Knobs, device: str = "opencl:0", is_header_whole: bool = False) -> Tuning:
    """Prepare our tuning, by default on the device that Kernel Tuner takes."""
    from autotune import ops, tune

    source = SOURCE
    if is_header_whole:  # a source that pastes names together gets the whole header
        source += "#define PASTED(a, b) a##b\n"
        assert pocl.header.abridged(source) == (source, [])

    def launch(config: dict[str, int]) -> tuple[tuple[int, int], tuple[int, int]]:
        items = 1 if device == "llvm" else config["block_size_x"]
        return (SIZE // config["COLUMNS"] // items, SIZE // config["ROWS"]), (items, 1)

    matrix = ((SIZE, SIZE), "float32")
    workload = ops.custom(
        name="product",
        source=source,
        inputs={"a": matrix, "b": matrix},
        output=matrix,
        knobs=knobs,
        reference=np.matmul,
        launch=launch,
    )

    def tuning() -> int:
        records = tune(workload, device=device, trials=1000).records
        return sum(not (record.error or record.is_retiming) for record in records)

    return tuning


def theirs(knobs: Knobs) -> Tuning:
    import pyopencl
    from kernel_tuner import tune_kernel

    def tuning() -> int:
        pocl.wheel.correct_processor(pyopencl.get_platforms()[0].get_devices()[0])
        a, b = np.random.default_rng(0).random((2, SIZE, SIZE), np.float32)
        results, _ = tune_kernel(
            *("product", SOURCE, (SIZE, SIZE), [a, b, np.zeros_like(a)], knobs),
            grid_div_x=["block_size_x", "COLUMNS"],
            grid_div_y=["ROWS"],
            answer=[None, None, a @ b],
            atol=1e-2,
            lang="OpenCL",
            quiet=True,
        )
        return sum(isinstance(result.get("time"), float) for result in results)

    return tuning


TUNERS: dict[str, Callable[[Knobs], Tuning]] = {
    "Kernel Tuner": theirs,
    "autotune": ours,
    "autotune, whole header": partial(ours, is_header_whole=True),
    "autotune on llvm": partial(ours, device="llvm"),
}


def with_cold_caches(tuner: str, *arguments: str) -> str:
    """Run Python with all its caches in a new folder, and return the last line that it prints."""
    with tempfile.TemporaryDirectory() as folder:
        caches = ("AUTOTUNE_HOME", "POCL_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME")
        environment = {**os.environ, **dict.fromkeys(caches, folder), "PYOPENCL_NO_CACHE": "1"}
        command = [sys.executable, *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{tuner} failed: {done.stderr}")
    return done.stdout.splitlines()[-1]


def seconds_taken(tuner: str, values: int) -> float:
    return float(with_cold_caches(tuner, __file__, "--only", tuner, "--values", str(values)))


def time_here(tuner: str, values: int) -> float:
    powers = [2**power for power in range(values)]
    tuning = TUNERS[tuner](dict.fromkeys(("block_size_x", "ROWS", "COLUMNS"), powers))
    started = time.monotonic()
    if (trials := tuning()) != values**3:
        sys.exit(f"only {trials} of {values**3} configs ran")
    return time.monotonic() - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--values", type=int, default=4, choices=range(1, 6), help="of each knob")
    parser.add_argument("--rounds", type=int, default=1, help="of the tuners in turn")
    parser.add_argument("--only", choices=TUNERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        print(time_here(options.only, options.values))
        return 0
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not importlib.util.find_spec("kernel_tuner"):
        parser.error("the peer is missing: pip install kernel_tuner")

    timer = partial(seconds_taken, values=options.values)
    samples = time_in_turns(list(TUNERS), timer, options.rounds)
    seconds = dict(zip(TUNERS, map(statistics.median, samples), strict=True))
    trials, peer = options.values**3, seconds["Kernel Tuner"]
    rows = [
        [name, trials, f"{taken:.1f}", f"{trials / taken:.2f}", f"{peer / taken:.2f}×"]
        for name, taken in seconds.items()
    ]
    show_table(["tuner", "trials", "seconds", "trials per second", "of Kernel Tuner's"], rows)
    ratio = peer / seconds["autotune"]
    show(f"{ratio:.2f}× Kernel Tuner's rate on {os.cpu_count()} cores; it must reach {MUST_REACH}×")
    return 0 if ratio >= MUST_REACH else 1


if __name__ == "__main__":
    sys.exit(main())
