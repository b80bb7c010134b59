"""Weights of a few bits: the quantizer, the pass, and the files that have them."""

from importlib.util import find_spec

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper

import autotune
from autotune.graph.checking import ModelCheck
from autotune.graph.fusion.weights import KINDS, quantize_weights
from autotune.graph.numerics import Numerics
from autotune.graph.quantizer import quantized
from autotune.ops.quantization import Levels, unpacked
from tests.graph.networks import compiler, lowered, model, saved
from tests.support import require


def after_quantizing(weight, kind):
    form = KINDS[kind]
    return form.widened(form.packed(quantized(weight, form.bits, form.block)), weight.shape)


def microsoft(graph, **weights):
    proto = model(graph, opset=21, **weights)
    proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return proto


def matmul_nbits(bits=4, block=32, k=70, zeros=None, rows="2, 3", more="", **others):
    random, n, blocks = np.random.default_rng(0), 21, -(-k // block)
    weights = {"w": random.integers(256, size=(n, blocks, block * bits // 8), dtype=np.uint8)}
    weights["s"] = random.standard_normal((n, blocks), np.float32) / 2**bits
    if zeros == "packed":
        weights["z"] = random.integers(256, size=(n, -(-blocks * bits // 8)), dtype=np.uint8)
    elif zeros:
        weights["z"] = random.random((n, blocks), np.float32) * 2**bits
    weights |= others
    inputs = ", ".join(name if name in weights else '""' for name in "wszgb")
    graph = f"""(float[{rows}, {k}] x) => (float[{rows}, {n}] y) {{
        p = com.microsoft.MatMulNBits <K = {k}, N = {n}, bits = {bits}, block_size = {block}{more}>
            (x, {inputs})
        y = Relu(p) }}"""
    return microsoft(graph, **weights)


def tied(rows="5"):
    graph = f"""(int64[{rows}] ids) => (float[{rows}, 48] y) {{
        x = Gather(table, ids)  h = MatMul(x, w)  r = Relu(h)
        turned = Transpose(table)  y = MatMul(r, turned) }}"""
    return model(graph, table=(48, 64), w=(64, 64))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("freedom", [2, 100])
def test_the_error_is_below_that_of_onnx_runtimes_quantizer(kind, freedom):
    """With few degrees of freedom, the weights have outliers."""
    require(find_spec("onnxruntime"), "onnxruntime")
    from onnxruntime.capi import _pybind_state

    (bits, block, _), n, k = KINDS[kind], 32, 512
    weight = np.random.default_rng(0).standard_t(freedom, (n, k)).astype(np.float32)
    for is_symmetric in (False, True):
        octets = np.zeros((n, k // block, block * bits // 8), np.uint8)
        scales = np.zeros((n, k // block), np.float32)
        zeros = np.zeros((n, k // block * bits // 8), np.uint8)
        quantize = getattr(_pybind_state, f"quantize_matmul_{bits}bits")
        quantize(octets, weight.T.copy(), scales, zeros, block, n, k, is_symmetric)
        points = np.full(scales.shape, 2 ** (bits - 1)) if is_symmetric else unpacked(zeros, bits)
        theirs = Levels(unpacked(octets, bits), scales, points).widened()
        ours = after_quantizing(weight, kind)
        assert np.std(ours - weight) < np.std(theirs - weight) < 2.0**-bits * 4 * weight.std()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [1e-36, 1, 1e36])
def test_zeros_stay_zeros_and_an_outlier_harms_only_its_block(kind, size):
    weight = np.random.default_rng(0).uniform(-1, 1, (5, 150)).astype(np.float32) * size
    weight[0], weight[1], weight[2], weight[3, ::2] = 0, size, -abs(weight[2]), 0
    weight[4, 0] = 50 * size
    result = after_quantizing(weight, kind)
    assert not result[weight == 0].any()
    error = abs(result - weight) * (2 ** KINDS[kind].bits - 1) / size
    assert error[:4].max() < 2.5 and error[4, 64:].max() < 2.5 and error[4].max() < 51


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, 3e38])
def test_a_weight_that_no_level_stands_for_stays_as_it_is(odd):
    weight = np.ones((64, 64), np.float32)
    weight[3, 5] = odd
    graph = "(float[2, 64] x) => (float[2, 64] y) { h = MatMul(x, odd)  y = MatMul(h, w) }"
    network = compiler(model(graph, odd=weight, w=(64, 64))).network({})
    quantize_weights(network, "int8", None)
    assert [call.workload.op for call in network.calls] == ["dense", "quantized_dense"]


def test_a_tied_table_is_read_from_the_narrow_weight_of_its_layer():
    network = compiler(tied()).network({})
    gather, hidden, last = network.calls
    quantize_weights(network, "int4", None, [hidden])
    assert (gather.workload.quantization, last.workload.op) == (None, "dense")
    quantize_weights(network, "int8", None)
    assert [call.workload.quantization.bits for call in network.calls] == [8, 4, 8]
    assert gather.arguments[0] == last.arguments[1]
    assert sum(each.nbytes for each in network.weights.values()) == 64 * 40 + 48 * 68


@pytest.mark.parametrize(
    ("bits", "block", "k", "zeros", "form"),
    [
        (4, 16, 70, None, (4, 16, "middle")),
        (4, 32, 96, "packed", (4, 32, "in_scale")),
        (4, 64, 70, "float", (4, 64, "apart")),
        (4, 256, 300, "packed", (4, 256, "in_scale")),
        (4, 256, 60, None, (4, 64, "middle")),
        (8, 32, 70, None, (8, 32, "middle")),
        (8, 128, 300, "packed", (8, 128, "apart")),
        (2, 32, 160, "packed", (2, 32, "in_scale")),
    ],
)
def test_matmul_nbits_is_one_call(bits, block, k, zeros, form):
    [call] = lowered(matmul_nbits(bits, block, k, zeros, b=(21,)))
    assert call.workload.quantization == form


def test_groups_in_another_order_permute_the_data():
    groups = np.arange(70, dtype=np.int32) // 32
    assert len(lowered(matmul_nbits(g=groups))) == 1
    assert len(lowered(matmul_nbits(zeros="float", g=np.roll(groups, 9)))) == 2


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"g": np.zeros(70, np.int32)}, "g_idx does not make groups of 32"),
        ({"s": (21, 2)}, "scales must have 21 × 3 elements, not 42"),
        ({"b": (20,)}, r"needs the shape \(21,\)"),
        ({"bits": 3}, "2, 4 and 8 bits, not 3"),
        ({"block": 24}, "multiple of 16"),
        ({"more": ", weight_prepacked = 1"}, "prepacked"),
    ],
)
def test_a_matmul_nbits_that_cannot_be_compiled_says_why(given, message):
    with pytest.raises(autotune.Error, match=message):
        compiler(matmul_nbits(**given)).network({})


@pytest.mark.parametrize(
    ("dtype", "bits"), [(np.uint8, 4), (np.uint8, 8), (ml_dtypes.int4, 4), (ml_dtypes.uint4, 4)]
)
@pytest.mark.parametrize("has_zeros", [False, True])
def test_a_quantized_gather_gives_zeros_out_of_range(dtype, bits, has_zeros):
    """The table has 9 rows, and the indices reach 10."""
    random, per_byte = np.random.default_rng(0), 8 // bits if dtype == np.uint8 else 1
    table, zeros = (random.integers(256, size=(9, -(-n // per_byte))) for n in (80, 3))
    graph = f"""(int64[3, 7] ids) => (float[3, 7, 80] y) {{
        y = com.microsoft.GatherBlockQuantized <bits = {bits}, block_size = 32>
            (table, ids, s{", z" * has_zeros}) }}"""
    proto = microsoft(graph, table=table.astype(dtype), s=(9, 3), z=zeros.astype(dtype))
    assert [call.workload.op for call in lowered(proto)].count("take") == 1


def dequantized(dtype, attributes, scales, product="MatMul(x, w)", shape=(70, 70), has_zeros=True):
    random = np.random.default_rng(0)
    levels, zeros = (random.integers(256, size=each).astype(dtype) for each in (shape, scales))
    graph = f"""(float[70, 70] x) => (float[70, 70] y) {{
        w = DequantizeLinear <{attributes}> (q, s{", z" * has_zeros})
        {"turned = Transpose(w)" * ("turned" in product)}  y = {product} }}"""
    return model(graph, opset=21, q=levels, s=random.random(scales, np.float32), z=zeros, b=(70,))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize(
    "form",
    [
        ("axis = 0, block_size = 32", (3, 70)),
        ("axis = 0, block_size = 48", (2, 70), "MatMul(x, w)", (70, 70), False),
        (
            "axis = 1, block_size = 16",
            (70, 5),
            "Gemm <transB = 1, transA = 1, alpha = 2.0> (x, w, b)",
        ),
        ("axis = 1, block_size = 32", (70, 3), "MatMul(x, turned)"),
        ("axis = 1", (70,)),
        ("axis = 0", ()),
    ],
)
def test_a_dequantized_weight_stays_narrow(dtype, form):
    assert lowered(dequantized(dtype, *form))[-1].workload.op == "quantized_dense"


@pytest.mark.parametrize(
    "form",
    [
        ("axis = 1, block_size = 32", (70, 3)),
        ("axis = 0, block_size = 7", (10, 70)),
        ("axis = 0", (70,)),
    ],
)
def test_blocks_that_no_kernel_has_become_floats(form):
    assert lowered(dequantized(ml_dtypes.int4, *form))[-1].workload.op == "dense"


@pytest.mark.slow
@pytest.mark.usefixtures("shared_kernels")
@pytest.mark.parametrize(
    "given",
    [{"more": ", accuracy_level = 4"}, {"zeros": "packed", "g": np.int32(range(70))[::-1] // 32}],
)
def test_check_is_not_misled_by_onnx_runtimes_own_errors(given, tmp_path, cli):
    path = saved(matmul_nbits(**given), tmp_path / "narrow.onnx")
    assert cli("check", path, "--target", "llvm")[0] == 0


@pytest.mark.slow
@pytest.mark.usefixtures("shared_kernels")
def test_check_finds_a_wrong_scale(tmp_path):
    compiled, inputs = autotune.compile(matmul_nbits(), "llvm"), {"x": np.ones((2, 3, 70), "f")}
    scales = numpy_helper.to_array(matmul_nbits().graph.initializer[1])
    path = saved(matmul_nbits(s=scales * np.float32(1.01)), tmp_path / "other.onnx")
    assert ModelCheck(path, compiled._schedule, inputs).first_difference(compiled._executor)


@pytest.mark.slow
def test_check_finds_a_fault_that_is_smaller_than_the_weights_rounding(tmp_path, monkeypatch):
    path, inputs = saved(tied(), tmp_path / "tied.onnx"), {"ids": np.arange(5)}
    compiled = autotune.compile(path, "llvm", weights="int4")
    check = ModelCheck(path, compiled._schedule, inputs, Numerics(weights="int4"))
    executor = compiled._executor
    assert check.first_difference(executor) is None
    results, last = executor.step_results, compiled._schedule.steps[-1].buffers["out"]
    monkeypatch.setattr(
        executor, "step_results", lambda *given: (r := results(*given)) | {last: r[last] * 1.01}
    )
    assert check.first_difference(executor).step.nodes == ["y"]


@pytest.mark.slow
def test_check_allows_a_saturating_activation_but_not_another_weight(tmp_path):
    graph = "(float[1, 256] x) => (y) { h = MatMul(x, w)  y = Tanh(h) }"
    weight = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    compiled = autotune.compile(model(graph, w=weight), "llvm", weights="int4")
    schedule, numerics = compiled._schedule, Numerics(weights="int4")
    for given, is_right in (weight, True), (weight.T, False):
        path = saved(model(graph, w=given), tmp_path / "judged.onnx")
        check = ModelCheck(path, schedule, schedule.random_inputs(), numerics)
        assert (check.first_difference(compiled._executor) is None) == is_right
