"""`autotune check`. A fault is planted by giving the compiler another model than the judge."""

import json

import numpy as np
import pytest

import autotune
from autotune.graph.checking import ModelCheck
from autotune.graph.reference import Reference
from autotune.runtime.executor import Executor
from tests.graph import networks
from tests.graph.networks import model, saved

pytestmark = pytest.mark.usefixtures("shared_kernels")
RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 32), np.float32)
BYTES = RANDOM.integers(-127, 128, (32, 32)).astype(np.int8)


def difference(path, compiled, proto, **inputs):
    check = ModelCheck(saved(proto, path / "judged.onnx"), compiled._schedule, inputs)
    return check.first_difference(compiled._executor)


def scaled(proto, name, factor):
    [weight] = [each for each in proto.graph.initializer if each.name == name]
    weight.raw_data = (np.frombuffer(weight.raw_data, np.float32) * factor).tobytes()
    return proto


def quantized(zero=100):
    body = """(float[2, 32] x) => (float[2, 32] y) {
        q = QuantizeLinear(x, step, zero)  a = DequantizeLinear(q, step, zero)
        w = DequantizeLinear(bytes, first)  product = MatMul(a, w)
        r = QuantizeLinear(product, step, middle)  b = DequantizeLinear(r, step, middle)
        v = DequantizeLinear(bytes, second)  y = MatMul(b, v) }"""
    scales = {"step": np.float32(1 / 32), "first": np.float32(2**-9), "second": np.float32(0.01)}
    return model(body, bytes=BYTES, zero=np.uint8(100), middle=np.uint8(zero), **scales)


def test_a_right_model_agrees(cli, tmp_path):
    external = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    path = saved(networks.layers("rows"), tmp_path / "m.onnx", **external)
    status, out, err = cli("check", path, "--input-shape=2,32", "--target=llvm", "--json")
    assert status == 0, err
    assert json.loads(out) == {"agrees": True, "first_difference": None, "steps": 2, "tensors": 2}


def test_the_command_names_the_step_and_exits_with_1(cli, tmp_path, monkeypatch):
    run = Executor.run
    monkeypatch.setattr(Executor, "run", lambda *given: [run(*given)[0] * 1.002])
    np.save(tmp_path / "x.npy", X)
    path = saved(networks.layers("rows"), tmp_path / "m.onnx")
    flags = [path, "--input", tmp_path / "x.npy", "--target=llvm"]
    status, out, _ = cli("check", *flags, "--json")
    document = json.loads(out)
    assert status == 1 and document["agrees"] is False
    assert (document["first_difference"]["step"], document["first_difference"]["nodes"]) == (
        2,
        ["y"],
    )
    status, out, _ = cli("check", *flags)
    assert status == 1 and out.startswith("Step 2 of 2 differs")


def test_a_model_that_onnx_runtime_cannot_run_is_an_error(cli, tmp_path):
    proto = networks.layers()
    proto.opset_import.add(domain="ai.onnx.ml", version=99)
    status, out, err = cli("check", saved(proto, tmp_path / "m.onnx"), "--target=llvm")
    assert status == 1 and not out and "ONNX Runtime cannot run it" in err


@pytest.mark.parametrize(("weight", "tensor"), [("w", "hidden"), ("v", "y")])
def test_the_step_at_fault_is_named(tmp_path, weight, tensor):
    compiled = autotune.compile(networks.layers(), "llvm")
    assert (
        difference(tmp_path, compiled, scaled(networks.layers(), weight, 1.01), x=X).tensor
        == tensor
    )


def test_errors_that_only_add_up_are_found(tmp_path):
    compiled = autotune.compile(networks.layers(), "llvm")
    once = scaled(networks.layers(), "v", 1.0007)
    assert difference(tmp_path, compiled, once, x=X) is None
    twice = scaled(scaled(once, "w", 1.0007), "b", 1.0007)
    assert difference(tmp_path, compiled, twice, x=X).tensor == "y"


