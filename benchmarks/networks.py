"""The five whole networks beside ONNX Runtime and OpenVINO, and the goals for them.

    pip install '.[bench]'
    python benchmarks/networks.py            # speed and peak memory, on llvm and on OpenCL
    python benchmarks/networks.py --profile  # speed, and where our time goes
    python benchmarks/networks.py --load --arena --passes --photographs

It reads the shipped logs, --logs and, with --store, the per-user store. A time is the median of
three runs. It exits with 1 if a goal is missed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from common import add_repeat_flags, photograph, tell_result
from onnx import numpy_helper

from autotune import Error, devices
from autotune.bench import suite, wording, zoo
from autotune.bench.comparison import EAGER
from autotune.bench.isolation import Isolated
from autotune.bench.repeats import median_results
from autotune.bench.runner import empty_run
from autotune.bench.whole_network import random_inputs
from autotune.cli.output import duration, show, show_table
from autotune.dispatch import log_sources
from autotune.graph.compiler import Compiler
from autotune.graph.compiling import compile_from
from autotune.graph.linking import Linker
from autotune.graph.source import Source
from autotune.measure.turns import time_in_turns

TARGETS = {"llvm": "llvm", "opencl": "opencl -device=cpu"}
PEERS = ["ONNX Runtime", "OpenVINO"]
# The faster peer's time over ours.
SPEED_GOALS = {
    "resnet18": {"llvm": 1.5, "opencl": 1.35},
    "resnet50": {"llvm": 1.2, "opencl": 1.05},
    "mobilenet_v2": {"llvm": 1.15, "opencl": 0.75},
    "minilm": {"llvm": 1.05, "opencl": 0.9},
    "dinov2": {"llvm": 1.05, "opencl": 0.95},
}
MEMORY_GOAL, LOAD_GOAL, ARENA_GOAL = 1.5, 2.0, 1.5  # ours over the other's, at most
PASSES_GOAL = 13  # times as long, for ten times the nodes
PHOTOGRAPHS = ["astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"]
TIMEOUT_SECONDS = 1800

# Something for every pass. Each # stands for the block's number, and @ for the next one's.
BLOCK = """
    conv# = Conv <pads = [1, 1, 1, 1]> (x#, weight)
    normed# = BatchNormalization(conv#, ones, ones, ones, ones)
    gate# = Sigmoid(normed#)  silu# = Mul(normed#, gate#)
    mean# = ReduceMean <axes = [-1]> (silu#)  centred# = Sub(silu#, mean#)
    squares# = Mul(centred#, centred#)  variance# = ReduceMean <axes = [-1]> (squares#)
    padded# = Add(variance#, tiny)  deviation# = Sqrt(padded#)  unit# = Div(centred#, deviation#)
    keys# = Transpose <perm = [0, 1, 3, 2]> (unit#)  scores# = MatMul(unit#, keys#)
    shares# = Softmax(scores#)  attended# = MatMul(shares#, unit#)
    shape# = Shape(x#)  same# = Reshape(attended#, shape#)  sum# = Add(same#, x0)  x@ = Relu(sum#)
"""

# Run as a fresh process, which imports only what a user's would. Linux alone can reset the peak.
FRESH = """
import json, re, sys, time
from pathlib import Path
import numpy as np

def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

runtime, file, folder, target, store, *logs = sys.argv[1:]
inputs = dict(np.load(Path(folder, "inputs.npz")))
start = time.perf_counter()
if runtime == "autotune":
    from autotune.dispatch import log_sources
    from autotune.graph.compiling import compile_from
    imported = time.perf_counter()
    shapes = {name: array.shape for name, array in inputs.items()}
    model = compile_from(file, target, None, log_sources(logs, store=store == "True"), shapes)
    run = lambda: model(**inputs)
else:
    import onnxruntime
    imported = time.perf_counter()
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    run = lambda: session.run(None, inputs)
loaded = time.perf_counter()
run()
figures = {"load": loaded - imported, "first result": time.perf_counter() - start}
figures["whole peak"] = peak_bytes()
Path("/proc/self/clear_refs").write_text("5")
for _ in range(10):
    run()
