"""Networks of the less common operators, against PyTorch and ONNX's reference evaluator."""

import numpy as np
import pytest
from onnx import parser
from onnx.reference import ReferenceEvaluator

import autotune
from autotune.measure.mismatch import mismatch
from tests.support import GPU

torch = pytest.importorskip("torch")
nn = torch.nn


class UNet(nn.Module):
    def __init__(self, rank):
        super().__init__()
        conv, norm, pool, transposed = (
            getattr(nn, f"{name}{rank}d")
            for name in ("Conv", "BatchNorm", "MaxPool", "ConvTranspose")
        )
        self.first = nn.Sequential(conv(2, 8, 3, padding=1), norm(8), nn.ReLU())
        self.below = nn.Sequential(
            *(pool(2), conv(8, 20, 3, padding=1), nn.ReLU()),
            *(transposed(20, 8, 3, 2, padding=1, output_padding=1), norm(8), nn.ReLU()),
        )
        self.last = conv(16, 3, 1)

    def forward(self, x):
        skipped = self.first(x)
        return self.last(torch.cat([skipped, self.below(skipped)], 1))


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "target"), [(2, "llvm"), (3, "llvm"), (3, GPU)])
def test_a_u_net(rank, target, tmp_path):
    torch.manual_seed(0)
    module, x = UNet(rank).eval(), torch.randn(1, 2, *(4, 6, 10)[-rank:])
    torch.onnx.export(module, (x,), tmp_path / "unet.onnx", verbose=False)
    model = autotune.compile(tmp_path / "unet.onnx", target)
    assert mismatch(model(x.numpy()), module(x).detach().numpy(), 1e-4) is None
    [up] = [each for each in model.workloads if "transpose" in each.op]
    assert up.steps[-1].function == "relu"


@pytest.mark.slow
def test_a_deformable_layer_between_plain_ones():
    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["": 22]>
        layer (float[2,4,6,7] x, float[36,4,3,3] u, float[18,4,3,3] v, float[6,2,3,3] w, float[6] b)
            => (float[2,6,3,7] y) {
            offset = Conv <pads=[1,1,1,1], strides=[2,1]> (x, u)
            scores = Conv <pads=[1,1,1,1], strides=[2,1]> (x, v)
            mask = Sigmoid(scores)
            sums = DeformConv <pads=[1,1,1,1], strides=[2,1], group=2, offset_group=2>
                (x, w, offset, b, mask)
            y = Relu(sums)
        }""")
    compiled, random = autotune.compile(model, "llvm"), np.random.default_rng(0)
    feeds = {name: random.random(shape, "f4") - 0.5 for name, (shape, _) in compiled.inputs.items()}
    [expected] = ReferenceEvaluator(model).run(None, feeds)
    assert mismatch(compiled(**feeds), expected, 1e-4) is None
    assert [step.function for step in compiled.workloads[-1].steps] == ["add", "relu"]
