import copy
import gc
import io
import os
import subprocess
import sys
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import autotune
from autotune import Error, devices, ops
from autotune.graph import linking
from autotune.torch import explain, optimizing
from tests.logs import log_line, write_log
from tests.support import CPU, ROOT
from tests.torch.networks import Classifier, assert_same, conv, image, layers, norm, on_backend


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(1)
    return Classifier().eval()


@pytest.fixture(scope="module")
def optimized(model):
    return on_backend(model, image())


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_it_runs_the_backends_schedule_with_no_scope_around_it(model, optimized):
    with torch.no_grad():
        expected = explain(torch.compile(model, backend="autotune"), image())
    found = explain(optimized, image())
    assert (found.schedules, found.left, found.workloads) == (1, {}, expected.workloads)
    assert optimized.report.workloads == expected.workloads
    assert_same(optimized, model, image())


def test_the_report_names_each_steps_module(optimized):
    report = optimized.report
    assert (layers(optimized, "conv2d"), layers(optimized, "dense")) == (["features.0"], ["head"])
    assert [each.origin for each in report.layers] == report.origins
    assert report.error < 1e-5 and report.target.kind.name == "llvm"
    assert str(report).startswith("schedules: 1\n") and "the output's error is" in str(report)


@pytest.mark.slow
def test_a_module_may_have_any_name():
    model = nn.Sequential(OrderedDict(fn=nn.Sequential(OrderedDict([("self", conv())]))))
    assert layers(on_backend(model, image()), "conv2d") == ["fn.self"]


def test_the_original_is_untouched():
    model = Classifier().train()
    before = copy.deepcopy(model.state_dict())
    assert not on_backend(model, image()).training
    assert model.training and type(model.head) is nn.Linear and model.head.weight.requires_grad
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("batch", [0, 1])
@pytest.mark.slow
def test_another_batch_size(model, optimized, batch):
    assert_same(optimized, model, image(batch))


@pytest.mark.slow
def test_other_layouts_and_modes(model, optimized):
    assert_same(optimized, model, image().to(memory_format=torch.channels_last))
    with torch.inference_mode():
        assert_same(optimized, model, image())


def test_a_dispatch_mode_sees_pytorchs_operators_and_only_while_it_is_on(optimized):
    fresh = copy.deepcopy(optimized)
    with FlopCounterMode(display=False) as counter:
        fresh(image())
    assert counter.get_total_flops() > 0 and explain(fresh, image()).schedules == 1


def test_a_deep_copy_has_the_report_and_its_own_weights(model, optimized):
    other = copy.deepcopy(optimized)
    assert str(other.report) == str(optimized.report)
    assert_same(other, model, x := image())
    other.head.weight.zero_()
    torch.testing.assert_close(other(x)[0], model.head.bias.softmax(0))
    assert_same(optimized, model, x)


def test_modules_keep_their_classes(model, optimized):
    fast, x = on_backend(model.features, image()), image()
    assert type(optimized) is Classifier and len(fast) == 4
    assert_same(fast[0], model.features[0], x)
    assert_same(fast[:2], model.features[:2], x)


def test_save_and_load(model, optimized):
    loaded = reloaded(optimized)
    assert_same(loaded, model, image())
    assert str(loaded.report) == str(optimized.report) and loaded.report == optimized.report
    with torch.no_grad():
        assert explain(loaded, image()).schedules == 1


@pytest.mark.slow
def test_a_graph_module_stays_on_the_backend_when_it_is_copied_or_saved():
    model = nn.Sequential(Functional(), norm()).eval()
    optimized = on_backend(torch.fx.symbolic_trace(model), image())
    for each in optimized, copy.deepcopy(optimized), reloaded(optimized):
        assert explain(each, image()).schedules == 1
        assert each.state_dict().keys() == model.state_dict().keys()
        assert_same(each, model, image())


@pytest.mark.slow
def test_new_weights_are_packed_again(model, optimized):
    other, x = on_backend(Classifier(), image()), image()
    assert not torch.allclose(other(x), optimized(x))
    other.load_state_dict(optimized.state_dict())
    assert_same(other, model, x)


