"""Tiny models. They share their shapes, because each new one is a kernel to compile."""

import torch
from torch import nn

from autotune.torch import optimize
from autotune.torch.examples import error_of


def on_backend(model, example, **options):
    """At these sizes PyTorch is the faster, and would keep the model."""
    return optimize(model, example, keep_slower=True, **options)


def layers(optimized, op):
    return [layer.name for layer in optimized.report.layers if layer.workload.op == op]


def image(batch=2):
    return torch.randn(batch, 3, 6, 6)


def conv(**options):
    return nn.Conv2d(3, 4, 3, **{"padding": 1} | options)


def norm(kind=nn.BatchNorm2d):
    """With statistics that make a difference."""
    layer = kind(4)
    for values in layer.weight, layer.bias, layer.running_mean, layer.running_var:
        values.detach().uniform_(0.5, 2)
    return layer


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(conv(bias=False), norm(), nn.ReLU(), nn.MaxPool2d(2))
        self.head = nn.Linear(4, 5)

    def forward(self, x):
        return self.head(self.features(x).mean((2, 3))).softmax(-1)


def assert_same(optimized, model, *arguments, **options):
    with torch.no_grad():
        assert error_of(optimized(*arguments, **options), model(*arguments, **options)) <= 1e-4
