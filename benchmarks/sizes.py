"""Models with symbolic sizes beside ONNX Runtime and OpenVINO on llvm, and the goals for them.

    pip install '.[bench]'
    python benchmarks/sizes.py                      # everything
    python benchmarks/sizes.py --stream --decoders --runs 3

It reads the shipped logs and --logs. It exits with 1 if a goal is missed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from common import tell_result

from autotune import devices
from autotune.bench import suite, traffic, wording, zoo
from autotune.bench.peers.onnx_runtime import reference_outputs
from autotune.bench.repeats import median_results
from autotune.bench.runner import empty_run
from autotune.bench.timing import wait_until_idle
from autotune.bench.whole_network import random_inputs
from autotune.cli.output import duration, show, show_table
from autotune.devices.device import wall_time
from autotune.dispatch import log_sources
from autotune.graph.compiling import compile_from
from autotune.measure.mismatch import disagreement
from autotune.measure.turns import time_in_turns

TARGET = "llvm"
PEERS = ["ONNX Runtime", "OpenVINO"]
MINILM = zoo.NETWORKS["MiniLM-L6"]
# These are the other's time over ours, at least.
TRAFFIC_GOALS, SYMBOLIC_GOAL, LOAD_GOAL = {"stream": 1.15, "decoders": 1.05}, 0.92, 1.0
FIRST_CALL_GOAL, MEMORY_GOAL = 5e-3, 1.1  # at most: seconds, and times the largest size's memory
SYMBOLIC = {
    "MiniLM-L6": (zoo.Network("minilm"), "input_ids", (128,)),
    "MiniLM-L6, 37 tokens": (zoo.Network("minilm"), "input_ids", (37,)),
    "DistilBERT": (zoo.Network("distilbert"), "input_ids", (128,)),
    "ResNet-50": (zoo.Network("resnet50_any_batch"), "image", zoo.IMAGE[1:]),
}
BATCHES = 1, 2, 4, 8
TURNS = 7
NEW_SIZES, LATER_CALLS = 40, 5

# These run as new processes, which import only what a user's would.
FIRST_RESULT = """
import sys, time
import numpy as np

runtime, file, folder = sys.argv[1:]
inputs = dict(np.load(f"{folder}/inputs.npz"))
if runtime == "autotune":
    import autotune
    output = autotune.load(file)(**inputs)
else:
    import onnxruntime
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    [output] = session.run(None, inputs)
print(time.time())
np.save(f"{folder}/{runtime}.npy", output)
"""
RESIDENT = """
import json, re, sys
from pathlib import Path
import numpy as np
from autotune.dispatch import log_sources
from autotune.graph.compiling import compile_from

file, target, sizes, *logs = sys.argv[1:]
model = compile_from(file, target, None, log_sources(logs, store=False), any_size=True)
for shape in json.loads(sizes):
    model(*[np.ones(shape, np.int64)] * 3)