def test_torch_compile_keeps_one_graph(model, optimized):
    graphs = []
    compiled = torch.compile(optimized, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    assert_same(compiled, model, image())
    assert len(graphs) == 1 and "conv2d" in graphs[0].code


@pytest.mark.slow
def test_torch_compile_with_inductor(model, optimized):
    assert_same(torch.compile(optimized, fullgraph=True), model, image())


def test_torch_export_with_an_open_batch(model, optimized):
    program = torch.export.export(
        optimized, (image(),), dynamic_shapes=[{0: torch.export.Dim("n")}]
    )
    assert "aten.conv2d" in str(program.graph) and "autotune" not in str(program.graph)
    assert_same(program.module(), model, image(1))


@pytest.mark.slow
def test_an_exported_program_goes_back_on_the_backend(model, optimized):
    program = torch.export.export(optimized, (image(),), strict=True)
    fast = torch.compile(program.module(), backend="autotune")
    assert explain(fast, image()).schedules == 1
    assert_same(fast, model, image())


LOAD = """
import torch
x, y = torch.load("example.pt")
torch.testing.assert_close(torch.load("model.pt", weights_only=False)(x), y)
torch.testing.assert_close(torch.export.load("model.pt2").module()(x), y)
"""


@pytest.mark.slow
def test_saved_models_load_in_a_new_process(model, optimized, tmp_path):
    x = image()
    torch.save((x, model(x).detach()), tmp_path / "example.pt")
    torch.save(optimized, tmp_path / "model.pt")
    torch.export.save(torch.export.export(optimized, (x,)), tmp_path / "model.pt2")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", LOAD], cwd=tmp_path, env=environment, check=True)


class Shortcut(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = conv(), norm()

    def forward(self, x):
        y = self.conv(x)
        return self.norm(y).relu() + y


class Twice(Shortcut):
    def forward(self, x):
        return self.norm(self.conv(x)) + self.conv(-x)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(conv(), norm(), nn.ReLU())

    def forward(self, x, negate=False):
        y = self.block(x)
        return -y if negate or x.sum() > 0 else y


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = conv().parameters()

    def forward(self, x):
        return torch.relu(nn.functional.conv2d(x, self.weight, self.bias, padding="same"))


@pytest.mark.parametrize("kind", [Shortcut, Twice, Branching, Functional, conv])
@pytest.mark.slow
def test_a_models_own_forward_decides_what_runs(kind):
    model, x = kind().eval(), image()
    optimized = on_backend(model, x)
    assert layers(optimized, "conv2d")
    assert_same(optimized, model, x)
    assert_same(optimized, model, -x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [lambda _: Branching(), lambda n: nn.Sequential(conv(), *[nn.ReLU()] * n)]
)
def test_any_number_of_models_stay_on_the_backend_and_free_their_schedules(make, monkeypatch):
    torch.compiler.reset()
    made, executor = [], linking.Executor

    def noted(*arguments):
        made.append(weakref.ref(result := executor(*arguments)))
        return result

    monkeypatch.setattr(linking, "Executor", noted)
    for number in range(torch._dynamo.config.recompile_limit + 1):
        model = make(number).eval()
        optimized = on_backend(model, image(), freeze=number % 2 == 1)
        assert layers(optimized, "conv2d")
        assert_same(optimized, model, image())
    del optimized
    gc.collect(), gc.collect()
    assert made and not any(each() for each in made)


@pytest.mark.slow
def test_keyword_inputs_stay_open():
    model = Branching().eval()
    assert_same(on_backend(model, {"x": image()}), model, -image().abs(), negate=True)


def test_a_hook_still_sees_its_layers_own_output():
    model, seen, x = nn.Sequential(conv(), nn.ReLU()), [], image()
    model[0].register_forward_hook(lambda *call: seen.append(call[-1]))
    on_backend(model, x)(x)
    torch.testing.assert_close(seen[-1], model[0](x))


def test_it_says_what_it_left_and_why():
    model, x = nn.Sequential(conv()).double(), image().double()
    optimized = on_backend(model, x)
    assert not optimized.report.layers and "float64" in optimized.report.left["convolution in 0"]
    assert torch.equal(optimized(x), model(x))


def softmax_log(folder):
    line = log_line(1.0, 0, ops.softmax((2, 5)), devices.require_device(CPU)[0])
    return write_log(folder / "a.log", line)


@pytest.mark.slow
def test_it_uses_the_logs_and_outlives_them(tmp_path):
    log, model, x = softmax_log(tmp_path), nn.Softmax(1), torch.randn(2, 5)
    optimized = on_backend(model, x, logs=log, target=CPU)
    assert optimized.report.layers[0].origin == "tuned"
    assert explain(reloaded(optimized), x).origins == ["tuned"]
    log.unlink()
    assert_same(reloaded(optimized), model, x)


def test_require_refuses_an_untuned_layer(tmp_path):
    model, x = nn.Softmax(1), torch.randn(2, 5)
    with pytest.raises(Error, match=r"has no tuned record.*found\.target"):
        on_backend(model, x, require="tuned")
    optimized = on_backend(model, x, logs=softmax_log(tmp_path), target=CPU, require="tuned")
    assert_same(optimized, model, x)
    with pytest.raises(Error, match="has no tuned record"):
        optimized(torch.randn(3, 5))


@pytest.mark.parametrize("is_slower", [False, True])
def test_a_slower_model_is_left_but_can_be_tuned(model, optimized, monkeypatch, is_slower):
    seconds = optimizing._seconds
    fixed = [3e-3 if is_slower else 1e-3, 2e-3]  # ours, then PyTorch's
    monkeypatch.setattr(optimizing, "_seconds", lambda *given: min(seconds(*given)) and fixed)
    fast = autotune.torch.optimize(model, image())
    left = {"(the model)": "our kernels are slower, at 3.000 ms against 2.000 ms"}
    assert (fast.report.left, not fast.report.layers) == (left if is_slower else {}, is_slower)
    assert fast.report.workloads == optimized.report.workloads
    assert ("forward" not in vars(fast)) == is_slower
    assert_same(fast, model, image())


@pytest.mark.slow
def test_a_copy_can_be_optimized_again(model, optimized):
    again = on_backend(optimized, image(), freeze=True)
    assert again.report.workloads == optimized.report.workloads
    assert_same(again, model, image())


def test_a_mistake_is_named(model, optimized):
    with pytest.raises(Error, match=r"takes a torch\.nn\.Module, not str"):
        on_backend("resnet18", image())
    with pytest.raises(Error, match="does not run on example_inputs"):
        on_backend(model, torch.ones(3))
    with pytest.raises(Error, match="unknown requirement"):
        on_backend(model, image(), require="fast")
    with pytest.raises(Error, match="freeze"):
        on_backend(model, image(), freeze="yes")
    (reporting := nn.ReLU()).report = "its own"
    with pytest.raises(Error, match="rename that attribute"):
        on_backend(reporting, image())
    with pytest.raises(RuntimeError, match=r"(?i)type"):
        optimized(image().double())
