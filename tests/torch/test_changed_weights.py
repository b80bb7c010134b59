"""Every write to a weight is seen by the next call, however it is made."""

import ctypes
import functools
import random

import pytest
import torch
from torch import nn

from autotune import Target, devices
from autotune.devices import nvrtc
from autotune.plan import Plan
from autotune.runtime import executor
from autotune.templates.render import render
from autotune.torch import fingerprint
from autotune.torch.backend import captured
from autotune.torch.stamp import Stamp
from tests.torch.compiled import agrees, compile
from tests.torch.networks import assert_same, on_backend

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def uncounted_writes(weight):
    """PyTorch counts none of these. The view and the address are taken before the first call."""
    view, address = weight.detach().numpy(), weight.data_ptr()

    def swap_rows():
        view[[0, 1]] = view[[1, 0]]

    def negate_two():
        view[2, 1::2] *= -1

    yield from (swap_rows, negate_two, lambda: weight.data[-1, -1].add_(1))
    yield lambda: ctypes.memset(address + 8, 0, 4)


@pytest.mark.parametrize("target", ["llvm", pytest.param("opencl", marks=pytest.mark.slow)])
def test_any_bit_of_a_tensor_counts_and_none_of_its_neighbours(target, monkeypatch):
    monkeypatch.setattr(fingerprint, "host_device", lambda: devices.require_device(target))
    monkeypatch.setattr(fingerprint, "_hasher", functools.cache(fingerprint._hasher.__wrapped__))
    draw, memory = random.Random(0), torch.zeros(40_100, dtype=torch.uint8)
    for _ in range(60):
        start = draw.randrange(1, 24)
        end = start + draw.choice([1, 2, 7, 8, 9, 17, 16_384, 16_400, 40_000])
        taken = Stamp([torch.ones(3), memory[start:end], torch.empty(0)], freeze=False)
        memory[start - 1] ^= 255
        memory[end] ^= 255
        assert taken.has_same_values()
        memory[draw.choice([start, end - 1, draw.randrange(start, end)])] ^= 1 << draw.randrange(8)
        assert taken.only([0, 2]).has_same_values()
        assert not taken.only([1]).has_same_values() and not taken.has_same_values()


def test_the_kernel_compiles_for_cuda():
    source = render(Plan("fingerprint.c.j2", {"threads": 32}, ()), Target("cuda -arch=sm_80"))
    assert len(nvrtc.compile_cuda(source, 80).kernels["fingerprint"].parameters) == 3


def test_the_backend_sees_each_write(monkeypatch):
    monkeypatch.setattr(captured, "MOST_WASTED", 99)
    model = nn.Linear(4, 4).eval()
    writes, fast = list(uncounted_writes(model.weight)), compile(model)
    for write in (lambda: None), *writes:
        write()
        assert agrees(fast, model, torch.randn(2, 4)).schedules == 1


def test_optimize_sees_each_write():
    model, x = nn.Linear(4, 5), torch.randn(2, 4)
    fast = on_backend(model, x)
    for ours, theirs in zip(
        *(list(uncounted_writes(m.weight)) for m in (fast, model)), strict=True
    ):
        assert_same(fast, model, x)
        ours(), theirs()
        assert_same(fast, model, x)


def test_frozen_weights_are_not_read_again():
    model, x = nn.Linear(4, 4).eval(), torch.randn(2, 4)
    optimized = on_backend(model, x, freeze=True)
    for fast, owner in (compile(model, freeze=True), model), (optimized, optimized):
        with torch.no_grad():
            before = fast(x)
            owner.weight.data.neg_()
            assert torch.equal(fast(x), before)
            owner.weight.mul_(2)  # which PyTorch counts, so that it costs nothing to notice
            torch.testing.assert_close(fast(x), x @ owner.weight.T + owner.bias)


def test_a_table_that_pytorch_reads_in_place_is_not_checked():
    model = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 4)).eval()
    fast, ids = compile(model), torch.tensor([2, 0])
    for _ in range(2 + captured.MOST_WASTED):
        model[0].weight.data.add_(1)
        assert agrees(fast, model, ids).schedules == 1


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 3])
def test_a_gemv_reads_a_large_weight_in_place(rows, monkeypatch):
    class Layers(nn.Linear):
        def __init__(self):
            super().__init__(259, 300, bias=False)
            # A safetensors file can leave a weight at an odd address.
            odd = torch.frombuffer(bytearray(4 * 300 * 259 + 1), dtype=torch.float32, offset=1)
            self.untransposed = nn.Parameter(odd.view(300, 259).copy_(torch.randn(300, 259) / 16))

        def forward(self, x):
            return (super().forward(x) @ self.untransposed + x).relu()

    def uncopied(array):
        assert array.flags.aligned and array.flags.c_contiguous
        return array

    monkeypatch.setattr(executor, "contiguous", uncopied)
    fast = compile(model := Layers())
    for _ in range(2 + captured.MOST_WASTED):
        model.weight.data[5].add_(0.1), model.untransposed.data[7].add_(1)
        found = agrees(fast, model, torch.randn(rows, 259))
        assert [each.op for each in found.workloads] == ["dense", "matmul"]


@pytest.mark.slow
def test_weights_that_are_written_before_every_call_are_left_to_pytorch():
    model = nn.Linear(4, 4).eval()
    fast, schedules = compile(model), []
    for _ in range(2 * captured.SETTLED_CALLS):
        model.bias.data.add_(1)
        schedules.append(agrees(fast, model, torch.randn(2, 4)).schedules)
    assert sum(schedules) == captured.MOST_WASTED


@pytest.mark.slow
def test_a_write_draws_no_random_number_twice():
    model, x, drawn = nn.Linear(4, 4).eval(), torch.randn(2, 4), []

    def noisy(x):
        return torch.rand_like(model(x))

    for function in noisy, compile(noisy):
        torch.manual_seed(0)
        with torch.no_grad():
            drawn.append([(function(x), model.bias.data.add_(1))[0] for _ in range(3)])
    torch.testing.assert_close(*drawn)


def test_a_cuda_graph_captures_pytorchs_operators_unless_the_weights_are_frozen(monkeypatch):
    monkeypatch.setattr(captured, "_is_capturing", lambda: True)
    model, x = nn.Linear(4, 4).eval(), torch.randn(2, 4)
    assert "freeze" in agrees(compile(model), model, x).left["(a graph)"]
    assert agrees(compile(model, freeze=True), model, x).schedules == 1
