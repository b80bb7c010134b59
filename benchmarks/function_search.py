"""Tune a matrix product in C with a tenth of its configs, and compare with the best of them all.

    python -m benchmarks.function_search

Each seed tunes live, with an empty log and nothing compiled. Every config is then timed here, and
the leaders are timed again in turns with what the searches chose. It exits with 1 unless the median
search is within 5% of the best.

The micro-kernel loads a row of B once, through `volatile`. With `--plain-loads`, GCC may load it
again for each row of A in all tiles but one, which leaves a lone optimum that is harder to find.
"""

import argparse
import ctypes
import functools
import itertools
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import autotune
from autotune.cli.output import duration, show, show_table, tell
from autotune.devices.device import wall_time
from autotune.measure.turns import paired_medians, time_in_turns

SIZE, NEAR, SHARE = 384, 1.05, 0.1
LEADERS, FIRST_TURNS, LAST_TURNS = 40, 2, 30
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


@functools.cache
def compiled(mr, nr, load):
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-shared", "-fPIC", "-o", f"{folder}/gemm.so"]
        sizes = [f"-DMR={mr}", f"-DNR={nr}", f"-DSIZE={SIZE}", f"-DLOAD={load}"]
        subprocess.run(["cc", *flags, *sizes, "-xc", "-"], input=SOURCE.encode(), check=True)
        function = ctypes.CDLL(f"{folder}/gemm.so").gemm
    function.argtypes = [ctypes.c_int] * 4 + [ctypes.c_void_p] * 3
    return function


@autotune.tunable(knobs=KNOBS, reference=lambda a, b, load: a.astype(float) @ b, flops=2 * SIZE**3)
def gemm(a, b, load, *, mr, nr, kc, nc, packs):
    c = np.empty_like(a)
    compiled(mr, nr, load)(SIZE, kc, nc, packs, a.ctypes.data, b.ctypes.data, c.ctypes.data)
    return c


def searched(workload, trials, seed):
    """Return the config that a search with no history chooses, and the seconds that it takes."""
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(AUTOTUNE_HOME=home, AUTOTUNE_LOGS="")
        started = time.monotonic()
        best = autotune.tune(workload, trials=trials, seed=seed, log=Path(home, "a.log")).best
    tell(f"seed {seed}: {best.config}")
    return tuple(best.config[name] for name in KNOBS), time.monotonic() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--plain-loads", action="store_true")
    flags = parser.parse_args()
    load = "" if flags.plain_loads else "volatile"
    a, b = np.random.default_rng(0).standard_normal((2, SIZE, SIZE), np.float32)
    configs = list(itertools.product(*KNOBS.values()))
    trials, seeds = (
        int(SHARE * len(configs)),
        range(flags.first_seed, flags.first_seed + flags.seeds),
    )
    searches = [searched(gemm.workload(a, b, load), trials, seed) for seed in seeds]

    def sample(calls, config):
        return wall_time(
            functools.partial(gemm, a, b, load, **dict(zip(KNOBS, config, strict=True))), calls
        )

    for mr, nr in itertools.product(KNOBS["mr"], KNOBS["nr"]):
        compiled(mr, nr, load)
    rough = map(min, time_in_turns(configs, functools.partial(sample, 1), FIRST_TURNS))
    ranked = [config for _, config in sorted(zip(rough, configs, strict=True))]
    rivals = list(dict.fromkeys([*ranked[:LEADERS], *(each for each, _ in searches), configs[0]]))
    samples = time_in_turns(rivals, functools.partial(sample, 3), LAST_TURNS)
    seconds = dict(zip(rivals, paired_medians(samples), strict=True))
    best = min(seconds, key=seconds.get)
    ratios = [seconds[config] / seconds[best] for config, _ in searches]

    show(f"{len(configs)} configs of ({', '.join(KNOBS)}), {trials} trials")
    show(f"first values {duration(seconds[configs[0]])}, best {duration(seconds[best])} {best}\n")
    rows = [
        [seed, config, f"{ratio:.3f}", f"{spent:.1f} s"]
        for seed, (config, spent), ratio in zip(seeds, searches, ratios, strict=True)
    ]
    show_table(["Seed", "Config", "Time over the best", "Search"], rows)
    near = sum(each <= NEAR * seconds[best] for each in seconds.values())
    luck = 1 - math.comb(len(configs) - near, trials) / math.comb(len(configs), trials)
    show(f"\n{near} configs are within 5%; {luck:.0%} of random searches would try one")
    show(f"median {statistics.median(ratios):.3f}, worst {max(ratios):.3f}")
    return int(statistics.median(ratios) > NEAR)


if __name__ == "__main__":
    sys.exit(main())
