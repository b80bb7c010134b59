"""The suite's int8 layers, and MiniLM-L6 in int8 and float32, beside ONNX Runtime and OpenVINO.

    pip install '.[networks]'
    python benchmarks/int8.py --target llvm

A time is the median of three runs. It exits with 1 if a result is wrong.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from huggingface_hub import hf_hub_download

from autotune.bench import suite, wording
from autotune.bench.repeats import RUNS, median_results
from autotune.bench.results import group_means
from autotune.bench.timing import ROUNDS
from autotune.cli.output import duration, show, show_table, tell
from autotune.dispatch import log_sources

FILES = {"minilm-int8.onnx": "onnx/model_quantized.onnx", "minilm-float32.onnx": "onnx/model.onnx"}
PEERS = ["ONNX Runtime", "OpenVINO"]


def progress(result):
    tell(f"{result.name}: {result.error or wording.rounded_ratio(result.ratio)}")
    for peer, error in result.peer_errors.items():
        tell(f"warning: {peer} is left out: {error}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="of each run")
    parser.add_argument("--runs", type=int, default=RUNS, help="of which the median is taken")
    flags, sources = parser.parse_args(), log_sources(store=False)
    with tempfile.TemporaryDirectory() as folder:  # a benchmark is named after its file
        files = [
            str(
                shutil.copyfile(
                    hf_hub_download("Xenova/all-MiniLM-L6-v2", file), Path(folder, name)
                )
            )
            for name, file in FILES.items()
        ]
        benchmarks = suite.load(["int8", *files], shapes={"": (1, 128)})
        results = median_results(
            benchmarks, flags.target, sources, flags.rounds, flags.runs, progress
        )
    rows = [
        [
            *(result.name, duration(result.seconds) if result.seconds else "failed"),
            *(duration(result.peers[p].seconds) if p in result.peers else "" for p in PEERS),
            wording.rounded_ratio(result.ratio),
        ]
        for result in results
    ]
    show_table(["Workload", "Time", *PEERS, "Ratio"], rows)
    show(f"\nGeometric mean of the layers: {wording.rounded_ratio(group_means(results)[0].ratio)}")
    return int(any(result.error for result in results))


if __name__ == "__main__":
    sys.exit(main())
