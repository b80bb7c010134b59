"""Tune a matrix product in C with a tenth of its configs, and compare with the best of them all.

    python -m benchmarks.function_search

Each seed tunes live with an empty log, once with the default tuner and once at random. Every config
is then timed here, and the leaders are timed again in turns with what the searches chose. There are
two kernels, and it exits with 1 unless the default tuner's median on each is within 5% of its best.

With plain loads, GCC may load a row of B again for each row of A in all tiles but one, which leaves
a lone optimum. With `volatile` loads it loads the row once, and many configs are near the best.
"""

import argparse
import ctypes
import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import autotune
from autotune.cli.output import duration, show, show_table, tell
from autotune.cores import usable_cores
from autotune.devices.device import wall_time
from autotune.measure.turns import paired_medians, time_in_turns

SIZE, NEAR, SHARE = 384, 1.05, 0.1
LEADERS, FIRST_TURNS, LAST_TURNS = 40, 2, 30
TUNERS = "xgb", "random"  # The first is judged, and the second is its baseline.
LOADS = {"plain": "", "volatile": "volatile"}
KNOBS = {
    "mr": [1, 2, 3, 4, 6, 8],
    "nr": [8, 16, 24, 32],
    "kc": [16, 32, 64, 128, 384],
    "nc": [96, 192, 384],
    "packs": [False, True],
}
SOURCE = """
#include <string.h>
typedef float vector __attribute__((vector_size(32), aligned(4)));
enum { VECTORS = NR / 8 };

static void micro_kernel(int n, int kc, const float *a, const float *b, int step, float *c) {
    vector sums[MR][VECTORS] = {0};
    for (int k = 0; k < kc; k++) {
        vector row[VECTORS];
        for (int j = 0; j < VECTORS; j++) row[j] = ((const LOAD vector *)(b + k * step))[j];
        for (int i = 0; i < MR; i++)
            for (int j = 0; j < VECTORS; j++) sums[i][j] += a[i * n + k] * row[j];
    }
    for (int i = 0; i < MR; i++)
        for (int j = 0; j < VECTORS; j++) ((vector *)(c + i * n))[j] += sums[i][j];
}

void gemm(int n, int kc, int nc, int packs, const float *a, const float *b, float *c) {
    static float panels[SIZE * SIZE] __attribute__((aligned(64)));
    memset(c, 0, sizeof(float) * n * n);
    for (int left = 0; left < n; left += nc)
        for (int top = 0; top < n; top += kc) {
            const float *block = b + top * n + left;
            for (int j = 0; packs && j < nc; j += NR)
                for (int k = 0; k < kc; k++)
                    memcpy(panels + j * kc + k * NR, block + k * n + j, sizeof(float) * NR);
            for (int i = 0; i < n; i += MR)
                for (int j = 0; j < nc; j += NR)
                    micro_kernel(n, kc, a + i * n + top, packs ? panels + j * kc : block + j,
                                 packs ? NR : n, c + i * n + left + j);
        }
}"""


def compile_tile(folder, loads, mr, nr):
    flags = ["-O3", "-march=native", "-shared", "-fPIC", "-o", f"{folder}/{loads}-{mr}-{nr}.so"]
    sizes = [f"-DMR={mr}", f"-DNR={nr}", f"-DSIZE={SIZE}", f"-DLOAD={LOADS[loads]}"]
    subprocess.run(["cc", *flags, *sizes, "-xc", "-"], input=SOURCE.encode(), check=True)


@functools.cache
def loaded(folder, loads, mr, nr):
    function = ctypes.CDLL(f"{folder}/{loads}-{mr}-{nr}.so").gemm
    function.argtypes = [ctypes.c_int] * 4 + [ctypes.c_void_p] * 3
    return function


@autotune.tunable(knobs=KNOBS, reference=lambda a, b, *_: a.astype(float) @ b, flops=2 * SIZE**3)
def gemm(a, b, folder, loads, *, mr, nr, kc, nc, packs):
    c = np.empty_like(a)
    loaded(folder, loads, mr, nr)(SIZE, kc, nc, packs, a.ctypes.data, b.ctypes.data, c.ctypes.data)
    return c