@pytest.mark.parametrize("node", ["Floor(h)", "Mod <fmod = 1> (h, one)"])
def test_right_steps_may_carry_a_value_over_a_tie_and_no_further(tmp_path, node):
    graph = f"(float[4, 1000] x) => (float[] h, float[] y) {{ h = Mul(x, gain) y = {node} }}"
    proto = model(graph, gain=np.float32(1), one=np.float32(1))
    compiled = autotune.compile(proto, "llvm")
    x = np.full((4, 1000), 1.5, np.float32)
    x[0, :2] = 1, 0.5
    assert difference(tmp_path, compiled, scaled(proto, "gain", 0.999999), x=x) is None
    found = difference(tmp_path, compiled, scaled(proto, "gain", 0.9999), x=x)
    assert "1 of 4000 values are wrong" in found.fault


@pytest.mark.parametrize(
    ("body", "right", "wrong"),
    [
        ("h = Mul(x, six) r = {}(h) y = Cast <to = 6> (r)", "Round", "Floor"),
        ("h = Relu(x) y = {}(h, zero)", "Greater", "GreaterOrEqual"),
        ("h = Clip(x, zero, half) y = {}(half, h)", "Greater", "GreaterOrEqual"),
    ],
)
def test_values_that_lie_on_a_jump_by_construction_are_no_ties(tmp_path, body, right, wrong):
    kind = "int32" if "Cast" in body else "bool"
    numbers = {"six": np.float32(6), "zero": np.float32(0), "half": np.float32(0.5)}
    judged, faulty = (
        model(f"(float[2, 32] x) => ({kind}[] y) {{ {body.format(each)} }}", **numbers)
        for each in (right, wrong)
    )
    assert difference(tmp_path, autotune.compile(judged, "llvm"), judged, x=X) is None
    assert difference(tmp_path, autotune.compile(faulty, "llvm"), judged, x=X).tensor == "y"


@pytest.mark.parametrize(("node", "sign"), [("ArgMax", 1), ("ArgMin", -1)])
def test_another_class_is_right_only_on_a_tie(tmp_path, node, sign):
    body = f"h = Mul(x, gain) y = {node} <axis = 1> (h)"

    def with_gain(second):
        gain = np.float32([1, second, 1]) * sign
        return model(f"(float[1, 3] x) => (float[] h, int64[] y) {{ {body} }}", gain=gain)

    compiled, x = autotune.compile(with_gain(1), "llvm"), np.float32([[1, 1, 0]])
    assert difference(tmp_path, compiled, with_gain(1.000001), x=x) is None
    assert difference(tmp_path, compiled, with_gain(1.0001), x=x).tensor == "y"


def test_a_runtime_without_steps_is_judged_by_its_outputs(tmp_path):
    compiled = autotune.compile(networks.layers(), "llvm")
    check = ModelCheck(saved(networks.layers(), tmp_path / "m.onnx"), compiled._schedule, {"x": X})
    y = compiled(X)
    assert check.fault_in_outputs(y) is None
    y[0, 0] += 1
    assert "1 of 16 values are wrong" in check.fault_in_outputs([y])


def test_a_mean_whose_terms_cancel_may_have_other_rounding_errors(tmp_path):
    body = "mean = ReduceMean(x, last) y = Add(x, mean)"
    proto = model(f"(float[2, 32] x) => (float[] y) {{ {body} }}", last=[-1])
    compiled, centred = autotune.compile(proto, "llvm"), X - X.mean(-1, keepdims=True)
    assert difference(tmp_path, compiled, proto, x=centred) is None


def test_a_tensor_of_another_shape_is_named(tmp_path):
    def cropped(end):
        body = "(float[2, 32] x) => (float[] y) { c = Slice(x, start, end, axes)  y = Neg(c) }"
        return model(body, start=[0], end=[end], axes=[1])

    found = difference(tmp_path, autotune.compile(cropped(5), "llvm"), cropped(6), x=X)
    assert found.fault == "y is float32 (2, 5), not float32 (2, 6)"


def test_outputs_that_are_inputs_constants_or_listed_twice_are_compared(tmp_path):
    ends = "float[2, 32] y, float[2, 32] x, float[2, 32] y, float[3] c"
    proto = model(f"(float[2, 32] x) => ({ends}) {{ y = Neg(x) }}", c=(3,))
    compiled = autotune.compile(proto, "llvm")
    assert difference(tmp_path, compiled, proto, x=X) is None
    assert difference(tmp_path, compiled, scaled(proto, "c", 2), x=X).tensor == "c"


