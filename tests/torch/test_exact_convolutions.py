"""The backend and `optimize` keep Winograd out of the convolutions where it would show."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from autotune.torch.examples import Example
from autotune.torch.sensitivity import exact_sites
from tests.torch.compiled import agrees, compile
from tests.torch.networks import replace_all

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


class Two(nn.Module):
    def __init__(self, end, channels=4):
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, bias=False) for _ in range(2))
        self.end = end

    def forward(self, x):
        return self.end(self.second(self.first(x * 2 - 1).relu_()))


class TwoInInferenceMode(Two):
    @torch.inference_mode()
    def forward(self, x):
        return super().forward(x)


class Image(torch.Tensor):
    def __deepcopy__(self, memo):
        return self.clone()


def through_a_slice(y):
    whole = torch.ones(2, *y.shape)
    whole[1] = y
    return whole.log()


@pytest.mark.parametrize(
    ("end", "is_exact"),
    [
        (lambda y: F.max_pool2d(F.gelu(y) / 3, 2) ** 2, False),
        (lambda y: nn.BatchNorm2d(4).eval()(y).softmax(1), False),
        (lambda y: (y @ y).sqrt() + torch.zeros_like(y).round(), False),
        (lambda y: y.relu().mean(1) > 0, True),
        (lambda y: torch.ones(1) / y.clamp(min=1e-8), True),
        (lambda y: y.abs_().sqrt_(), True),
        (lambda y: y.long(), True),
        (lambda y: y.argmax(1), True),
        (F.instance_norm, True),
        (through_a_slice, True),
        (lambda y: y.numpy() > 0, True),
        (lambda y: torch.addmm(y[0, 0], torch.ones(4, 2), torch.ones(2, 4)) > 0, True),
        (lambda y: F.max_pool2d(y, 2, return_indices=True), True),
    ],
)
@pytest.mark.parametrize("kind", [Two, TwoInInferenceMode])
def test_values_are_followed_through_the_example(kind, end, is_exact):
    with torch.no_grad():
        sites = exact_sites(kind(end), Example.of(torch.randn(1, 4, 8, 8)))
    assert sites == {name: ["conv2d 4"] for name in ["first", "second"][: 1 + is_exact]}


@pytest.mark.parametrize("form", [torch.Tensor.to_sparse, lambda x: x.as_subclass(Image)])
def test_an_input_is_raw_whatever_kind_of_tensor_it_is(form):
    model = Two(torch.relu)
    model.register_forward_pre_hook(lambda _, given: given[0].to_dense())
    with torch.no_grad():
        assert list(exact_sites(model, Example.of(form(torch.randn(1, 4, 8, 8))))) == ["first"]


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
    assert [each.precision for each in found.workloads if each.op == "conv2d"] == ["exact", second]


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
    fast = replace_all(model, x)
    assert [each.precision for each in fast.report.workloads] == ["exact", "exact"]
    with torch.no_grad():
        assert torch.equal(fast(x), model(x)) and not model(x).all()
        x[0, 0, 2, 2] = torch.nan
        assert torch.equal(fast.first(x).isnan(), model.first(x).isnan())
    relaxed = replace_all(Two(torch.relu), torch.randn(1, 4, 8, 8))
    assert [each.precision for each in relaxed.report.workloads] == ["exact", None]