print(json.dumps({**figures, "running peak": peak_bytes()}))
"""


def verdict(is_met):
    return "met" if is_met else "MISSED"


def megabytes(nbytes):
    return f"{nbytes / 1e6:.1f} MB"


def speed_table(results):
    rows = []
    for (benchmark, target), result in results.items():
        goal, times = SPEED_GOALS[benchmark.workload.name][target], result.peers | result.unranked
        rows.append(
            [
                *(result.name, target, result.origin or ""),
                duration(result.seconds) if result.seconds else "failed",
                *(duration(times[p].seconds) if p in times else "" for p in (*PEERS, EAGER)),
                *(wording.rounded_ratio(result.ratio), f"{goal}×"),
                verdict(set(PEERS) <= times.keys() and result.ratio >= goal),
            ]
        )
    return ["Network", "Target", "Configs", "Time", *PEERS, EAGER, "Ratio", "Goal", ""], rows


def profile_table(results):
    rows = [
        [result.name, target, kind, steps, duration(seconds), f"{share:.0%}"]
        for (_, target), result in results.items()
        for kind, steps, seconds, share in result.by_kind()
    ]
    return ["Network", "Target", "Kind of layer", "Steps", "Time", "Share"], rows


def timed(benchmarks, flags):
    results = {}
    for name in flags.target:
        show(wording.machine(empty_run(*devices.require_device(TARGETS[name])).device))
        medians = median_results(
            benchmarks, TARGETS[name], flags.sources, flags.rounds, flags.runs, tell_result
        )
        results |= {(b, name): result for b, result in zip(benchmarks, medians, strict=True)}
    return results


def compiled(network, target, sources):
    """Compile into the cache. Return inputs, the arena's bytes and the most bytes alive at once."""
    model = compile_from(network.file(), TARGETS[target], None, sources, dict(network.shapes))
    inputs = random_inputs(network, model.inputs)
    stored = {name: array.nbytes for name, array in model.trace(**inputs).items()}
    return inputs, model.memory, most_alive(onnx.load(network.file()).graph, stored)


def most_alive(graph, stored):
    """Return the most bytes alive at once, from the file's order of nodes and not the planner."""
    held_in = {}  # for each tensor, the stored ones that it is, or is yet to be computed from
    born, last_read = {}, {}
    for moment, node in enumerate(graph.node):
        if node.op_type == "Shape":  # it reads no data
            continue
        read = set().union(*(held_in.get(name, ()) for name in node.input))
        for name in node.output:
            held_in[name] = {name} if name in stored else read
            if name in stored:
                born[name] = moment
                last_read |= dict.fromkeys(read | {name}, moment)
    return max(
        sum(stored[name] for name in born if born[name] <= moment <= last_read[name])
        for moment in born.values()
    )


def in_fresh_processes(network, inputs, target, flags):
    """Run our model and ONNX Runtime's in turns, and return each one's median figures."""

    def in_fresh_process(runtime):
        words = [runtime, network.file(), folder, TARGETS[target], flags.store, *flags.logs]
        return json.loads(subprocess.check_output([sys.executable, "-c", FRESH, *map(str, words)]))

    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "inputs.npz"), **inputs)
        turns = flags.runs if flags.load else 1  # One sample is enough for memory.
        samples = time_in_turns(["autotune", "onnxruntime"], in_fresh_process, turns)
    return [
        {name: statistics.median(figures[name] for figures in each) for name in each[0]}
        for each in samples
    ]


def resource_tables(benchmarks, flags):
    memory, load, arena = [], [], []
    for target in flags.target:
        for name, _, network in benchmarks:
            with Isolated(TIMEOUT_SECONDS) as process:
                inputs, planned, alive = process.call(compiled, network, target, flags.sources)
            arena.append([name, target, *at_most(planned, alive, megabytes, ARENA_GOAL)])
            if not (flags.memory or flags.load):
                continue
            both = in_fresh_processes(network, inputs, target, flags)
            for rows, judged, shown, words, goal in (
                (memory, "running peak", "whole peak", megabytes, MEMORY_GOAL),
                (load, "load", "first result", duration, LOAD_GOAL),
            ):
                aside = " and ".join(words(figures[shown]) for figures in both)
                figures = at_most(*(figures[judged] for figures in both), words, goal)
                rows.append([name, target, aside, *figures])
    first, last = ["Network", "Target"], ["Ratio", "At most", ""]
    if flags.memory:
        yield [*first, "Peaks with loading", "Peak while running", PEERS[0], *last], memory
    if flags.load:
        yield [*first, "From import to result", "Second load", PEERS[0], *last], load
    if flags.arena:
        yield [*first, "Arena", "Alive at once", *last], arena


