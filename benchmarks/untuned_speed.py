"""How near `build` comes to tuned speed on shapes that are in no log.

python benchmarks/untuned_speed.py --log trials.log
"""

import statistics
from pathlib import Path
from typing import Annotated

import typer

import autotune
from autotune import ops
from autotune.bench.compare import contender
from autotune.bench.suite import label
from autotune.bench.timing import sample
from autotune.dispatch import build_from, log_sources
from autotune.graph.builtin import convolution, product
from autotune.measure.case import Case
from autotune.measure.turns import paired_medians, time_in_turns

SHAPES = [
    convolution(96, 35, 96, 3),
    convolution(256, 26, 128, 3),
    convolution(48, 80, 96, 3, stride=2),
    convolution(48, 35, 64, 5),
    convolution(288, 35, 48, 1),
    convolution(768, 17, 192, 1),
    ops.conv2d((1, 128, 17, 17), (192, 128, 1, 7), padding=(0, 3)),
    ops.conv2d((2, 32, 32, 64), (3, 3, 64, 64), padding=1, layout="NHWC"),
    convolution(240, 28, 240, 5, groups=240),
    convolution(72, 75, 72, 3, stride=2, groups=72),
    convolution(480, 19, 480, 3, groups=480),
    product(197, 384, 1536),
    product(32, 1024, 1000),
    product(2, 2560, 2560),
    ops.batch_matmul((6, 197, 64), (6, 197, 64)),
    ops.softmax((1182, 197)),
    ops.softmax((8, 50257)),
    ops.softmax((21, 128, 128), axis=0),
    ops.reduce((2048, 1000), op="argmax", axis=1),
    ops.reduce((32, 256, 196), op="mean", axis=(0, 2)),
]


def main(
    log: Annotated[Path, typer.Option(help="Where the trials go; a second run resumes.")],
    target: str = "opencl",
    trials: int = 128,
    rounds: int = 15,
) -> None:
    shares = []
    for workload in SHAPES:
        untuned = build_from(workload, target, None, log_sources(store=False))
        assert untuned.origin in ("adapted", "default"), f"{workload} is in a log"
        autotune.tune(workload, target, trials=trials, log=log)
        default = build_from(workload, target, None, [])
        tuned = autotune.build(workload, target, logs=log, require="tuned")
        case = Case.of(workload)
        timers = [contender(kernel, case).time for kernel in (tuned, untuned, default)]
        best, *others = paired_medians(time_in_turns(timers, sample, rounds))
        share, default_share = (best / seconds for seconds in others)
        shares.append(share)
        row = f"{label(workload):48} {untuned.origin:8} {share:.2f}  (default {default_share:.2f})"
        print(row, flush=True)
    mean = statistics.geometric_mean(shares)
    print(f"Untuned speed over tuned: geometric mean {mean:.2f}, lowest {min(shares):.2f}")


if __name__ == "__main__":
    typer.run(main)
