"""Models whose Python does more than a graph of their layers shows."""

import copy
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from autotune import Error
from autotune.torch.examples import error_of
from tests.torch.networks import Classifier, assert_same, conv, image, layers, norm, on_backend

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")]


def linear():
    return nn.Linear(4, 5)


def rows():
    return torch.randn(2, 4)


def block():
    return nn.Sequential(conv(), norm(), nn.ReLU()).eval()


class Model(nn.Module):
    """Its subclasses are the cases."""

    def __init__(self):
        super().__init__()
        self.layer, self.calls, self.history = linear(), 0, []
        self.register_buffer("total", torch.zeros(2, 5))


class AddsToAnAlias(Model):
    def forward(self, x, other):
        scores = same = self.layer(x)
        same += 10 * other
        return scores.argmax(-1)


class AddsToAnArgument(Model):
    def forward(self, x, other):
        other += (y := self.layer(x))
        return y


class WritesThroughAView(Model):
    def forward(self, x, other):
        (y := self.layer(x))[0].mul_(other[1])
        return y.relu()


class Counts(Model):
    def forward(self, x, other):
        self.calls += 1
        return self.layer(x) * self.calls


class Accumulates(Model):
    def forward(self, x, other):
        return self.total.add_(self.layer(x)).clone()


class Remembers(Model):
    def forward(self, x, other):
        self.history.append(self.layer(x))
        return sum(self.history)


class Draws(Model):
    def forward(self, x, other):
        return self.layer(x) + torch.rand(5) + random.random() + np.random.rand()


def seed():
    for generator in torch.manual_seed, random.seed, np.random.seed:
        generator(0)


@pytest.mark.parametrize("kind", Model.__subclasses__())
def test_writes_and_state_are_as_if_it_had_never_been_optimized(kind):
    model, x, other = kind().eval(), rows(), torch.randn(2, 5)
    untouched, example = copy.deepcopy(model), other.clone()

    def next_calls(module):
        with torch.no_grad():
            written = other.clone()
            return [module(x, written) for _ in range(3)], written

    seed()
    expected = next_calls(untouched)
    seed()
    optimized = on_backend(model, (x, example))
    assert layers(optimized, "dense") and torch.equal(example, other)
    torch.testing.assert_close(next_calls(optimized), expected)
    seed()
    torch.testing.assert_close(next_calls(model), expected)


def test_a_patched_method_still_runs():
    def wrapping(self, x, weight, bias):
        return nn.functional.conv2d(x.roll(1, -1), weight, bias, padding=1) - 1

    model = block()
    model[0]._conv_forward = wrapping.__get__(model[0])
    optimized = on_backend(model, image())
    assert layers(optimized, "conv2d")
    assert_same(optimized, model, image())


def test_a_forward_that_is_set_on_the_instance_still_runs():
    model = linear()
    model.forward = (lambda self, x: -nn.Linear.forward(self, x)).__get__(model)
    optimized = on_backend(on_backend(model, rows()), rows())
    assert layers(optimized, "dense")
    assert_same(optimized, model, rows())


def test_a_hook_writes_to_the_copy_and_not_to_the_original():
    class Features(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.seen = block(), {}
            self.body[0].register_forward_hook(lambda *call: self.seen.update(inner=call[-1]))

        def forward(self, x):
            self.body(x)
            return self.seen["inner"]

    model = Features().eval()
    before = model(image())
    optimized = on_backend(model, image())
    assert layers(optimized, "conv2d") == ["body.0"] and model.seen["inner"] is before
    assert_same(optimized, model, image())


def test_a_hook_that_is_added_after_a_call_runs():
    model, seen = block(), []
    optimized = on_backend(model, x := image())
    assert_same(optimized, model, x)
    optimized[1].register_forward_hook(lambda *call: seen.append(call[-1]))
    assert_same(optimized, model, x)
    torch.testing.assert_close(seen, [model[:2](x)])


def test_a_copy_that_comes_out_wrong_is_refused():
    counts = iter(range(1, 99))

    class Outside(Model):
        def forward(self, x):
            return self.layer(x) * next(counts)

    with pytest.raises(Error, match="the optimized copy is off by"):
        on_backend(Outside(), rows())


def test_the_error_counts_labels_and_nans():
    assert error_of(torch.tensor([1, 2, 3, 4]), torch.tensor([1, 2, 3, 5])) == 0.25
    assert error_of({"y": torch.tensor([torch.nan, 1])}, {"y": torch.ones(2)}) == torch.inf


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last])
def test_a_result_has_pytorchs_strides(layout, weights):
    model, x = block().to(memory_format=weights), image().contiguous(memory_format=layout)
    assert_same(optimized := on_backend(model, image()), model, x)
    assert optimized(x).stride() == model(x).stride()