def searched(workload, trials, tuner, seed):
    """Return the config that a search with no history chooses, and the seconds that it takes."""
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(AUTOTUNE_HOME=home, AUTOTUNE_LOGS="")
        started = time.monotonic()
        log = Path(home, "a.log")
        best = autotune.tune(workload, trials=trials, tuner=tuner, seed=seed, log=log).best
    tell(f"{tuner}, seed {seed}: {best.config}")
    return tuple(best.config[name] for name in KNOBS), time.monotonic() - started


def timed(arguments, configs, chosen):
    """Return the seconds of the leaders among all configs, and of the chosen ones."""

    def sample(calls, config):
        knobs = dict(zip(KNOBS, config, strict=True))
        return wall_time(functools.partial(gemm, *arguments, **knobs), calls)

    rough = map(min, time_in_turns(configs, functools.partial(sample, 1), FIRST_TURNS))
    ranked = [config for _, config in sorted(zip(rough, configs, strict=True))]
    rivals = list(dict.fromkeys([*ranked[:LEADERS], *chosen]))
    samples = time_in_turns(rivals, functools.partial(sample, 3), LAST_TURNS)
    return dict(zip(rivals, paired_medians(samples), strict=True))


def judged(folder, loads, configs, trials, seeds):
    """Show one kernel's searches. Return each tuner's times over the best, one for each seed."""
    a, b = np.random.default_rng(0).standard_normal((2, SIZE, SIZE), np.float32)
    arguments = a, b, folder, loads
    workload = gemm.workload(*arguments)
    searches = {
        (tuner, seed): searched(workload, trials, tuner, seed) for seed in seeds for tuner in TUNERS
    }
    seconds = timed(arguments, configs, [configs[0], *(each for each, _ in searches.values())])
    best = min(seconds, key=seconds.get)
    ratios = {search: seconds[each] / seconds[best] for search, (each, _) in searches.items()}
    first = duration(seconds[configs[0]])
    near = sum(each <= NEAR * seconds[best] for each in seconds.values())
    show(f"\n{loads} loads: first values {first}, best {duration(seconds[best])} {best}")
    show(f"{near} of the {len(seconds)} configs that were timed again are within 5%")
    rows = [
        [*search, config, f"{ratios[search]:.3f}", f"{spent:.1f} s"]
        for search, (config, spent) in sorted(searches.items())
    ]
    show_table(["Tuner", "Seed", "Config", "Time over the best", "Search"], rows)
    return {tuner: [ratios[tuner, seed] for seed in seeds] for tuner in TUNERS}


def summary(ratios):
    hits = sum(ratio <= NEAR for ratio in ratios)
    return f"{statistics.median(ratios):.3f}", f"{max(ratios):.3f}", f"{hits} of {len(ratios)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    flags = parser.parse_args()
    configs = list(itertools.product(*KNOBS.values()))
    trials = int(SHARE * len(configs))
    seeds = range(flags.first_seed, flags.first_seed + flags.seeds)
    show(f"{len(configs)} configs of ({', '.join(KNOBS)}), {trials} trials")
    with tempfile.TemporaryDirectory() as folder:
        # Compiling is left out of a trial's time anyway, so all searches share what is compiled.
        with ThreadPoolExecutor(usable_cores()) as threads:
            tiles = itertools.product(LOADS, KNOBS["mr"], KNOBS["nr"])
            list(threads.map(lambda tile: compile_tile(folder, *tile), tiles))
        kernels = {loads: judged(folder, loads, configs, trials, seeds) for loads in LOADS}
    show()
    rows = [[loads, tuner, *summary(kernels[loads][tuner])] for loads in LOADS for tuner in TUNERS]
    show_table(["Loads", "Tuner", "Median", "Worst", "Searches within 5%"], rows)
    return int(any(statistics.median(each[TUNERS[0]]) > NEAR for each in kernels.values()))


if __name__ == "__main__":
    sys.exit(main())