def passes_table(flags):
    rows = []
    for target in flags.target:
        few, many = (passes_seconds(blocks, target, flags.sources) for blocks in (30, 300))
        rows.append([target, *at_most(many, few, duration, PASSES_GOAL)])
    nodes = [f"{blocks * BLOCK.count('('):,} nodes" for blocks in (300, 30)]
    return ["Target", *nodes, "Ratio", "At most", ""], rows


def passes_seconds(blocks, target, sources):
    """Return the processor time from the ONNX graph to the schedule, as the least of three."""
    body = "".join(BLOCK.replace("#", str(n)).replace("@", str(n + 1)) for n in range(blocks))
    ends = f"(float[1, 8, 8, 8] x0) => (float[1, 8, 8, 8] x{blocks}) <float tiny = {{1e-5}}>"
    model = onnx.parser.parse_model(f'<opset_import: ["": 17]> chain {ends} {{ {body} }}')
    for name, shape in ("weight", (8, 8, 3, 3)), ("ones", 8):
        model.graph.initializer.append(numpy_helper.from_array(np.ones(shape, np.float32), name))
    linker = Linker(*devices.require_device(TARGETS[target]), sources)
    compiler, times = Compiler(Source(model), linker), []
    for _ in range(3):
        start = time.process_time()
        compiler.schedule({})
        times.append(time.process_time() - start)
    return min(times)


def photographs_table(flags):
    from autotune.bench.peers.onnx_runtime import reference_outputs

    network, rows = zoo.NETWORKS["ResNet-18"], []
    for target in flags.target:
        model = compile_from(network.file(), TARGETS[target], None, flags.sources)
        for name in PHOTOGRAPHS:
            _, image = photograph(name)
            both = model(image), reference_outputs(network, {"image": image})["output"]
            ours, theirs = (str(np.argsort(-logits[0])[:5].tolist()) for logits in both)
            rows.append([name, target, ours, theirs, verdict(ours == theirs)])
    return ["Photograph", "Target", "ResNet-18's top five", PEERS[0], ""], rows


def at_most(ours, other, words, goal):
    ratios = wording.rounded_ratio(ours / other), f"{goal}×"
    return [words(ours), words(other), *ratios, verdict(ours / other <= goal)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--network", action="append", choices=SPEED_GOALS, help="by default, all")
    parser.add_argument("--target", action="append", choices=TARGETS, help="by default, both")
    parser.add_argument("--logs", action="append", default=[], help="a log or a folder of logs")
    parser.add_argument("--store", action="store_true", help="read the per-user store too")
    add_repeat_flags(parser)
    measures = {
        "speed": "our time and each peer's; with --memory, the default",
        "profile": "speed, and our time by kind of layer",
        "memory": "a fresh process's peak resident memory, against ONNX Runtime's",
        "load": "the time to load once compiled, against ONNX Runtime's to open the file",
        "arena": "the arena, against the largest total of tensors alive at once",
        "passes": "how the time in the passes grows with ten times the nodes",
        "photographs": "ResNet-18's top five classes, against ONNX Runtime's",
    }
    for flag, text in measures.items():
        parser.add_argument(f"--{flag}", action="store_true", help=text)
    flags = parser.parse_args()
    if not any(getattr(flags, name) for name in measures):
        flags.speed = flags.memory = True
    flags.target = flags.target or list(TARGETS)
    flags.sources = log_sources(flags.logs, store=flags.store)
    wanted = flags.network or SPEED_GOALS
    benchmarks = [each for each in suite.load(["networks"]) if each.workload.name in wanted]

    tables = []
    if flags.speed or flags.profile:
        results = timed(benchmarks, flags)
        tables.append(speed_table(results))
        if flags.profile:
            tables.append(profile_table(results))
    if flags.memory or flags.load or flags.arena:
        tables += resource_tables(benchmarks, flags)
    if flags.passes:
        tables.append(passes_table(flags))
    if flags.photographs:
        tables.append(photographs_table(flags))
    for headings, rows in tables:
        show()
        show_table(headings, rows)
    return int(any(row[-1] == verdict(False) for _, rows in tables for row in rows))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Error as error:
        sys.exit(f"error: {error}")
