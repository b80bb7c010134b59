"""`torch.compile(model, backend="autotune")`. Most tests share shapes, and so their kernels."""

import gc
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

import autotune
from autotune import Error, devices
from autotune.graph import linking
from autotune.torch import explain
from autotune.torch.backend import captured
from tests import cuda_standin
from tests.support import CPU
from tests.torch.compiled import agrees, check, compile, varied
from tests.torch.networks import Classifier, image

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def linear():
    return nn.Linear(4, 4).eval()


def rows(count=2):
    return torch.randn(count, 4)


def test_a_network_is_one_schedule():
    model = Classifier().eval()
    found = check(model, image())
    assert found.target.kind.name == "llvm" and found.workloads[-1].op == "softmax"
    assert str(found).startswith("schedules: 1\nsteps on llvm: ")
    with torch.no_grad(), torch.profiler.profile() as profile:
        compile(model)(image())
    ran = {event.name for event in profile.events()}
    assert "aten::empty_strided" in ran and not ran & {"aten::convolution", "aten::addmm"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (Classifier, (2, 3, 6, 6)),
        (lambda: nn.Sequential(linear(), nn.LeakyReLU(0.1), nn.LayerNorm(4, eps=1e-6)), (2, 4)),
    ],
)
def test_a_model_has_the_workloads_that_it_has_through_onnx(make, shape, tmp_path):
    model, x = varied(make()), torch.randn(shape)
    torch.onnx.export(model, (x,), path := tmp_path / "model.onnx", dynamo=True)
    assert check(model, x).workloads == autotune.compile(path, "llvm").workloads


