"""A token of SmolLM2-135M with weights of 8 and 4 bits on llvm, beside ONNX Runtime's MatMulNBits.

    pip install '.[bench]'
    python benchmarks/weights.py

Each side's error is that of its next-token distribution on a page of English, against float32's.
It reads the shipped logs and --logs. It exits with 1 if a goal is missed.
"""

import argparse
import logging
import statistics
import sys
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from sizes import TARGET, sources, verdict
from tokenizers import Tokenizer

from autotune import devices
from autotune.bench import traffic, wording
from autotune.bench.changing_sizes import as_session
from autotune.bench.runner import empty_run
from autotune.bench.timing import wait_until_idle
from autotune.cli.output import duration, show, show_table, tell
from autotune.devices.device import wall_time
from autotune.graph.compiling import compile_from
from autotune.graph.numerics import Numerics
from autotune.measure.turns import time_in_turns

DECODING = traffic.DECODINGS["SmolLM2-135M token after 32"]
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
JUDGED_TOKENS = 512
BLOCK = 32  # as weights="int4" has, and as ONNX Runtime's own builder of language models has
FLOAT32, INT8, INT4 = "float32", 'weights="int8"', 'weights="int4"'
FILE = "The MatMulNBits file"
THEIRS = {0: "ONNX Runtime, float32 data", 4: "ONNX Runtime, accuracy_level=4"}
# Each is ours, the other, and the least ratio of the other's time to ours.
GOALS = [(INT8, FLOAT32, 2.0), *((ours, t, 1.0) for t in THEIRS.values() for ours in (INT4, FILE))]


def quantized_file(level):
    """Quantize by ONNX Runtime's round-to-nearest, with zero points, the last layer included."""
    path = DECODING.file().with_name(f"smollm2_matmulnbits_{level}.onnx")
    if path.exists():
        return path
    model = ir.load(DECODING.file())
    # The quantizer would pass over the last layer, whose weight is the table transposed.
    for node in model.graph:
        if node.op_type == "Transpose" and (table := node.inputs[0].const_value):
            name = node.outputs[0].name
            weight = ir.val(name, const_value=ir.tensor(table.numpy().T.copy(), name=name))
            node.outputs[0].replace_all_uses_with(weight)
            model.graph.remove(node, safe=True)
            model.graph.register_initializer(weight)
    quantizer = MatMulNBitsQuantizer(ir.to_proto(model), block_size=BLOCK, accuracy_level=level)
    quantizer.process()
    onnx.save(quantizer.model.model, unfinished := path.with_suffix(".part"))
    return unfinished.rename(path)


def our_model(file, flags, weights=None):
    numerics = Numerics(weights=weights)
    return compile_from(file, TARGET, None, sources(flags), numerics=numerics, any_size=True)


def their_session(level, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(quantized_file(level), options, ["CPUExecutionProvider"])
    return partial(session.run, None)


def log_probabilities(session, feed):
    logits = session(feed)[0][0].astype(np.float64)
    logits -= logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def error_cells(expected, actual, ids):
    divergence = (np.exp(expected) * (expected - actual)).sum(-1).mean()
    agreement = (expected.argmax(-1) == actual.argmax(-1)).mean()
    perplexity = np.exp(-actual[np.arange(ids.size - 1), ids[0, 1:]].mean())
    return [f"{divergence:.4f}", f"{agreement:.1%}", f"{perplexity:.2f}"]


def token_time(loop, session, start):
    wait_until_idle()
    steps = loop.steps(session, start)
    return statistics.median(wall_time(partial(next, steps), 1) for _ in range(DECODING.tokens))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--logs", action="append", default=[], help="a log to read; repeatable")
    parser.add_argument("--rounds", type=int, default=7, help="in which the sides take turns")
    flags, (target, info) = parser.parse_args(), devices.require_device(TARGET, None)
    logging.disable(logging.INFO)  # The quantizer would report on each node.
    show(wording.machine(empty_run(target, info).device))
    tell("Quantizing and compiling")
    file = DECODING.file()
    models = {FLOAT32: our_model(file, flags), INT8: our_model(file, flags, "int8")}
    models |= {INT4: our_model(file, flags, "int4"), FILE: our_model(quantized_file(0), flags)}
    sessions = {name: as_session(model) for name, model in models.items()}
    sessions |= {name: their_session(level, target.compute_units) for level, name in THEIRS.items()}

    loop = traffic.DecoderLoop(DECODING, models[FLOAT32]._signature, list(models[FLOAT32].outputs))
    text = " ".join(topics["execmodel"].split())  # Python's manual comes with every Python.
    ids = np.array([Tokenizer.from_pretrained(TOKENIZER).encode(text).ids[:JUDGED_TOKENS]])
    page = loop.prompt(ids)
    expected = log_probabilities(sessions[FLOAT32], page)
    errors = [error_cells(expected, log_probabilities(s, page), ids) for s in sessions.values()]

    timers = [partial(token_time, loop, each, loop.prefill(each)[1]) for each in sessions.values()]
    tokens = dict(zip(sessions, time_in_turns(timers, lambda t: t(), flags.rounds), strict=True))
    rows = []
    for (name, session), cells in zip(sessions.items(), errors, strict=True):
        wait_until_idle()
        prompt = min(wall_time(partial(loop.prefill, session), 1) for _ in range(3))
        rows.append([name, duration(statistics.median(tokens[name])), duration(prompt), *cells])
    show()
    times = "A token", f"{DECODING.context} at once"
    show_table(["", *times, "KL divergence", "Same first choice", "Perplexity"], rows)

    rows = []
    for ours, other, goal in GOALS:
        ratio = statistics.median(b / a for a, b in zip(tokens[ours], tokens[other], strict=True))
        rows.append([ours, other, wording.rounded_ratio(ratio), f"{goal}×", verdict(ratio >= goal)])
    show()
    show_table(["A token of", "Against", "Ratio", "Goal", ""], rows)
    return int(any("MISSED" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
