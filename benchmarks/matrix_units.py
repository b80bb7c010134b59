"""Whole networks in bfloat16 and int8, untuned, and the goals for a processor's matrix units.

    pip install '.[bench]'
    python benchmarks/matrix_units.py
    python benchmarks/matrix_units.py --emulate amx    # errors only, on any x86 processor

A table whose unit the processor lacks is left out, except that of int8, which is then not judged.
It exits with 1 if a goal is missed.
"""

import argparse
import platform
import shutil
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from common import Photographs, add_repeat_flags, photograph, tell_result
from huggingface_hub import hf_hub_download
from onnxruntime import quantization

from autotune import devices
from autotune.bench import suite, wording, zoo
from autotune.bench.comparison import OURS
from autotune.bench.repeats import median_results
from autotune.bench.runner import empty_run
from autotune.bench.whole_network import random_inputs
from autotune.cli.output import duration, show, show_table
from autotune.devices.device import wall_time
from autotune.dispatch import log_sources
from autotune.graph.compiling import compile_from
from autotune.graph.numerics import FLOAT32, Numerics
from autotune.measure.mismatch import error_of
from autotune.measure.turns import paired_medians, time_in_turns

BFLOAT16, THEIR_DEFAULT = Numerics.of("bfloat16"), "OpenVINO bf16"
AMX_GOAL, INT8_GOAL, DOT_GOAL = 1.0, 1.0, 1.25
TURNS = 21


def judged(what, ratios, goal):
    mean = statistics.geometric_mean(ratios)
    verdict = f"the goal of {goal}× is {'met' if mean >= goal else 'MISSED'}" if goal else "no goal"
    show(f"{what}: {wording.rounded_ratio(mean)} as a geometric mean; {verdict}\n")
    return mean >= (goal or 0)


def timed(benchmarks, flags):
    sources = log_sources(store=False)
    results = median_results(benchmarks, "llvm", sources, flags.rounds, flags.runs, tell_result)
    if failed := [each for each in results if each.error]:
        sys.exit(f"error: {failed[0].name}: {failed[0].error}")
    return results


def beside_openvino(target, flags):
    results = timed(suite.with_numerics(suite.load(["networks"]), BFLOAT16, target), flags)
    rows, ratios, is_as_exact = [], [], True
    for each in results:
        if THEIR_DEFAULT not in each.peers:
            sys.exit(f"error: {each.name}: {THEIR_DEFAULT} was not timed: {each.peer_errors}")
        theirs, errors = each.peers[THEIR_DEFAULT].seconds, each.output_errors
        ratios.append(theirs / each.seconds)
        is_as_exact &= errors[OURS] <= errors[THEIR_DEFAULT]
        times = duration(each.seconds), duration(theirs), wording.rounded_ratio(ratios[-1])
        rows.append([each.name, *times, f"{errors[OURS]:.1e}", f"{errors[THEIR_DEFAULT]:.1e}"])
    show_table(["Network", "Time", THEIR_DEFAULT, "Ratio", "Our error", "Its error"], rows)
    show("No error of ours is larger" if is_as_exact else "MISSED: an error of ours is larger")
    return judged("bfloat16 against OpenVINO's defaults", ratios, AMX_GOAL) and is_as_exact


def over_float32(target):
    """Show bfloat16 beside our own float32, and return the ratios, unless it is emulated."""
    rows, ratios, sources = [], [], log_sources(store=False)
    for name, network in zoo.NETWORKS.items():
        made = partial(compile_from, network.file(), target, None, sources, dict(network.shapes))
        models = [made(numerics=numerics) for numerics in (FLOAT32, BFLOAT16)]
        inputs = random_inputs(network, models[0].inputs)
        if network.shapes != zoo.TOKENS:
            inputs = dict.fromkeys(inputs, photograph(Photographs.NAMES[0])[1])
        plain, rounded = calls = [partial(model, **inputs) for model in models]
        rows.append([name, f"{error_of(rounded(), plain()):.1e}"])
        if not models[0].target.is_emulated:
            before, after = paired_medians(time_in_turns(calls, warm_seconds, TURNS))
            ratios.append(before / after)
            rows[-1] += [duration(before), duration(after), wording.rounded_ratio(ratios[-1])]
    show_table(["Network", "Error", *(["float32", "bfloat16", "Ratio"] if ratios else [])], rows)
    return ratios


def warm_seconds(call):
    call()
    return wall_time(call, 1)


def quantized(folder):
    """Return MiniLM as it is published in int8, and ResNet-50 as ONNX Runtime quantizes it."""
    minilm, resnet = folder / "minilm-int8.onnx", folder / "resnet50-int8.onnx"
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), minilm)
    shutil.copyfile(zoo.NETWORKS["ResNet-50"].file(), source := folder / "resnet50.onnx")
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        source, resnet, Photographs(), per_channel=True, activation_type=unsigned
    )
    return suite.load([str(minilm)], shapes={"": (1, 128)}) + suite.load([str(resnet)])


def int8(flags, goal):
    with tempfile.TemporaryDirectory() as folder:
        results = timed(quantized(Path(folder)), flags)
    rows = [
        [
            *(each.name, duration(each.seconds), each.best_peer, duration(each.peer_seconds)),
            wording.rounded_ratio(each.ratio),
        ]
        for each in results
    ]
    show_table(["Network", "Time", "Faster peer", "Its time", "Ratio"], rows)
    return judged("int8 against the faster peer", [each.ratio for each in results], goal)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--emulate", choices=["amx", "bf16"], help="show only this unit's errors")
    add_repeat_flags(parser)
    flags = parser.parse_args()
    if flags.emulate:
        over_float32(f"llvm -{flags.emulate}=1 -emulate=1")
        return 0
    target, info = devices.require_device("llvm")
    show(wording.machine(empty_run(target, info).device))
    has_amx, are_met = "amx" in target.units, []
    if has_amx:
        are_met.append(beside_openvino(target, flags))
        judged("bfloat16 over float32", over_float32(target), None)
    elif "bf16" in target.units:
        goal = DOT_GOAL if platform.machine() == "x86_64" else None  # bfmmla has none.
        are_met.append(judged("bfloat16 over float32", over_float32(target), goal))
    else:
        show("This processor has no unit for bfloat16")
    are_met.append(int8(flags, INT8_GOAL if has_amx else None))
    return int(not all(are_met))


if __name__ == "__main__":
    sys.exit(main())
