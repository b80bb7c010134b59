"""Pretrained networks under `tolerance=`, on inputs that were not among the samples.

    pip install '.[bench]'
    python benchmarks/tolerance.py
    python benchmarks/tolerance.py --target "llvm -emulate=1 -amx=1 -bf16=1 -vector_width=16"

An emulated target prints errors only.
It exits with 1 if an input passes its tolerance, or if AMX misses the goal for 1e-4.
"""

import argparse
import statistics
import sys
import time
from collections import Counter
from functools import partial

import numpy as np
from common import photograph

import autotune
from autotune import devices
from autotune.bench import wording, zoo
from autotune.bench.runner import empty_run
from autotune.cli.output import duration, show, show_table
from autotune.devices.device import wall_time
from autotune.measure.mismatch import error_of
from autotune.measure.turns import paired_medians, time_in_turns

ROWS = [("ResNet-50", 1e-2), ("MiniLM-L6", 1e-2), ("MiniLM-L6", 1e-4), ("DINOv2-small", 1e-4)]
TIGHT, TIGHT_GOAL = 1e-4, 1.2  # the speed over float32 on AMX, as a geometric mean
TURNS = 21

SAMPLE_PHOTOGRAPHS = (
    "astronaut.png brick.png coffee.png coins.png ihc.png moon.png rocket.jpg text.png"
)
OTHER_PHOTOGRAPHS = """chelsea.png camera.png cell.png clock_motion.png grass.png gravel.png
page.png hubble_deep_field.jpg microaneurysms.png motorcycle_left.png retina.jpg"""
SAMPLE_SENTENCES = """\
The ferry leaves the harbour at seven, unless the fog is too thick.
How do I reset the password for my account?
Quarterly revenue rose by 4.2%, while operating costs stayed flat.
Thanks!
She planted tomatoes, beans and a row of sunflowers along the southern fence.
The patient reported mild dizziness after the second dose.
A compiler turns source code into instructions that a processor can run.
Nobody in the village could remember a colder winter than that one.
Book a table for four at an Italian restaurant near the station.
The defender was sent off in the 63rd minute, and the match ended in a draw.""".splitlines()
OTHER_SENTENCES = """\
What is the tallest mountain in South America?
Preheat the oven to 180 degrees and butter a shallow dish.
The committee postponed its vote until the budget has been audited.
No.
My parcel arrived two weeks late and the box was crushed.
Whales sing to each other across hundreds of kilometres of ocean.
Error 404: the requested page could not be found on this server.
He tuned the violin, took a breath, and began the slow movement.
Interest rates are expected to fall in the second half of the year.
cheap flights london to lisbon march
Photosynthesis stores the energy of sunlight in sugar.
I loved the first half of the film, but the ending made no sense at all.
The tenant shall give three months' notice in writing.
Turn left after the bridge and follow the river for about a mile.
Wo ist der nächste Bahnhof?
The telescope found water vapour in the atmosphere of a distant planet.
Our meeting has moved to Thursday at 10:30, in room B12.
A prime number has exactly two divisors.
The children built a dam of stones and watched the stream find a way round it.
Why does my laptop get so hot when it is charging?""".splitlines()


def photographs(name, files):
    return [{name: photograph(each)[1]} for each in files.split()]


def texts(sentences):
    """Return each sentence, and then passages of them, of which the last has 128 tokens."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(128)
    passages = [" ".join(each) for each in (sentences[:3], sentences[3:9], sentences * 2)]
    ids = [np.array([tokenizer.encode(each).ids], np.int64) for each in sentences + passages]
    return [
        {"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": np.zeros_like(x)}
        for x in ids
    ]


def inputs_of(network):
    """Return the samples, and the other inputs."""
    if network.shapes == zoo.TOKENS:
        return texts(SAMPLE_SENTENCES), texts(OTHER_SENTENCES)
    [(name, _)] = network.shapes
    return photographs(name, SAMPLE_PHOTOGRAPHS), photographs(name, OTHER_PHOTOGRAPHS)


def measured(name, tolerance, flags):
    """Return a row of the table, and the speed over float32 unless the target is emulated."""
    network = zoo.NETWORKS[name]
    samples, others = inputs_of(network)
    compiled = partial(
        autotune.compile, network.file(), flags.target, shapes=dict(network.shapes), logs=flags.logs
    )
    plain, start = compiled(), time.monotonic()
    lowered = compiled(tolerance=tolerance, samples=samples)
    spent, choice = time.monotonic() - start, lowered.choice
    errors = [error_of(lowered(**each), plain(**each)) for each in others]
    counts = Counter(choice.layers.values()).most_common()
    row = [
        *(name, f"{tolerance:.0e}", ", ".join(f"{n} {option}" for option, n in counts) or "none"),
        f"{choice.error:.1e} ({len(samples)})",
        f"{max(errors):.1e} ({len(others)})",
        "MISSED" if max(errors) > tolerance else "kept" if counts else "not tested",
    ]
    if lowered.target.is_emulated:
        return row, None

    def seconds(model):
        model(**others[-1])
        return wall_time(lambda: model(**others[-1]), 1)

    before, after = paired_medians(time_in_turns([plain, lowered], seconds, TURNS))
    times = [duration(before), duration(after), wording.ratio(before / after), duration(spent)]
    return row + times, before / after


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--only", default="", help="a part of a network's name")
    parser.add_argument("--tolerance", type=float, help="only the rows that have this one")
    parser.add_argument("--logs", action="append", default=[], help="a log to read; repeatable")
    flags = parser.parse_args()
    target, info = devices.require_device(flags.target, None)
    chosen = [
        (name, tolerance)
        for name, tolerance in ROWS
        if flags.only.lower() in name.lower() and flags.tolerance in (None, tolerance)
    ]
    if not chosen:
        parser.error(f"no row is chosen; they are {ROWS}")
    results = {each: measured(*each, flags) for each in chosen}
    headings = ["Network", "Tolerance", "Layers lowered", "Error: samples", "Other inputs", ""]
    if target.is_emulated:
        show(f"{flags.target}: the layers are chosen by their FLOPs, and nothing is timed")
    else:
        show(wording.machine(empty_run(target, info).device))
        headings += ["float32", "Lowered", "Speed", "Compiling"]
    rows = [row for row, _ in results.values()]
    show_table(headings, rows)
    is_missed = any("MISSED" in row for row in rows)
    if tight := [speed for (_, each), (_, speed) in results.items() if each == TIGHT and speed]:
        mean, has_goal = statistics.geometric_mean(tight), "amx" in target.units
        goal = f"the goal is {TIGHT_GOAL}×" if has_goal else "the goal is for AMX, which this lacks"
        show(f"\ntolerance={TIGHT:.0e} over float32: {wording.ratio(mean)}; {goal}")
        is_missed |= has_goal and mean < TIGHT_GOAL
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