kilobytes = re.search(r"VmRSS:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]
print(1024 * int(kilobytes), model.memory)
"""


def verdict(is_met):
    return "met" if is_met else "MISSED"


def sources(flags):
    return log_sources(flags.logs, store=False)


def symbolic_model(network, flags):
    return compile_from(network.file(), TARGET, None, sources(flags), any_size=True)


def printed_by(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()


def traffic_table(group, flags):
    benchmarks = [each for each in suite.load(["sizes"]) if each.group == group]
    given = TARGET, sources(flags), flags.rounds, flags.runs, tell_result
    goal, rows = TRAFFIC_GOALS[group], []
    for result in median_results(benchmarks, *given):
        theirs = [duration(result.peers[p].seconds) if p in result.peers else "" for p in PEERS]
        rows.append(
            [
                *(result.name, duration(result.seconds) if result.seconds else "failed", *theirs),
                *(wording.rounded_ratio(result.ratio), f"{goal}×"),
                verdict(all(theirs) and result.ratio >= goal),
                ", ".join(f"{total.kind} {total.share:.0%}" for total in result.by_kind()[:4]),
            ]
        )
    return ["Benchmark", "Time", *PEERS, "Ratio", "Goal", "", "Our costliest layers"], rows


def first_call_table(flags):
    """The sizes come in the stream's order, so some of them make the arena grow."""
    [stream] = traffic.STREAMS.values()
    by_shape = {feed["input_ids"].shape: feed for feed in stream.feeds()}
    model, (first, *others), extra = symbolic_model(stream, flags), by_shape.values(), []
    model(**first)  # This reads the weights in, which has nothing to do with sizes.
    for feed in others[:NEW_SIZES]:
        new, *later = (wall_time(partial(model, **feed), 1) for _ in range(1 + LATER_CALLS))
        extra.append(new - statistics.median(later))
    median = statistics.median(extra)
    figures = [f"{1e3 * each:.2f} ms" for each in (median, max(extra), FIRST_CALL_GOAL)]
    row = [f"MiniLM-L6, {len(extra)} sizes", *figures, verdict(max(extra) <= FIRST_CALL_GOAL)]
    return ["A first call, beyond later ones", "Median", "Largest", "Goal", ""], [row]


def warm_time(call):
    call()  # The caches still hold the other model's weights.
    return wall_time(call, 1)


def symbolic_table(flags):
    rows = []
    for label, (network, name, rest) in SYMBOLIC.items():
        symbolic, ratios = symbolic_model(network, flags), []
        for batch in BATCHES:
            shapes = {name: (batch, *rest)}
            fixed = compile_from(network.file(), TARGET, None, sources(flags), shapes)
            inputs = random_inputs(network, fixed.inputs)
            calls = [partial(model, **inputs) for model in (symbolic, fixed)]
            expected = reference_outputs(network, inputs)
            if fault := disagreement(expected, calls[0]()) or disagreement(expected, calls[1]()):
                sys.exit(f"{label} is wrong at batch {batch}: {fault}")
            wait_until_idle()
            samples = time_in_turns(calls, warm_time, TURNS)
            ratios.append(statistics.median(b / a for a, b in zip(*samples, strict=True)))
            times = [duration(statistics.median(each)) for each in samples]
            rows.append([label, batch, *times, wording.ratio(ratios[-1]), "", ""])
        mean = statistics.geometric_mean(ratios)
        judged = wording.ratio(mean), f"{SYMBOLIC_GOAL}×", verdict(mean >= SYMBOLIC_GOAL)
        rows.append([label, "mean", "", "", *judged])
    return ["Network", "Batch", "Symbolic", "Specialised", "Ratio", "Goal", ""], rows


def load_table(flags):
    """The time runs from before the interpreter starts."""
    with tempfile.TemporaryDirectory() as folder:
        files = {"autotune": Path(folder, "minilm.autotune"), "onnxruntime": MINILM.file()}
        symbolic_model(MINILM, flags).save(files["autotune"])
        described = {name: (shape, "int64") for name, shape in MINILM.shapes}
        np.savez(Path(folder, "inputs.npz"), **random_inputs(MINILM, described))

        def seconds(runtime):
            start = time.time()
            return float(printed_by(FIRST_RESULT, runtime, files[runtime], folder)[0]) - start

        ours, theirs = map(statistics.median, time_in_turns(list(files), seconds, TURNS))
        actual, expected = (np.load(Path(folder, f"{runtime}.npy")) for runtime in files)
    if fault := disagreement({"output": expected}, actual):
        sys.exit(f"the loaded model is wrong: {fault}")
    ratio = theirs / ours
    judged = wording.rounded_ratio(ratio), f"{LOAD_GOAL}×", verdict(ratio >= LOAD_GOAL)
    row = ["MiniLM-L6", duration(ours), duration(theirs), *judged]
    return ["From a new process to a result", "Time", PEERS[0], "Ratio", "Goal", ""], [row]


def memory_table(flags):
    symbolic_model(MINILM, flags)  # Compiling is not to count in either process.
    sizes = np.random.default_rng(0).permutation([*product(range(1, 9), range(1, 126))]).tolist()
    alone, after = (
        list(map(int, printed_by(RESIDENT, MINILM.file(), TARGET, json.dumps(each), *flags.logs)))
        for each in ([max(sizes)], sizes)
    )
    rows = [
        [
            *(f"MiniLM-L6, {name}", f"{one / 1e6:.1f} MB", f"{many / 1e6:.1f} MB"),
            *(wording.ratio(many / one), f"{MEMORY_GOAL}×", verdict(many <= MEMORY_GOAL * one)),
        ]
        for name, one, many in zip(("resident", "arena"), alone, after, strict=True)
    ]
    return ["Memory", "The largest size", f"{len(sizes):,} sizes", "Ratio", "Goal", ""], rows


TABLES = {
    "stream": (partial(traffic_table, "stream"), "MiniLM on 200 batches, first calls included"),
    "first-call": (first_call_table, "what the first call at a new size costs"),
    "symbolic": (symbolic_table, "speed with symbols over speed specialised"),
    "decoders": (partial(traffic_table, "decoders"), "a token of SmolLM2 and of Whisper"),
    "load": (load_table, "from a new process to the first result of a saved model"),
    "memory": (memory_table, "memory after 1,000 sizes; it needs Linux"),
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for name, (_, text) in TABLES.items():
        parser.add_argument(f"--{name}", dest=name, action="store_true", help=text)
    parser.add_argument("--logs", action="append", default=[], help="a log to read; repeatable")
    parser.add_argument("--rounds", type=int, default=3, help="of the stream and the decoders")
    parser.add_argument("--runs", type=int, default=1, help="of those; the median is taken")
    flags, is_missed = parser.parse_args(), False
    show(wording.machine(empty_run(*devices.require_device(TARGET, None)).device))
    for name in [name for name in TABLES if vars(flags)[name]] or TABLES:
        headings, rows = TABLES[name][0](flags)
        show()
        show_table(headings, rows)
        is_missed |= any("MISSED" in row for row in rows)
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
