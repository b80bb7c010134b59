"""The decisions of layout and fusion. All times are scripted."""

import json
from dataclasses import replace
from random import Random
from unittest.mock import Mock

import pytest

import autotune
from autotune import read_log
from autotune.graph import remeasurement
from autotune.graph.decisions import SPACE
from autotune.graph.source import Source
from autotune.measure.batch import Outcome
from autotune.measure.runner import Runner
from autotune.runtime.executor import Executor
from tests.graph import networks
from tests.graph.networks import ANY_CPU, ANY_GPU

pytestmark = pytest.mark.usefixtures("no_reference_logs", "shared_kernels")
FUSED, APART = ["separable_conv2d"], ["conv2d", "dense"]


def separable(batch=1, side=2, tail="y = Transpose<perm = [0, 2, 3, 1]>(p)"):
    """It has too few rows for the rule to fuse it."""
    graph = f"""(float[{batch}, {side}, {side}, 16] x) => (float[?, ?, ?, ?] y) {{
        t = Transpose<perm = [0, 3, 1, 2]>(x)
        d = Conv<group = 16, pads = [1, 1, 1, 1]>(t, taps)  p = Conv(d, w)  {tail}
    }}"""
    return networks.model(graph, taps=(16, 1, 3, 3), w=(8, 16, 1, 1))


def attention():
    graph = """(float[1, 4, 16] x) => (float[1, 4, 16] y) {
        q = MatMul(x, a)  k = MatMul(x, b)  v = MatMul(x, c)
        y = Attention<q_num_heads = 2, kv_num_heads = 2>(q, k, v)
    }"""
    return networks.model(graph, 23, a=(16, 16), b=(16, 16), c=(16, 16))


def products(workloads):
    return [each.op for each in workloads if each.op in FUSED + APART]


@pytest.mark.parametrize(
    ("make", "target", "forced", "by_rule", "instead"),
    [
        (separable, ANY_CPU, {"fuse_separable": "always"}, APART, FUSED),
        (lambda: separable(side=64), ANY_CPU, {"fuse_separable": "never"}, FUSED, APART),
        (separable, ANY_CPU, {"channels_last": "never"}, APART, ["conv2d"] * 2),
        (separable, ANY_GPU, {"channels_last": "always"}, ["conv2d"] * 2, APART),
        (attention, ANY_CPU, {"merge_siblings": "never"}, ["dense"], ["dense"] * 3),
    ],
)
def test_an_alternative_is_offered_and_is_another_right_network(
    make, target, forced, by_rule, instead
):
    proto, [name] = make(), forced
    network = networks.compiler(proto, target).network({})
    assert [*network.decisions.alternatives(name)] == [forced]
    assert products(call.workload for call in network.calls) == by_rule
    assert products(c.workload for c in networks.lowered(proto, target, **forced)) == instead


def test_a_model_without_a_choice_has_no_alternative():
    decisions = networks.compiler(networks.layers()).network({}).decisions
    assert not [forced for name in SPACE.knobs for forced in decisions.alternatives(name)]


@pytest.mark.parametrize(
    ("target", "value", "side", "layout"),
    [
        (ANY_CPU, "never", 8, "NCHW"),
        (ANY_CPU, "never", "side", "NHWC"),
        (ANY_GPU, "always", 8, "NHWC"),
    ],
)
def test_the_other_layout_keeps_the_symbols(target, value, side, layout):
    compiler = networks.compiler(separable("batch", side), target)
    compiler = replace(compiler, forced={"channels_last": value})
    schedule, _ = compiler.schedule(compiler.signature.shapes)
    convolutions = [getattr(step.workload, "depthwise", step.workload) for step in schedule.steps]
    assert {each.layout for each in convolutions if each.op == "conv2d"} == {layout}


def test_other_weights_are_the_same_model_and_other_shapes_are_not():
    retrained = separable()
    retrained.graph.initializer[0].raw_data = bytes(16 * 9 * 4)
    first, *others = (Source(each).structure for each in (separable(), retrained, separable(2)))
    assert [first == each for each in others] == [True, False]


def test_other_strides_make_another_model():
    tail = "y = MaxPool<kernel_shape = [1, 1], strides = [1, {}]>(p)"
    assert len({Source(separable(tail=tail.format(n))).structure for n in (1, 2)}) == 2


@pytest.fixture
def tune(cli, monkeypatch):
    """A whole run takes `fused` seconds with the fused kernel, and `apart` otherwise."""

    def measure(runner, batch, case):
        return [(n, Outcome(1.0)) for n in range(len(batch.programs))]

    monkeypatch.setattr(Runner, "measure", measure)
    monkeypatch.setattr(Executor, "step_seconds", lambda self, *_: [1] * len(self.schedule.steps))
    monkeypatch.setattr("autotune.graph.tuning._SHORTLIST", 0)

    def tune(path, *flags, fused=lambda: 2, apart=lambda: 3):
        def time_whole(assignment):
            steps = [each.schedule.steps for each in assignment.executors]
            kinds = [products(step.workload for step in each) for each in steps]
            return {n: fused() if each == FUSED else apart() for n, each in enumerate(kinds)}

        monkeypatch.setattr(remeasurement.Assignment, "time_whole", time_whole)
        status, out, err = cli("tune", "--model", path, "--target=llvm", "--trials=2", *flags)
        assert status == 0, err
        return json.loads(out) if "--json" in flags else out + err

    return tune


@pytest.fixture
def path(tmp_path):
    return networks.saved(separable(), tmp_path / "m.onnx")


def compiled_as(model, **options):
    return products(autotune.compile(model, "llvm", **options).workloads)


