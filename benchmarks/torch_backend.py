"""`torch.compile(backend="autotune")`, untuned, against eager PyTorch and beside Inductor.

    pip install '.[networks,llvm]' torchvision
    python benchmarks/torch_backend.py
    python benchmarks/torch_backend.py --only 'resnet*' --no-inductor
    python benchmarks/torch_backend.py --generate

Each network must agree with eager PyTorch, and be at least 1.2× as fast. Ours is timed by default,
when each call checks the weights, and with `freeze`. `autotune.torch.optimize` must come within 10%
of the default. Inductor runs with freezing, which lets it too fold and pack the weights, so it is
compared with `freeze`. Without torchvision, the networks that need it are skipped. A time is the
median of three runs.

`--generate` instead times DistilGPT2's `generate` of 30 tokens with `dynamic=True`, after one other
prompt. Each prompt has a new length. The tokens must be eager's, at least 1.3× as fast.
"""

import argparse
import statistics
import sys
import time
from fnmatch import fnmatchcase
from functools import partial
from importlib.util import find_spec

import torch
from common import add_repeat_flags
from other_networks import ARCHITECTURES, vision

import autotune.torch
from autotune import Error
from autotune.bench import wording
from autotune.bench.isolation import Isolated
from autotune.bench.timing import NETWORK_SAMPLING, on_host, sample
from autotune.bench.zoo import NETWORKS
from autotune.cli.output import duration, show, show_table, tell
from autotune.measure.turns import one_turn, time_in_turns

GOAL, TOLERANCE = 1.2, 1e-3
OPTIMIZE_GOAL = 1.1  # times the backend's time
GENERATE_GOAL, NEW_TOKENS = 1.3, 30
FIRST_PROMPT, PROMPTS = 7, (11, 5, 23, 14, 9)  # their lengths
TIMEOUT_SECONDS = 3600  # for one network
COLUMNS = [
    "Network",
    "Eager",
    "Default",
    "Ratio",
    "Frozen",
    "Ratio",
    "optimize",
    "Ratio",
    "Inductor",
    "Ratio",
    "First call",
]
OTHERS = [
    "efficientnet_b0",
    "convnext_tiny",
    "densenet121",
    "distilbert_length77",
    "distilgpt2_batch2_length61",
]


def from_suite(network):
    from autotune.bench.architectures import MODULES

    dtype = torch.int64 if len(network.shapes) > 1 else torch.float32
    return MODULES[network.name](), {n: torch.ones(s, dtype=dtype) for n, s in network.shapes}


MODELS = {each.name: partial(from_suite, each) for each in NETWORKS.values()}
DEFAULT = [*MODELS, *OTHERS]
MODELS |= ARCHITECTURES
FROM_TORCHVISION = [name for name, make in MODELS.items() if getattr(make, "func", None) is vision]


def drawn(name, example):
    if example.is_floating_point():
        return torch.randn_like(example)
    return torch.randint_like(example, 1000, 2000) if name == "input_ids" else example


def measure(name, target, with_inductor, rounds):
    """Return each contender's seconds for a call and for its first call, and our report."""
    model, examples = MODELS[name]()
    torch.manual_seed(0)
    inputs = [drawn(*each) for each in examples.items()]
    ours = torch.compile(model.eval(), backend="autotune", options={"target": target})
    frozen = torch.compile(model, backend="autotune", options={"target": target, "freeze": True})
    optimized = autotune.torch.optimize(model, inputs, target=target, keep_slower=True)
    models = {"eager": model, "autotune": ours, "frozen": frozen, "optimize": optimized}
    if with_inductor:
        torch._inductor.config.freezing = True
        models["Inductor"] = torch.compile(model)
    first, calls = {}, {label: partial(each, *inputs) for label, each in models.items()}
    with torch.inference_mode():
        expected = model(*inputs)
        for label, call in calls.items():
            start = time.perf_counter()
            call()
            first[label] = time.perf_counter() - start
            if not (error := (call() - expected).abs().max() / expected.abs().max()) <= TOLERANCE:
                raise Error(f"{label} is off by {error:.1e} of the largest output")
        found = autotune.torch.explain(ours, *inputs)
        if "tuned" in found.origins:
            raise Error("some steps are tuned; set AUTOTUNE_HOME to an empty folder")
        timers = [on_host("", call, call).time for call in calls.values()]
        samples = time_in_turns(timers, partial(sample, sampling=NETWORK_SAMPLING), rounds)
    seconds = dict(zip(calls, map(statistics.median, samples), strict=True))
    return seconds, first, found