@pytest.mark.parametrize(
    "derive",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_a_weight_that_is_computed(derive):
    model = nn.Sequential(derive(linear()), nn.ReLU()).eval()
    optimized = on_backend(model, rows())
    assert layers(optimized, "dense")
    assert_same(optimized, model, rows())


def test_a_fold_is_for_the_rank_that_each_call_has():
    """Of three axes a batch norm scales the middle one, and a linear layer makes the last."""
    model = nn.Sequential(nn.Linear(4, 4), norm(nn.BatchNorm1d)).eval()
    flat, deep = torch.randn(4, 4), torch.randn(1, 4, 4)
    for example in flat, deep:
        optimized = on_backend(model, example)
        assert_same(optimized, model, flat)
        assert_same(optimized, model, deep)


def test_a_fold_follows_the_state_that_is_loaded():
    model, other = block(), block()
    optimized = on_backend(model, x := image())
    assert_same(optimized, model, x)
    for source in model, other:
        optimized.load_state_dict(source.state_dict(), strict=False)
        assert_same(optimized, source, x)


def test_a_fold_follows_statistics_that_training_changes():
    optimized = on_backend(model := block(), x := image())
    for mode in False, True, False:
        assert_same(optimized.train(mode), model.train(mode), x)


def test_the_first_releases_folded_state_loads():
    file = Path(__file__).parents[1] / "released/format-1/optimized.pt"
    saved = torch.load(file, weights_only=False)
    model = nn.Sequential(*block(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), linear(), nn.Softmax(1))
    optimized = on_backend(model, image())
    optimized.load_state_dict(saved["model"].state_dict())
    torch.testing.assert_close(optimized(saved["input"]), saved["output"])


def test_autocast():
    optimized = on_backend(model := Classifier().eval(), x := image())
    with torch.autocast("cpu"), torch.no_grad():
        assert error_of(optimized(x), model(x)) < 2e-2 and model(x).dtype == torch.bfloat16
        exact = on_backend(model, x, precision="exact")
        assert torch.equal(exact(x), model(x)) and "bfloat16" in exact.report.left["addmm in head"]


@pytest.mark.parametrize("wanted", ["input", "scale"])
def test_pytorch_runs_what_needs_gradients(wanted):
    model, x, slopes = block(), image(), []
    for module in model, on_backend(model, x):
        leaf = (x if wanted == "input" else module[1].weight).requires_grad_()
        slopes += torch.autograd.grad(module(x).square().sum(), leaf)
    torch.testing.assert_close(*slopes)


def test_pytorch_runs_its_transforms():
    optimized = on_backend(model := linear(), x := rows())
    torch.testing.assert_close(*(torch.func.jvp(each, (x,), (x,)) for each in (optimized, model)))
    torch.testing.assert_close(torch.vmap(optimized)(x), model(x))
    torch.testing.assert_close(torch.fx.symbolic_trace(nn.Sequential(optimized))(x), model(x))


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_left():
    model = nn.Sequential(linear(), nn.ReLU())
    optimized = on_backend(torch.jit.script(model), rows())
    assert "TorchScript" in optimized.report.left["(the model)"]
    assert_same(optimized, model, rows())
    assert_same(on_backend(nn.Sequential(torch.jit.script(model)), rows()), model, rows())


def test_a_model_that_is_compiled_already():
    optimized = on_backend(torch.compile(model := block(), backend="eager"), image())
    assert layers(optimized, "conv2d")
    assert_same(optimized, model, image())


@pytest.mark.filterwarnings("ignore")
def test_torchscript_can_trace_the_copy():
    optimized = on_backend(model := block(), image())
    assert_same(torch.jit.trace(optimized, image()), model, image())


def test_a_lazily_negated_tensor():
    x = torch.randn(2, 4, dtype=torch.cfloat).conj().imag
    assert x.is_neg()
    assert_same(on_backend(model := linear(), rows()), model, x)
    assert_same(on_backend(model, x), model, x)