def test_a_winner_is_tuned_logged_and_compiled(tune, path, cli, tmp_path):
    log, best = tmp_path / "m.log", tmp_path / "best.log"
    document = tune(path, "--log", log, "--json")
    assert document["decisions"] == {"fuse_separable": "always"}
    assert [[*each.values()] for each in document["alternatives"]] == [
        ["fuse_separable", "always", 3, 2, True],
        ["channels_last", "never", 2, 3, False],
    ]
    assert document["model"] == [{"shapes": {}, "seconds_before": 3, "seconds": 2}]
    [record] = [each for each in read_log(log) if each.template == "model"]
    assert (str(record.workload), record.seconds) == ("model(m.onnx)", 2)
    assert compiled_as(path) == APART

    assert cli("logs", "best", log, "--model", path, "--out", best)[0] == 0
    model = autotune.compile(separable(), "llvm", logs=best, require="tuned")
    assert products(model.workloads) == FUSED
    networks.assert_agrees(model, separable())

    def explained(*flags):
        return json.loads(cli("explain", "--model", path, "--logs", best, "--json", *flags)[1])

    assert explained("--target=llvm")["decisions"] == document["decisions"]
    assert not explained("--target=llvm", "--precision=bfloat16")["decisions"]
    assert not explained("--target", ANY_CPU)["decisions"]
    assert "fuse_separable=always" in cli("logs", "show", log, "--operator=model")[1]
    assert cli("logs", "t4", log, "--operator=model")[0] == 0


@pytest.mark.slow
def test_a_gain_within_the_noise_keeps_the_rule(tune, path):
    random = Random(0)
    times = {"fused": lambda: random.uniform(1.9, 2.9), "apart": lambda: random.uniform(2, 3)}
    assert "chose  the rules" in tune(path, **times)
    assert compiled_as(path) == APART


@pytest.mark.slow
@pytest.mark.parametrize("has_reference", [True, False])
def test_a_wrong_alternative_is_left_out(tune, path, monkeypatch, has_reference):
    run = Executor.run
    if not has_reference:
        monkeypatch.setattr(
            "autotune.graph.baseline.ModelCheck", Mock(side_effect=autotune.Error("none"))
        )

    def spoiled(executor, *given):
        is_fused = products(step.workload for step in executor.schedule.steps) == FUSED
        return [each * (1 + is_fused) for each in run(executor, *given)]

    monkeypatch.setattr(Executor, "run", spoiled)
    assert "fuse_separable=always is left out" in tune(path)
    assert compiled_as(path) == APART
    monkeypatch.setattr(Executor, "run", run)
    assert "chose  fuse_separable=always" in tune(path)


@pytest.mark.slow
@pytest.mark.parametrize("failing", ["variants_of", "Baseline"])
def test_an_alternative_that_raises_does_not_end_the_tuning(tune, path, monkeypatch, failing):
    monkeypatch.setattr(f"autotune.graph.alternatives.{failing}", lambda *_: {}["lost"])
    assert "fuse_separable=always is left out: 'lost'" in tune(path)
    assert compiled_as(path, require="tuned") == APART


@pytest.mark.slow
def test_a_log_gets_the_decisions_that_its_configs_follow(tune, tmp_path):
    path = networks.saved(separable("batch"), tmp_path / "m.onnx")
    first, second = tmp_path / "first.log", tmp_path / "second.log"
    tune(path, "--input-shape=1,2,2,16", "--log", first)
    for _ in range(2):
        tune(path, "--input-shape=2,2,2,16", "--log", second, "--logs", first)
    assert sum(each.template == "model" for each in read_log(second)) == 1
    assert compiled_as(path, shapes={"x": (2, 2, 2, 16)}, logs=second, require="tuned") == FUSED


@pytest.mark.slow
def test_no_alternative_is_started_without_time(tune, path, monkeypatch):
    monkeypatch.setattr("autotune.graph.alternatives._SHARE_OF_TIME", 0)
    assert tune(path, "--time=600", "--json")["alternatives"] == []


@pytest.mark.slow
def test_only_the_same_sizes_change_a_decision(tune, tmp_path):
    path = networks.saved(separable("batch"), tmp_path / "m.onnx")
    one, two = {"x": (1, 2, 2, 16)}, "--input-shape=2,2,2,16"
    tune(path, "--input-shape=1,2,2,16", fused=lambda: 4)
    assert "chosen at other sizes" in tune(path, two)
    assert compiled_as(path, shapes=one) == APART
    tune(path, "--input-shape=1,2,2,16")
    assert compiled_as(path, shapes=one, require="tuned") == FUSED
    assert "tried  fuse_separable=rule" in tune(path, two, "--retune", fused=lambda: 4)
    assert compiled_as(path, shapes=one) == APART


@pytest.mark.slow
def test_a_decision_reaches_a_part_of_a_split_model(tune, tmp_path):
    proto = separable(tail="y = LpPool<kernel_shape = [1, 1]>(p)")
    proto = networks.saved(proto, tmp_path / "m.onnx")
    assert tune(proto, "--json")["decisions"] == {"fuse_separable": "always"}
    model = autotune.compile(proto, "llvm", require="tuned")
    assert model.left and products(model.workloads) == FUSED


@pytest.mark.slow
def test_a_decision_reaches_the_c_library(tune, path, cli, tmp_path):
    """Only the fused layer has a record."""
    assert [each["workload"]["operator"] for each in tune(path, "--json")["results"]] == FUSED
    status, _, err = cli(
        "compile", path, "--target=llvm", "--require=tuned", "--out", tmp_path / "c"
    )
    assert status == 0, err
