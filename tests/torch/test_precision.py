"""The backend under autocast, and with `precision` and `weights`."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from autotune.torch import explain, optimize
from autotune.torch.examples import error_of
from tests.torch.compiled import compile, varied

pytestmark = pytest.mark.slow


class Block(nn.Module):
    """Under autocast its first result is bfloat16, and its second float32."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU())
        self.qkv, self.norm = nn.Linear(32, 96), nn.LayerNorm(32)

    def forward(self, image, skip):
        tokens = (features := self.stem(image)).flatten(2).mT
        q, k, v = self.qkv(tokens)[:, None].chunk(3, -1)
        return features, self.norm(F.scaled_dot_product_attention(q, k, v)[:, 0] + skip)


def under_autocast(fast, model, *inputs):
    with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16):
        found, results, expected = explain(fast, *inputs), fast(*inputs), model(*inputs)
    assert error_of(results, expected) < 2e-2  # It is infinite if a dtype differs.
    assert [x.stride() for x in tree_leaves(results)] == [x.stride() for x in tree_leaves(expected)]
    return found, results


def test_autocast_runs_in_one_schedule_and_keeps_its_dtypes():
    torch.manual_seed(0)
    model, skip = varied(Block()), torch.randn(32)
    fast = compile(model)
    for batch in 2, 3:  # The second call compiles for every size.
        found, results = under_autocast(fast, model, torch.randn(batch, 3, 8, 8), skip)
        assert (found.schedules, found.left) == (1, {})
        assert [each.dtype for each in results] == [torch.bfloat16, torch.float32]


def test_a_rounding_that_the_model_looks_at_is_kept():
    def rounded(x, w):
        y = x @ w
        return y, (x - x.bfloat16().float()) * 256, y == 0.1

    torch.manual_seed(0)
    x, w = torch.randn(4, 8), torch.eye(8)
    x[0, 0] = 0.1
    found, (_, residue, is_tenth) = under_autocast(compile(rounded), rounded, x, w)
    assert found.schedules and residue.abs().max() > 0.1 and is_tenth[0, 0]


def test_a_model_with_weights_of_bfloat16_is_left_to_pytorch():
    model = nn.Linear(8, 8).bfloat16()
    with torch.no_grad():
        found = explain(compile(lambda x: model(x.bfloat16())), torch.ones(2, 8))
    assert not found.schedules and "bfloat16" in str(found)


def test_autocast_and_the_option_reach_the_products():
    torch.manual_seed(0)
    model, x, target = nn.Linear(32, 32).eval(), torch.randn(40, 32), "llvm -bf16=1 -emulate=1"
    found, _ = under_autocast(compile(model, target=target), model, x)
    report = optimize(model, x, target=target, precision="bfloat16", keep_slower=True).report
    for each in found, report:
        assert [w.precision for w in each.workloads if w.op == "dense"] == ["bfloat16"]
    assert 1e-4 < report.error < 1e-2


def test_optimize_reports_what_quantized_weights_cost():
    """The weight is large enough that it would otherwise be read in place."""
    torch.manual_seed(0)
    model, x = nn.Linear(1024, 1024).eval(), torch.randn(1, 1024)
    report = optimize(model, x, weights="int4", keep_slower=True).report
    assert [each.op for each in report.workloads] == ["quantized_dense"]
    assert 2e-2 < report.error < 0.2
