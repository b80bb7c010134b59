"""Both forms that ONNX Runtime's quantizer writes, against ONNX's reference evaluator."""

from functools import partial
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import autotune
from autotune.cli.model_inputs import selected
from autotune.graph.checking import ModelCheck
from autotune.graph.lowering import layers_in
from autotune.graph.source import Source
from autotune.measure.mismatch import mismatch
from tests.graph import drafts
from tests.graph.networks import ANY_CPU, ANY_GPU, compiler, model, saved
from tests.support import CPU, GPU, require

IMAGE = np.random.default_rng(1).standard_normal((2, 3, 9, 10), np.float32)


def floats():
    body = """(float[2, 3, 9, 10] x) => (float[2, 5] y) {
        a = Conv <pads = [1, 0, 2, 1], strides = [2, 1]> (x, w1, b1)  b = Relu(a)
        c = Conv <group = 8, pads = [1, 1, 1, 1]> (b, w2)
        d = Conv <group = 2> (c, w3)  e = Add(d, b)
        f = Flatten(e)  g = MatMul(f, w4)  h = Relu(g)  y = Gemm <transB = 1> (h, w5, b5) }"""
    shapes = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 1, 3, 3), "w3": (8, 4, 1, 1)}
    return model(body, opset=21, **shapes, w4=(360, 12), w5=(5, 12), b5=(5,))


def quantized(folder, form, data="QUInt8", weights="QInt8", per_channel=True, source=floats):
    require(find_spec("onnxruntime"), "onnxruntime")
    from onnxruntime import quantization as q

    paths = saved(source(), folder / "float.onnx"), folder / "int8.onnx"
    options = {"per_channel": per_channel, "weight_type": q.QuantType[weights]}
    if form == "dynamic":
        q.quantize_dynamic(*paths, **options)
    else:
        batches = iter([{"x": IMAGE}])
        reader = type(
            "Reader", (q.CalibrationDataReader,), {"get_next": lambda _: next(batches, None)}
        )
        options |= {"quant_format": q.QuantFormat[form], "activation_type": q.QuantType[data]}
        q.quantize_static(*paths, reader(), **options)
    return onnx.load(paths[1])


def in_numpy(proto, feeds, target=ANY_CPU):
    """The calls that it is lowered to, and what their references make of `feeds`."""
    network = compiler(proto, target).network({})
    held = network.weights | {network.inputs[name].buffer: x for name, x in feeds.items()}
    for call in network.calls:
        given = zip(call.arguments, call.workload.inputs.values(), strict=True)
        arrays = (held[name].ravel()[: each.size].reshape(each.shape) for name, each in given)
        held[call.output] = call.workload.reference(*arrays).astype(call.workload.output.dtype)
    return network.calls, [view.read(held[view.buffer]) for view in network.outputs.values()]


def assert_within_a_step(proto, result):
    """Of the 255 that span the output."""
    is_standard = not any(node.domain for node in proto.graph.node)
    run = (
        partial(ReferenceEvaluator(proto).run, None) if is_standard else partial(drafts.run, proto)
    )
    [expected] = run({"x": IMAGE})
    assert abs(result - expected).max() <= 1.01 * np.ptp(np.append(expected, 0)) / 255


@pytest.mark.parametrize(
    "options",
    [
        ("dynamic",),
        ("dynamic", "QUInt8", "QUInt8", False),
        ("QDQ",),
        ("QDQ", "QInt8", "QInt8", False),
        ("QDQ", "QUInt8", "QUInt8"),
        ("QOperator", "QUInt8", "QUInt8", False),
    ],
    ids=str,
)
def test_a_network_keeps_its_values_and_multiplies_in_int8(tmp_path, options):
    proto = quantized(tmp_path, *options)
    calls, [result] = in_numpy(proto, {"x": IMAGE})
    assert_within_a_step(proto, result)
    assert sum(call.workload.accumulator == "int32" for call in calls) >= 3
    rest = [
        c.workload for c in calls if c.workload.op == "conv2d" and c.workload.accumulator != "int32"
    ]
    # A depthwise weight's zero point would take a second pass in int8.
    assert [each.is_depthwise for each in rest] == [True] * (options[2:] == ("QUInt8", False))


@pytest.mark.parametrize("target", [ANY_CPU, ANY_GPU])
def test_zero_points_and_rescaling_are_steps_of_the_epilogue(tmp_path, target):
    def products(form):
        calls, _ = in_numpy(quantized(tmp_path, form), {"x": IMAGE}, target)
        assert "uint8" not in {call.workload.output.dtype for call in calls}
        return [
            [s.function for s in c.workload.steps]
            for c in calls
            if c.workload.accumulator == "int32"
        ]

    assert products("QDQ")[0] == ["sub_product", "cast", "mul", "add", "div", "quantize"]
    assert products("dynamic")[0] == ["sub_product", "cast", "mul", "add", "relu"]


def test_the_operator_form_has_the_schedule_of_the_qdq_form(tmp_path):
    def source():
        body = """(float[2, 3, 9, 10] x) => (float[2, 5] y) {
            a = Conv(x, w1)  b = MaxPool <kernel_shape = [2, 2]> (a)  c = Conv(b, w2)
            d = Sigmoid(c)  e = Mul(c, d)  f = Add(e, b)  g = Resize(f, "", scales)
            h = Conv(g, w2)  i = GlobalAveragePool(h)  j = Flatten(i)  y = Gemm(j, w3, b3) }"""
        shapes = {"w1": (8, 3, 3, 3), "w2": (8, 8, 1, 1), "w3": (8, 5), "b3": (5,)}
        return model(body, opset=21, **shapes, scales=np.float32([1, 1, 2, 2]))

    protos = [quantized(tmp_path, form, source=source) for form in ("QOperator", "QDQ")]
    (calls, [result]), (qdq_calls, _) = (in_numpy(proto, {"x": IMAGE}) for proto in protos)
    assert_within_a_step(protos[1], result)
    steps = [(call.workload.op, call.workload.output) for call in calls]
    assert steps == [(call.workload.op, call.workload.output) for call in qdq_calls]
    assert {each.dtype for op, each in steps if op in ("pool", "take")} == {"int8"}


