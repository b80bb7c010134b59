"""Pretrained ResNet-18 through `autotune.torch.optimize`, beside eager PyTorch on the same cores.

    pip install huggingface_hub safetensors scikit-image
    python benchmarks/resnet18_torch.py

It fails unless every photograph gets the original's top five classes, with logits within 1e-3,
and the optimized model is at least as fast. `--onnx FILE` writes the original for `tune --model`.
"""

import argparse
import statistics
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import nn

import autotune.torch
from autotune.torch.openmp import LINGER_SECONDS

PHOTOGRAPHS = ["astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"]
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
LOGIT_TOLERANCE, SPEED_GOAL = 1e-3, 1.0


def convolution(channels, filters, size, stride=1):
    return nn.Conv2d(channels, filters, size, stride, size // 2, bias=False)


class Block(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        stride = filters // channels
        self.conv1, self.bn1 = convolution(channels, filters, 3, stride), nn.BatchNorm2d(filters)
        self.conv2, self.bn2 = convolution(filters, filters, 3), nn.BatchNorm2d(filters)
        shortcut = [convolution(channels, filters, 1, stride), nn.BatchNorm2d(filters)]
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return y.add_(self.downsample(x)).relu_()


class ResNet18(nn.Module):
    """With the published weights' names."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = convolution(3, 64, 7, stride=2), nn.BatchNorm2d(64)
        self.pool = nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(filters // 2, 64), filters), Block(filters, filters))
            for filters in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, x):
        x = self.pool(self.bn1(self.conv1(x)).relu_())
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def pretrained():
    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model.eval()


def photograph(name):
    path = Path(find_spec("skimage").origin).parent / "data" / name
    pixels = np.asarray(ImageOps.fit(Image.open(path).convert("RGB"), (224, 224))) / 255
    return torch.tensor((pixels - MEAN) / DEVIATION).float().permute(2, 0, 1)[None].contiguous()


def agrees(model, optimized, name):
    image = photograph(name)
    expected, logits = model(image)[0], optimized(image)[0]
    wanted, top = expected.topk(5).indices.tolist(), logits.topk(5).indices.tolist()
    difference = float((logits - expected).abs().max())
    verdict = "as the original" if top == wanted else f"NOT the original's {wanted}"
    print(f"{name:20} top five {top}, {verdict}; logits within {difference:.1e}")
    return top == wanted and difference <= LOGIT_TOLERANCE


def median_seconds(models, image, rounds, calls=10):
    """The models take turns, with a pause in which the other's effect on the threads wears off."""
    times = [[] for _ in models]
    for _ in range(rounds):
        for model, own in zip(models, times, strict=True):
            time.sleep(2 * LINGER_SECONDS)
            model(image)
            for _ in range(calls):
                start = time.perf_counter()
                model(image)
                own.append(time.perf_counter() - start)
    return map(statistics.median, times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15, help="turns that each model takes")
    parser.add_argument(
        "--freeze", action="store_true", help="do not check the weights on each call"
    )
    parser.add_argument("--onnx", metavar="FILE", help="only write the original model here")
    flags = parser.parse_args()
    model, image = pretrained(), photograph(PHOTOGRAPHS[0])
    if flags.onnx:
        torch.onnx.export(model, (image,), flags.onnx, dynamo=False)
        return
    optimized = autotune.torch.optimize(model, image, freeze=flags.freeze)
    print(optimized.report, end="\n\n")
    with torch.inference_mode():
        agreements = [agrees(model, optimized, name) for name in PHOTOGRAPHS]
        eager, ours = median_seconds([model, optimized], image, flags.rounds)
    threads = torch.get_num_threads()
    print(f"\neager PyTorch {torch.__version__}, {threads} threads: {eager * 1e3:.2f} ms")
    print(f"optimized: {ours * 1e3:.2f} ms, {eager / ours:.2f}× (the goal is {SPEED_GOAL}×)")
    sys.exit(0 if all(agreements) and eager / ours >= SPEED_GOAL else 1)


if __name__ == "__main__":
    main()
