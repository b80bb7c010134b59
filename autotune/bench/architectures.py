"""These PyTorch modules are the suite's networks. Published weights come from Hugging Face."""

from collections.abc import Callable
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

from autotune.graph.builtin import MOBILENET_V2_STAGES

_CLASSES = 1000  # ImageNet has this many.


def _convolution(
    inputs: int, filters: int, size: int, stride: int = 1, groups: int = 1
) -> nn.Conv2d:
    return nn.Conv2d(inputs, filters, size, stride, size // 2, groups=groups, bias=False)


class _ResidualBlock(nn.Module):
    """The block has a convolution for each (filters, size, stride), named as in timm's weights."""

    def __init__(self, inputs: int, layers: list[tuple[int, int, int]]) -> None:
        super().__init__()
        self.depth, channels = len(layers), inputs
        for number, (filters, size, stride) in enumerate(layers, start=1):
            self.add_module(f"conv{number}", _convolution(channels, filters, size, stride))
            self.add_module(f"bn{number}", nn.BatchNorm2d(filters))
            channels = filters
        stride = max(stride for *_, stride in layers)
        shortcut = [_convolution(inputs, channels, 1, stride), nn.BatchNorm2d(channels)]
        self.downsample = nn.Sequential(*shortcut) if inputs != channels else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for number in range(1, self.depth + 1):
            y = self.get_submodule(f"bn{number}")(self.get_submodule(f"conv{number}")(y))
            y = y.relu_() if number < self.depth else y
        return y.add_(self.downsample(x)).relu_()


class _ResNet(nn.Module):
    def __init__(self, blocks: tuple[int, ...], *, bottleneck: bool) -> None:
        super().__init__()
        self.conv1, self.bn1 = _convolution(3, 64, 7, stride=2), nn.BatchNorm2d(64)
        self.relu, self.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, stride=2, padding=1)
        channels = 64
        for stage, count in enumerate(blocks):
            width, layer = 64 << stage, nn.Sequential()
            for block in range(count):
                middle = (width, 3, 2 if stage > 0 and block == 0 else 1)
                last = (4 * width, 1, 1) if bottleneck else (width, 3, 1)
                first = [(width, 1, 1)] if bottleneck else []
                layer.append(_ResidualBlock(channels, [*first, middle, last]))
                channels = last[0]
            self.add_module(f"layer{stage + 1}", layer)
        self.pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.fc = nn.Linear(channels, _CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        for child in self.children():
            x = child(x)
        return x


def _pretrained(model: nn.Module, repository: str) -> nn.Module:
    model.load_state_dict(load_file(hf_hub_download(repository, "model.safetensors")))
    return model.eval()


def _relu6_layer(
    inputs: int, filters: int, size: int, stride: int = 1, groups: int = 1
) -> nn.Module:
    convolution = _convolution(inputs, filters, size, stride, groups)
    return nn.Sequential(convolution, nn.BatchNorm2d(filters), nn.ReLU6(inplace=True))


class _InvertedResidual(nn.Module):
    def __init__(self, inputs: int, filters: int, expansion: int, stride: int) -> None:
        super().__init__()
        wide = inputs * expansion
        self.has_shortcut = stride == 1 and inputs == filters
        self.layers = nn.Sequential(
            _relu6_layer(inputs, wide, 1) if expansion > 1 else nn.Identity(),
            _relu6_layer(wide, wide, 3, stride, groups=wide),
            _convolution(wide, filters, 1),
            nn.BatchNorm2d(filters),
        )

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.layers(x)
        return x + y if self.has_shortcut else y


def _mobilenet_v2() -> nn.Module:
    model, channels = nn.Sequential(_relu6_layer(3, 32, 3, stride=2)), 32
    for expansion, filters, count, stride in MOBILENET_V2_STAGES:
        for block in range(count):
            model.append(_InvertedResidual(channels, filters, expansion, 1 if block else stride))
            channels = filters
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, _CLASSES)]
    return model.append(_relu6_layer(channels, 1280, 1)).extend(nn.Sequential(*head))


def seeded(make: Callable[[], nn.Module], images: Tensor | None = None) -> nn.Module:
    """Make a network with seeded random weights, whose batch norms keep activations near one.

    With untrained statistics the signal fades from layer to layer, until the output is the last
    bias whatever the kernels before it compute. The statistics are those of `images`, or of noise.
    """
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = make().eval()
        norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
        for norm in norms:
            norm.train()
            norm.momentum = 1.0
            norm.weight.uniform_(0.5, 1.0)
            norm.bias.uniform_(0.0, 1.0)
        if norms:
            model(torch.randn(4, 3, 224, 224) if images is None else images)
    return model.eval()


class LastHiddenState(nn.Module):
    """This wraps a transformers model to take tensors by position and return its first output."""

    def __init__(self, model: nn.Module, *names: str) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors: Tensor) -> Any:
        return self.model(**dict(zip(self.names, tensors, strict=True)))[0]


def _transformer(repository: str, *names: str) -> nn.Module:
    from transformers import AutoModel
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    return LastHiddenState(AutoModel.from_pretrained(repository), *names).eval()


def _untrained_minilm() -> nn.Module:
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 384, "intermediate_size": 1536}
    model = BertModel(BertConfig(num_hidden_layers=6, num_attention_heads=12, **sizes), False)
    return LastHiddenState(model, "input_ids", "attention_mask", "token_type_ids")


MODULES: dict[str, Callable[[], nn.Module]] = {
    "resnet18": lambda: _pretrained(
        _ResNet((2, 2, 2, 2), bottleneck=False), "timm/resnet18.a1_in1k"
    ),
    "resnet18_seeded": lambda: seeded(lambda: _ResNet((2, 2, 2, 2), bottleneck=False)),
    "resnet50": lambda: _pretrained(
        _ResNet((3, 4, 6, 3), bottleneck=True), "timm/resnet50.a1_in1k"
    ),
    "mobilenet_v2": lambda: seeded(_mobilenet_v2),
    "minilm": lambda: _transformer(
        "sentence-transformers/all-MiniLM-L6-v2", "input_ids", "attention_mask", "token_type_ids"
    ),
    "minilm_seeded": lambda: seeded(_untrained_minilm),
    "dinov2": lambda: _transformer("facebook/dinov2-small", "pixel_values"),
    "distilbert": lambda: _transformer(
        "distilbert/distilbert-base-uncased", "input_ids", "attention_mask"
    ),
}