class BertBlock(nn.Module):
    def __init__(self, is_written_out):
        super().__init__()
        self.is_written_out, self.norm = is_written_out, nn.LayerNorm(32)
        self.projections = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def forward(self, x, mask):
        q, k, v = (each(x).view(2, 12, 2, 16).transpose(1, 2) for each in self.projections[:3])
        bias = (1 - mask[:, None, None, :].float()) * -1e4
        if self.is_written_out:
            y = (q @ k.transpose(-1, -2) / 4 + bias).softmax(-1) @ v
        else:
            y = nn.functional.scaled_dot_product_attention(q, k, v, bias)
        return self.norm(x + self.projections[3](y.transpose(1, 2).reshape(x.shape)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_written_out", [False, True])
def test_masked_attention_has_the_keys_that_it_has_through_onnx(is_written_out, tmp_path):
    model = varied(BertBlock(is_written_out))
    inputs = torch.randn(2, 12, 32), (torch.arange(12) < torch.tensor([[9], [12]])).long()
    torch.onnx.export(model, inputs, path := tmp_path / "model.onnx", dynamo=True)
    exported = autotune.compile(path, "llvm")
    keys = sorted(each.key for each in exported.workloads)
    assert keys == sorted(each.key for each in check(model, *inputs).workloads)
    assert autotune.ops.attention(*[(2, 2, 12, 16)] * 3, mask=(2, 1, 1, 12)).key in keys
    result = torch.from_numpy(exported(*(each.numpy() for each in inputs)))
    torch.testing.assert_close(result, model(*inputs), rtol=1e-4, atol=1e-4)


def test_what_is_left_to_pytorch_splits_it_no_more_than_it_must():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.layer = nn.Embedding(3, 4), linear()

        def forward(self, ids):
            x = self.words(ids)
            a, b = self.layer(x).cumsum(1), self.layer(x.sin()).double().float()
            return self.layer(a), self.layer(b)[1:].T

    model = Mixed()
    found = agrees(fast := compile(model), model, torch.tensor([2, 0]))
    assert found.schedules == 2
    assert found.left["cumsum"] == "there is no kernel for it"
    assert "float64" in found.left["_to_copy #2"] and "indices" in found.left["embedding in words"]
    assert "left sin, cumsum: there is no kernel" in str(found).replace(
        "cumsum, sin", "sin, cumsum"
    )
    with torch.no_grad(), pytest.raises(IndexError):
        fast(torch.tensor([3, 0]))


def test_changed_weights_are_noticed(monkeypatch):
    monkeypatch.setattr(captured, "MOST_WASTED", 99)
    model = varied(nn.Sequential(linear(), nn.BatchNorm1d(4)))
    fast, layer = compile(model), model[0]
    for change in (
        lambda: None,
        lambda: layer.bias.detach().add_(1),
        lambda: layer.weight.data[1, 2].add_(1),
        lambda: setattr(layer.weight, "data", rows(4)),
        lambda: setattr(layer, "weight", nn.Parameter(rows(4))),
        lambda: (model.train()(rows(8)), model.eval()),
    ):
        change()
        assert agrees(fast, model, rows()).schedules == 1


def test_modules_that_share_a_graph_keep_their_own_weights_and_no_longer_than_they_live(
    monkeypatch,
):
    made, executor = [], linking.Executor

    def noted(*arguments):
        made.append(weakref.ref(result := executor(*arguments)))
        return result

    monkeypatch.setattr(linking, "Executor", noted)
    models = [linear() for _ in range(5)]
    for n in [*range(5)] * 2:
        check(models[n], rows())
    assert len(made) == 5
    del models[1:]
    gc.collect(), gc.collect()
    assert [each() is not None for each in made] == [True] + [False] * 4


def test_weights_that_keep_changing_are_left_until_they_settle():
    model = linear()
    fast = compile(model)
    for _ in range(1 + captured.MOST_WASTED):
        model.bias.detach().add_(1)
        found = agrees(fast, model, rows())
    assert found.left == {"(a graph)": "its weights keep changing"}
    for _ in range(captured.SETTLED_CALLS // 2):
        found = agrees(fast, model, rows())
    assert found.schedules == 1


@pytest.mark.slow
def test_weights_made_in_inference_mode_are_read_on_each_call():
    ordinary = linear()
    with torch.inference_mode():
        check(ordinary, rows())
        check(model := linear(), rows())
        model.weight[0, 0] += 1
        check(model, rows())


@pytest.mark.slow
def test_inputs_may_lie_in_any_way():
    model = linear()
    negated = torch.randn(2, 4, dtype=torch.cfloat).conj().imag
    for x in torch.randn(4, 2).T, rows(5)[1::2], rows(1).expand(2, 4), negated:
        assert agrees(compile(model), model, x).schedules == 1


@pytest.mark.slow
def test_writes_and_aliases_are_kept():
    model = linear()

    def tally(x, total):
        y = same = model(x)
        same += x
        total += y
        return y, y[0]

    x, ours, theirs, fast = rows(), torch.ones(2, 4), torch.ones(2, 4), compile(tally)
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(results := fast(x, ours), tally(x, theirs))
        torch.testing.assert_close(ours, theirs)
        fast(-x, ours)
        torch.testing.assert_close(results[0], model(x) + x)
    assert results[0].data_ptr() == results[1].data_ptr()


@pytest.mark.slow
def test_random_numbers_are_drawn_once_and_in_order():
    model = linear()

    def noisy(x):
        return torch.rand_like(model(x)), torch.rand(3)

    drawn, x = [], rows()
    for function in noisy, compile(noisy):
        torch.manual_seed(0)
        with torch.no_grad():
            drawn.append([function(x), function(x)])
    torch.testing.assert_close(*drawn)


@pytest.mark.slow
def test_sizes_and_numbers_that_depend_on_values():
    model = linear()

    def chosen(x, factor):
        y = model(x)
        return y[y > 0] * 2, y * y.max().item(), y * factor

    with torch._dynamo.config.patch(
        capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True
    ):
        fast = compile(chosen)
        for factor in 0.5, 1.5, 2.5:
            assert "depend on a tensor's values" in str(agrees(fast, chosen, rows(), factor))


def test_pytorch_runs_what_needs_gradients():
    model, x = linear(), rows().requires_grad_()
    fast = compile(model)
    assert "needs gradients" in str(explain(fast, x))
    [slope] = torch.autograd.grad(fast(x).square().sum(), x, create_graph=True)
    slope.sum().backward()
    weight = model.weight.detach()
    torch.testing.assert_close(x.grad[0], 2 * (weight.T @ weight).sum(0))


@pytest.mark.slow
def test_without_llvm_it_uses_opencl(monkeypatch):
    discover = devices.discover
    monkeypatch.setattr(devices, "discover", lambda b: ([], "") if b == "llvm" else discover(b))
    assert check(Classifier().eval(), image()).target.kind.name == "opencl"


@pytest.mark.slow
def test_its_workloads_are_tuned_and_required(tmp_path):
    model, log = linear(), tmp_path / "a.log"
    with pytest.raises(Error, match=r"no tuned record.*autotune\.torch\.explain"):
        check(model, rows(), target=CPU, require="tuned")
    found = check(model, rows(), target=CPU)
    autotune.tune(found.workloads, found.target, trials=1, log=log)
    assert check(model, rows(), target=CPU, logs=log, require="tuned").origins == ["tuned"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"options": {"targt": "llvm"}}, "did you mean 'target'"),
        ({"options": {"require": "fast"}}, "unknown requirement"),
        ({"options": {"logs": "absent.log"}}, "absent.log"),
        ({"mode": "max-autotune"}, "has no modes"),
    ],
)
def test_a_wrong_option_is_named(given, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(torch.nn.ReLU(), backend="autotune", **given)(rows())


def test_explain_wants_a_compiled_model():
    with pytest.raises(Error, match="no graph reached the backend"):
        explain(linear(), rows())


WITH_NO_IMPORT = """
import sys, torch
x, fast = torch.randn(2, 4), torch.compile(lambda x: x.softmax(1), backend="autotune")
torch.testing.assert_close(fast(x), x.softmax(1))
assert "autotune.torch.backend.partition" in sys.modules
"""


@pytest.mark.slow
def test_it_is_found_with_no_import():
    subprocess.run([sys.executable, "-c", WITH_NO_IMPORT], check=True)


@pytest.mark.slow
def test_cuda_on_the_stand_in_driver():
    done = cuda_standin.python("-m", "tests.torch.cuda_arrays")
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU that PyTorch can use")
def test_cuda_tensors_on_a_side_stream(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.cuda.stream(torch.cuda.Stream()):
        check(Classifier().eval().cuda(), image().cuda())
