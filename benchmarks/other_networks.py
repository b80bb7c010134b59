"""Untuned speed on published architectures that are in no shipped log, from both exporters.

    pip install '.[networks]' torchvision
    python benchmarks/other_networks.py --target llvm

Each must agree with ONNX Runtime. Over the faster of ONNX Runtime and OpenVINO, the ratios must
reach 1.15 as a geometric mean, and none may fall below 0.9.
"""

import argparse
import statistics
import sys
import warnings
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from common import add_repeat_flags, tell_result

from autotune import Error, devices, disk_cache
from autotune.bench import suite, wording
from autotune.bench.repeats import median_results
from autotune.cli.output import duration, show, show_table, tell
from autotune.dispatch import log_sources

MEAN_GOAL, LOWEST_GOAL = 1.15, 0.9
EXPORTERS = {"dynamo": True, "script": False}


def varied(model):
    """Randomise constant parameters, since zero biases and tiny scales would hide mistakes."""
    for parameter in model.parameters():
        if parameter.min() == parameter.max():
            parameter.uniform_(*((0.5, 1) if parameter.any() else (-0.1, 0.1)))
    return model


def vision(name, batch=1, **options):
    import torch
    import torchvision

    from autotune.bench.architectures import seeded

    model = seeded(lambda: varied(torchvision.models.get_model(name, **options)))
    return model, {"image": torch.zeros(batch, 3, 224, 224)}


def vit_tiny(batch):
    import torch
    from transformers import ViTConfig, ViTModel

    from autotune.bench.architectures import LastHiddenState, seeded

    config = ViTConfig(hidden_size=192, num_attention_heads=3, intermediate_size=768)
    model = LastHiddenState(seeded(lambda: varied(ViTModel(config))), "pixel_values")
    return model, {"pixel_values": torch.zeros(batch, 3, 224, 224)}


def text(repository, batch, length, **options):
    import torch
    from transformers import AutoModel

    from autotune.bench.architectures import LastHiddenState

    names = ("input_ids", "attention_mask")
    model = LastHiddenState(AutoModel.from_pretrained(repository, **options), *names)
    return model, {name: torch.ones(batch, length, dtype=torch.int64) for name in names}


def whisper_encoder():
    import torch
    from transformers import AutoModel

    from autotune.bench.architectures import LastHiddenState

    encoder = AutoModel.from_pretrained("openai/whisper-tiny").encoder
    return LastHiddenState(encoder, "input_features"), {"input_features": torch.zeros(1, 80, 3000)}


ARCHITECTURES = {
    "efficientnet_b0": partial(vision, "efficientnet_b0"),  # squeeze-and-excite, 5×5 depthwise
    "mobilenet_v3_large_batch8": partial(vision, "mobilenet_v3_large", 8),  # hardswish
    "convnext_tiny": partial(vision, "convnext_tiny"),  # 7×7 depthwise, layer norm
    "resnext50": partial(vision, "resnext50_32x4d"),  # grouped
    "regnet_y_400mf_batch2": partial(vision, "regnet_y_400mf", 2),  # grouped, squeeze-and-excite
    "densenet121": partial(vision, "densenet121"),  # concatenation, batch norm before convolution
    "squeezenet1_1_batch8": partial(vision, "squeezenet1_1", 8),  # odd image sizes
    "googlenet_batch2": partial(vision, "googlenet", 2, aux_logits=False, init_weights=True),
    "shufflenet_v2": partial(vision, "shufflenet_v2_x1_0"),  # 58 and 116 channels, shuffles
    "distilbert_length77": partial(text, "distilbert/distilbert-base-uncased", 1, 77),
    "distilgpt2_batch2_length61": partial(text, "distilbert/distilgpt2", 2, 61, use_cache=False),
    "vit_tiny_batch2": partial(vit_tiny, 2),
    "whisper_tiny_encoder": whisper_encoder,  # one-dimensional convolutions, 1,500 positions
}


def exported(folder, pattern):
    """Yield the files whose names match, and export those that are missing."""
    import torch

    folder.mkdir(parents=True, exist_ok=True)
    for name, make in ARCHITECTURES.items():
        for exporter, dynamo in EXPORTERS.items():
            path = folder / f"{name}-{exporter}.onnx"
            if not fnmatchcase(path.stem, pattern):
                continue
            if not path.exists():
                tell(f"Exporting {path}")
                model, inputs = make()
                draft = path.with_suffix(".part")
                with warnings.catch_warnings(action="ignore"):
                    torch.onnx.export(
                        *(model.eval(), tuple(inputs.values()), draft),
                        **{"input_names": list(inputs), "output_names": ["output"]},
                        **{"dynamo": dynamo, "external_data": False, "verbose": False},
                    )
                draft.replace(path)
            yield path


def measured(files, target, rounds, runs):
    """Compare each file with its peers. With no rounds, it is only compiled and checked."""
    benchmarks, sources = suite.load(map(str, files)), log_sources(store=False)
    return median_results(benchmarks, target, sources, rounds, runs, tell_result)


def reaches_goals(results):
    peers = ["ONNX Runtime", "OpenVINO"]
    rows = [
        [
            *(result.name, duration(result.seconds) if result.seconds else "failed"),
            *(duration(result.peers[p].seconds) if p in result.peers else "" for p in peers),
            wording.rounded_ratio(result.ratio),
        ]
        for result in results
    ]
    show_table(["Network", "Time", *peers, "Ratio"], rows)
    ratios = [result.ratio for result in results if result.ratio]
    if not ratios:
        return False
    mean = statistics.geometric_mean(ratios)
    words = wording.rounded_ratio(mean)
    show(f"\nGeometric mean of {len(ratios)}: {words} (the goal is {MEAN_GOAL}×)")
    show(f"Lowest: {wording.rounded_ratio(min(ratios))} (the goal is {LOWEST_GOAL}×)")
    has_both_peers = all(set(peers) <= result.peers.keys() for result in results)
    return has_both_peers and mean >= MEAN_GOAL and min(ratios) >= LOWEST_GOAL


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--folder", type=Path, help="take the ONNX files here, and export none")
    parser.add_argument("--only", default="*", metavar="PATTERN", help="such as '*-dynamo'")
    parser.add_argument("--agreement", action="store_true", help="check, but do not time")
    parser.add_argument("--export", type=Path, metavar="FOLDER", help="only write the files here")
    add_repeat_flags(parser)
    flags = parser.parse_args()
    if flags.folder:
        files = [f for f in sorted(flags.folder.glob("*.onnx")) if fnmatchcase(f.stem, flags.only)]
    else:
        files = list(
            exported(flags.export or disk_cache.private_folder("other-networks"), flags.only)
        )
    if not files:
        parser.error("no network matches")
    if flags.export:
        return 0
    _, info = devices.require_device(flags.target)
    show(f"{info.name}, {info.target.compute_units} cores, target {flags.target}")
    rounds, runs = (0, 1) if flags.agreement else (flags.rounds, flags.runs)
    results = measured(files, flags.target, rounds, runs)
    agreeing = sum(not result.error for result in results)
    is_fast = flags.agreement or reaches_goals(results)
    show(f"{agreeing} of {len(results)} agree with ONNX Runtime")
    return int(agreeing < len(results) or not is_fast)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Error as error:
        sys.exit(f"error: {error}")