def median_of_runs(runs, *arguments):
    """Measure in a new process for each run. The first calls are those of the cold first run."""
    results = []
    for _ in range(runs):
        with Isolated(TIMEOUT_SECONDS) as process:
            results.append(process.call(measure, *arguments))
    seconds, first, found = results[0]
    medians = {label: statistics.median(each[0][label] for each in results) for label in seconds}
    return medians, first, found


def row(name, seconds, first):
    eager, ours, frozen = (seconds[each] for each in ("eager", "autotune", "frozen"))
    inductor = seconds.get("Inductor")
    return [
        *(name, duration(eager), duration(ours), wording.rounded_ratio(eager / ours)),
        *(duration(frozen), wording.rounded_ratio(eager / frozen)),
        *(duration(seconds["optimize"]), wording.rounded_ratio(eager / seconds["optimize"])),
        *((duration(inductor), wording.rounded_ratio(inductor / frozen)) if inductor else ("", "")),
        " / ".join(f"{first[each]:.0f} s" for each in ("autotune", "Inductor") if each in first),
    ]


def time_generate(target):
    """Print the times of `generate`, and return whether the default reaches its goal."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    forwards = {"eager": model.forward}
    for label, freeze in ("default", False), ("frozen", True):
        options = {"target": target, "freeze": freeze}
        forwards[label] = torch.compile(
            forwards["eager"], backend="autotune", dynamic=True, options=options
        )
    settings = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}

    def generate(prompt, forward):
        model.forward, mask, start = forward, torch.ones_like(prompt), time.perf_counter()
        tokens = model.generate(prompt, attention_mask=mask, pad_token_id=0, **settings)
        return time.perf_counter() - start, tokens

    torch.manual_seed(0)
    seconds = {label: [] for label in forwards}
    for number, length in enumerate([FIRST_PROMPT, *PROMPTS]):
        prompt = torch.randint(1000, 2000, (1, length))
        results = one_turn(list(forwards.values()), partial(generate, prompt), number)
        for label, (taken, tokens) in zip(forwards, results, strict=True):
            if not torch.equal(tokens, results[0][1]):
                sys.exit(f"error: {label} gives other tokens than eager after a prompt of {length}")
            seconds[label].append(taken)
    medians = {label: statistics.median(each[1:]) for label, each in seconds.items()}
    ratios = {label: medians["eager"] / median for label, median in medians.items()}
    rows = [
        [label, *map(duration, (*each[:2], medians[label])), wording.rounded_ratio(ratios[label])]
        for label, each in seconds.items()
    ]
    show_table(["generate", "First prompt", "Second", f"Median of {len(PROMPTS)}", "Ratio"], rows)
    show(f"\nThe goal is {GENERATE_GOAL}× eager by default")
    return ratios["default"] >= GENERATE_GOAL


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    choices = f"among {', '.join(MODELS)}; the default is the suite's five and {', '.join(OTHERS)}"
    parser.add_argument("--only", nargs="+", default=DEFAULT, metavar="PATTERN", help=choices)
    parser.add_argument("--no-inductor", action="store_true", help="whose compiles are slow")
    parser.add_argument("--target", help="by default, the backend's choice")
    parser.add_argument("--generate", action="store_true", help="time only DistilGPT2's generate")
    add_repeat_flags(parser)
    flags = parser.parse_args()
    names = [name for name in MODELS if any(fnmatchcase(name, each) for each in flags.only)]
    if not names or min(flags.rounds, flags.runs) < 1:
        parser.error("no network matches" if not names else "--rounds and --runs start at 1")
    show(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads")
    if flags.generate:
        return int(not time_generate(flags.target))
    if not find_spec("torchvision") and (skipped := [n for n in names if n in FROM_TORCHVISION]):
        show(f"Skipped, because torchvision is not installed: {', '.join(skipped)}")
        names = [name for name in names if name not in skipped]
    rows, reached, close = [], 0, 0
    for name in names:
        try:
            settings = flags.target, not flags.no_inductor, flags.rounds
            seconds, first, found = median_of_runs(flags.runs, name, *settings)
        except Error as error:
            tell(f"{name}: {error}")
            rows.append([name, "failed", *[""] * (len(COLUMNS) - 2)])
            continue
        rows.append(row(name, seconds, first))
        tell(f"{' | '.join(rows[-1])}\n{found}\n")
        reached += seconds["eager"] / seconds["autotune"] >= GOAL
        close += seconds["optimize"] / seconds["autotune"] <= OPTIMIZE_GOAL
    show_table(COLUMNS, rows)
    show(f"\n{reached} of {len(names)} reach {GOAL}× eager")
    show(f"optimize takes at most {OPTIMIZE_GOAL}× the backend's time on {close} of {len(names)}")
    return int(not names or min(reached, close) < len(names))


if __name__ == "__main__":
    sys.exit(main())