@pytest.mark.slow
@pytest.mark.parametrize(("form", "target"), [("dynamic", CPU), ("QDQ", "llvm"), ("QDQ", GPU)])
def test_a_network_runs(tmp_path, form, target):
    proto = quantized(tmp_path, form)
    compiled = autotune.compile(proto, target)
    assert_within_a_step(proto, compiled(IMAGE))
    check = ModelCheck(tmp_path / "int8.onnx", compiled._schedule, {"x": IMAGE})
    assert check.is_quantized and check.first_difference(compiled._executor) is None


@pytest.mark.parametrize(
    ("node", "x", "w", "x_zero", "w_zero"),
    [
        ("MatMulInteger", (2, 3, 2000), (2000, 4), (), (4,)),
        ("MatMulInteger", (2, 3, 7), (2, 7, 4), (2, 3, 1), (2, 1, 4)),
        ("MatMulInteger", (7,), (7, 4), (), ()),
        ("MatMulInteger", (3, 7), (7,), (), ()),
        ("ConvInteger <pads = [2, 1], dilations = [2]>", (2, 3, 9), (4, 3, 2), (), ()),
        ("ConvInteger <group = 2, pads = [1, 0, 0, 2]>", (1, 4, 5, 6), (6, 2, 3, 2), (), (6,)),
        ("ConvInteger <group = 3, pads = [1, 1, 1, 1]>", (1, 3, 5, 6), (6, 1, 3, 3), (), (6,)),
    ],
)
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("is_constant", [False, True])
def test_sums_are_exact_with_any_zero_points(node, x, w, x_zero, w_zero, dtype, is_constant):
    random, shapes = np.random.default_rng(0), {"x": x, "w": w, "zx": x_zero, "zw": w_zero}
    feeds = {n: np.asarray(random.integers(256, size=s)).astype(dtype) for n, s in shapes.items()}
    weights = {name: feeds.pop(name) for name in ("w", "zx", "zw") if is_constant}
    inputs = ", ".join(f"{dtype}{list(shapes[name]) or ''} {name}" for name in feeds)
    proto = model(f"({inputs}) => (int32[] y) {{ y = {node} (x, w, zx, zw) }}", **weights)
    [expected] = ReferenceEvaluator(proto).run(None, feeds)
    assert mismatch(in_numpy(proto, feeds)[1][0], expected, 0) is None


def test_scales_that_do_not_come_out_of_the_sum_are_applied_first():
    body = """(int8[3, 4] x) => (float[3, 2] y) {
        a = DequantizeLinear(x, one)  b = DequantizeLinear <axis = 0> (w, scales)
        y = MatMul(a, b) }"""
    x, scales = np.arange(12, dtype=np.int8).reshape(3, 4), np.float32([1, 2, 3, 4])
    proto = model(body, one=np.float32(1), w=np.ones((4, 2), np.int8), scales=scales)
    calls, [result] = in_numpy(proto, {"x": x})
    assert (result == (x @ scales)[:, None]).all() and not any(
        c.workload.accumulator == "int32" for c in calls
    )


def test_the_layers_of_a_file_include_its_integer_products(tmp_path):
    graph = Source(quantized(tmp_path, "dynamic")).read({})
    assert [each.dtype for each in layers_in(graph, lambda why: None)] == ["int8"] * 5


def test_wider_types_are_refused_by_name():
    body = "(float[4] x) => (int16[4] y) { y = QuantizeLinear(x, scale, zero) }"
    proto = model(body, opset=21, scale=np.float32(1), zero=np.int16(0))
    with pytest.raises(autotune.Error, match=r"1 QuantizeLinear .* int8 and uint8, not int16"):
        compiler(proto).network({})


@pytest.mark.slow
def test_a_model_packs_the_compensation_beside_the_weight(tmp_path):
    proto = quantized(tmp_path, "QDQ")
    # Any processor runs VNNI's layout at this width.
    compiled = autotune.compile(proto, "llvm -vnni=1 -vector_width=4")
    assert any("compensation" in step.program.constants for step in compiled._schedule.steps)
    assert_within_a_step(proto, compiled(IMAGE))


@pytest.mark.slow
def test_the_steps_inside_an_if_are_checked_as_in_a_merged_decoder(tmp_path):
    body = """(float[2, 8] x, bool[1] flag) => (float[] y) { y = If (flag) <
        then_branch = a () => (float[] y) {
            q, scale, zero = DynamicQuantizeLinear(x)  sums = MatMulInteger(q, w, zero)
            wide = Cast <to = 1> (sums)  y = Mul(wide, scale) },
        else_branch = b () => (float[] z) { z = Neg(x) }> }"""
    path = saved(model(body, w=np.full((8, 3), 127, np.int8)), tmp_path / "merged.onnx")
    for flag, inner in (True, {"q"}), (False, set()):
        feeds = {"x": IMAGE[0, 0, :2, :8].copy(), "flag": np.array([flag])}
        executor = selected(autotune.compile(path, "llvm"), feeds).executor
        check = ModelCheck(path, executor.schedule, feeds)
        assert inner | {"y"} <= set(check.tensors) and check.first_difference(executor) is None
