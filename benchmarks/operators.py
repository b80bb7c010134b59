"""Suites of `autotune bench` beside their peers, as medians of three runs.

    pip install '.[networks]'
    python benchmarks/operators.py --target llvm
    python benchmarks/operators.py --target llvm --suite int8 --suite minilm

The suite `minilm` is MiniLM-L6 as published, in int8 and in float32. It exits with 1 if a result
is wrong.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from common import add_repeat_flags, tell_result
from huggingface_hub import hf_hub_download

from autotune.bench import suite, wording
from autotune.bench.repeats import median_results
from autotune.bench.results import group_means
from autotune.cli.output import duration, show_table
from autotune.dispatch import log_sources

MINILM = {"minilm-int8.onnx": "onnx/model_quantized.onnx", "minilm-float32.onnx": "onnx/model.onnx"}


def minilm(folder):
    """Load both MiniLM files. They are copied, because a benchmark is named after its file."""
    for name, file in MINILM.items():
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", file), folder / name)
    return suite.load([str(folder / name) for name in MINILM], shapes={"": (1, 128)})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--suite", action="append", choices=[*suite.SUITES, "minilm"])
    add_repeat_flags(parser)
    flags, sources = parser.parse_args(), log_sources(store=False)
    suites = flags.suite or ["all"]
    with tempfile.TemporaryDirectory() as folder:
        benchmarks = suite.load(name for name in suites if name != "minilm")
        if "minilm" in suites:
            benchmarks += minilm(Path(folder))
        results = median_results(
            benchmarks, flags.target, sources, flags.rounds, flags.runs, tell_result
        )
    rows = [
        [
            *(result.name, duration(result.seconds) if result.seconds else "failed"),
            *(result.best_peer or "", duration(result.peer_seconds) if result.best_peer else ""),
            wording.rounded_ratio(result.ratio),
        ]
        for result in results
    ]
    show_table(["Workload", "Time", "Best peer", "Its time", "Ratio"], rows)
    means = [
        [mean.group, *map(wording.rounded_ratio, (mean.ratio, mean.lowest)), wording.counted(mean)]
        for mean in group_means(results)
    ]
    show_table(["Group", "Geometric mean", "Lowest", "Rows"], means)
    return int(any(result.error for result in results))


if __name__ == "__main__":
    sys.exit(main())
