"""The backend and `optimize` keep Winograd out of the convolutions where it would show."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.torch.compiled import agrees, compile
from tests.torch.networks import on_backend

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


class Two(nn.Module):
    def __init__(self, end, channels=4):
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, bias=False) for _ in range(2))
        self.end = end

    def forward(self, x):
        return self.end(self.second(self.first(x * 2 - 1).relu_()))


def through_a_slice(y):
    whole = torch.ones(2, *y.shape)
    whole[1] = y
    return whole.log()


def precisions(found):
    return [each.precision for each in found.workloads if each.op == "conv2d"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "end",
    [
        lambda y: y.relu().mean(1) > 0,
        lambda y: torch.ones(1) / y.clamp(min=1e-8),
        lambda y: y.abs_().sqrt_(),
        lambda y: y.long(),
        lambda y: y.argmax(1),
        F.instance_norm,
        lambda y: through_a_slice(y.abs()),
        lambda y: y.numpy() > 0,
        lambda y: torch.addmm(y[0, 0], torch.ones(4, 2), torch.ones(2, 4)) > 0,
        lambda y: F.max_pool2d(y, 2, return_indices=True),
    ],
)
def test_optimize_keeps_winograd_from_a_sensitive_reader(end):
    assert precisions(on_backend(Two(end), torch.randn(1, 4, 8, 8)).report) == ["exact", "exact"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("end", "options", "second"),
    [
        (lambda y: y @ y, {}, None),
        (lambda y: y @ y, {"precision": "exact"}, "exact"),
        (lambda y: y.abs().sqrt() @ y, {}, "exact"),
        (lambda y: y.relu().sign() @ y, {}, "exact"),  # which PyTorch runs
    ],
)
def test_the_backend_chooses(end, options, second):
    model = Two(end).eval()
    found = agrees(compile(model, **options), model, torch.randn(1, 4, 8, 8))
    assert precisions(found) == ["exact", second]


@pytest.mark.slow
def test_the_backend_keeps_zeros_that_another_graph_compares():
    model, x = Two(torch.relu, channels=32), torch.rand(1, 32, 24, 24)
    x[..., 5:18, 6:19] = 0.5

    def after_a_break(x):
        torch._dynamo.graph_break()
        return model(x)

    def mask(x):
        return after_a_break(x) != 0

    assert "conv2d" in [each.op for each in agrees(compile(mask), mask, x).workloads]


@pytest.mark.slow
def test_optimize_keeps_zeros_and_a_bad_pixel_in_place():
    model, x = Two(lambda y: y != 0, channels=32), torch.rand(1, 32, 24, 24)
    x[..., 5:18, 6:19] = 0.5
    fast = on_backend(model, x)
    assert precisions(fast.report) == ["exact", "exact"]
    with torch.no_grad():
        assert torch.equal(fast(x), model(x)) and not model(x).all()
        x[0, 0, 2, 2] = torch.nan
        assert torch.equal(on_backend(model.first, x)(x).isnan(), model.first(x).isnan())
    relaxed = on_backend(Two(lambda y: y @ y), torch.randn(1, 4, 8, 8))
    assert precisions(relaxed.report) == ["exact", None]