def test_a_trace_shows_unsigned_tensors_that_are_held_as_signed():
    trace = autotune.compile(quantized(), "llvm").trace(X)
    assert trace["q"].dtype == trace["r"].dtype == np.uint8
    assert (trace["q"] == np.clip(np.rint(X * 32) + 100, 0, 255)).all()


def test_a_quantized_model_has_no_allowance(tmp_path):
    compiled = autotune.compile(quantized(), "llvm")
    assert difference(tmp_path, compiled, quantized(), x=X) is None
    for wrong, tensor in (
        (quantized(zero=101), "r"),
        (scaled(quantized(), "first", 1.003), "r"),
        (scaled(quantized(), "second", 1.003), "y"),
    ):
        assert difference(tmp_path, compiled, wrong, x=X).tensor == tensor


def test_a_tie_may_be_rounded_either_way_and_does_not_spread(tmp_path):
    ties = (np.rint(X * 32) + 0.5) / 32
    compiled = autotune.compile(quantized(), "llvm")
    moved = scaled(quantized(), "step", 1 + 2e-7)
    assert abs(networks.expected(moved, {"x": ties})["y"] - compiled(ties)).max() > 0.05
    assert difference(tmp_path, compiled, moved, x=ties) is None


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_the_references_integer_sums_do_not_saturate(tmp_path, dtype):
    body = f"""({dtype.__name__}[1, 32] x) => (int32[1, 1] sums, {dtype.__name__}[1, 1] y) {{
        sums = MatMulInteger(x, w)
        y = QLinearMatMul(x, one, zero, w, one, w_zero, scale, zero) }}"""
    zeros = {"zero": dtype(0), "w_zero": np.int8(0)}
    weights = {
        "w": np.full((32, 1), 127, np.int8),
        "one": np.float32(1),
        "scale": np.float32(2**14),
    }
    x = np.full((1, 32), np.iinfo(dtype).max, dtype)
    path = saved(model(body, **zeros, **weights), tmp_path / "m.onnx")
    results = Reference(path, (), ["sums", "y"]).whole({"x": x})
    exact = 32 * 127 * np.iinfo(dtype).max
    assert (results["sums"], results["y"], results["y"].dtype) == (
        exact,
        round(exact / 2**14),
        dtype,
    )


def ranking(gain=(1, 1, 1), first=1.0, second=1.0, picked="i", largest=1):
    graph = f"""(float[3] x, float[3, 2] boxes) => (float[] y) {{
        scores = Mul(x, gain)  best, i = TopK <largest = {largest}, sorted = 0> (scores, k)
        moved = Mul(boxes, first)  taken = Gather(moved, {picked})  y = Mul(taken, second)
    }}"""
    numbers = {"gain": np.float32(gain), "first": np.float32(first), "second": np.float32(second)}
    return model(graph, k=[2], others=[2, 0], **numbers)


def test_only_a_tie_is_forgiven_after_a_top_k(tmp_path):
    compiled = autotune.compile(ranking(), "llvm")
    inputs = {"x": np.float32([1, 1, 0]), "boxes": X[:, :3].T.copy()}
    tie = (1, 1.000001, 1)
    assert difference(tmp_path, compiled, ranking(tie), **inputs) is None
    for wrong in ranking(largest=0), ranking(picked="others"), ranking(tie, 1.0007, 1.0007):
        assert difference(tmp_path, compiled, wrong, **inputs)
    for gain, is_judged in (tie, False), ((1, 2, 1), True):
        check = ModelCheck(saved(ranking(gain), tmp_path / "m.onnx"), compiled._schedule, inputs)
        assert bool(check.fault_in_outputs(compiled(**inputs))) == is_judged


def test_a_float16_tensor_loosens_only_what_is_computed_from_it(tmp_path):
    body = "y = Mul(x, gain) h = Cast <to = 10> (y)"
    proto = model(f"(float[2, 32] x) => (float[] y, float16[] h) {{ {body} }}", gain=np.float32(2))
    compiled = autotune.compile(proto, "llvm")
    assert difference(tmp_path, compiled, proto, x=X) is None
    assert difference(tmp_path, compiled, scaled(proto, "gain", 1.005), x=X).tensor == "y"
