"""Which tensors of a network are stored in bfloat16."""

import numpy as np
import pytest

import autotune
from autotune.graph.checking import ModelCheck
from autotune.measure.mismatch import mismatch
from tests.graph.networks import ANY_GPU, compiler, expected, inputs_for, model, saved
from tests.units import EMULATED_AMX, EMULATED_BF16


def narrow(proto, target=EMULATED_AMX, precision="bfloat16", **numerics):
    """Return the ONNX names of the tensors that are stored in bfloat16."""
    built = compiler(proto, target, precision=precision, **numerics)
    network = built.network(built.signature.shapes)
    return {name for name, view in network.values.items() if view.dtype == "bfloat16"}


def blocks(batch=1, width=32):
    """A stem, a residual block and an inverted one."""
    graph = f"""(float[{batch}, 16, 16, 16] x) => (float[{batch}, 64, 8, 8] y) {{
        stem = Conv(x, w0)
        pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (stem)
        first = Conv(pooled, w1)  inner = Relu(first)
        second = Conv(inner, w2)  shortcut = Conv(pooled, w3)  sum = Add(second, shortcut)
        mixed = Conv <pads = [1, 1, 1, 1], group = 64> (sum, w4)
        last = Conv(mixed, w5)  y = Add(last, sum)
    }}"""
    sides = {"w0": (32, 16), "w1": (width, 32), "w2": (64, width), "w3": (64, 32), "w5": (64, 64)}
    return model(graph, **{name: (*each, 1, 1) for name, each in sides.items()}, w4=(64, 1, 3, 3))


def between(nodes, rows=48):
    """`nodes` make b from a, and each of those is next to a product."""
    graph = f"(float[{rows}, 64] x) => (y) {{ a = MatMul(x, w) {nodes} y = MatMul(b, w) }}"
    return model(graph, w=(64, 64), gain=(64,))


@pytest.mark.parametrize("target", [EMULATED_AMX, EMULATED_BF16])
def test_a_convolutional_network_is_narrow_throughout(target):
    assert narrow(blocks(), target) >= {"stem", "pooled", "inner", "sum", "mixed"}


def test_the_result_of_long_sums_is_narrowed_only_where_that_is_free():
    names = narrow(blocks(width=256))
    assert "inner" in names and "sum" not in names


@pytest.mark.parametrize(
    ("nodes", "names"),
    [
        ("b = Gelu(a)", {"b"}),
        ("b = LayerNormalization(a, gain)", {"b"}),
        ("b = Softmax(a)", set()),
        ("c = Sigmoid(a) b = Div(c, a)", {"b"}),
        # The residual streams of transformers that normalise before a block, and after it.
        ("n = LayerNormalization(a, gain) c = MatMul(n, w) b = Add(c, a)", {"n", "b"}),
        ("n = LayerNormalization(a, gain) c = MatMul(n, w) b = Add(c, n)", {"b"}),
        # A weight is packed from float32.
        ("t = Transpose(a) c = MatMul(a, t) b = MatMul(c, x)", {"c", "b"}),
    ],
)
def test_only_what_every_reader_rounds_is_narrowed_beside_other_steps(nodes, names):
    assert narrow(between(nodes)) == names


@pytest.mark.parametrize(("scale", "names"), [(0.25, {"q", "k", "v"}), (0.3, {"k", "v"})])
def test_attention_reads_what_it_would_round(scale, names):
    graph = f"""(float[1, 2, n, 256] x) => (y) <float scale = {{{scale}}}> {{
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        t = Transpose <perm = [0, 1, 3, 2]> (k)  products = MatMul(q, t)
        scores = Mul(products, scale)  shares = Softmax(scores)  y = MatMul(shares, v)
    }}"""
    proto = model(graph, **dict.fromkeys(["wq", "wk", "wv"], (256, 32)))
    assert narrow(proto) - {"t"} == names


def test_a_single_row_keeps_its_gemv():
    assert not narrow(between("b = Gelu(a)", rows="n"))


def test_an_output_keeps_its_type():
    graph = "(float[32, 64] x) => (a, y) { a = MatMul(x, w) y = MatMul(a, w) }"
    assert not narrow(model(graph, w=(64, 64)))


@pytest.mark.parametrize(
    ("target", "precision"),
    [
        (EMULATED_AMX, None),
        (EMULATED_AMX, "bf16x3"),
        (EMULATED_AMX, "float16"),
        ("llvm -mcpu=znver3", "bfloat16"),
        (ANY_GPU, "bfloat16"),
    ],
)
def test_nothing_is_narrowed_unless_products_round_to_bfloat16(target, precision):
    assert not narrow(blocks(), target, precision)


def test_a_layer_that_stays_in_float32_reads_float32():
    proto = between("c = MatMul(a, w) b = Relu(c)")
    assert narrow(proto, precision=None, layers={"c": "bfloat16"}) == {"a"}


@pytest.mark.slow
def test_a_narrow_model_is_checked_and_traced(tmp_path):
    path = saved(proto := blocks("n"), tmp_path / "blocks.onnx")
    compiled = autotune.compile(path, EMULATED_BF16, precision="bfloat16")
    assert "bfloat16" in {each.dtype for each in compiled._schedule.buffers.values()}
    inputs = inputs_for({"x": ((3, 16, 16, 16), "float32")})
    result = compiled(**inputs)
    assert mismatch(result, expected(proto, inputs)["y"], 1e-2) is None
    stored = compiled.trace(**inputs)["sum"]
    assert stored.dtype == np.float32 and np.array_equal(stored, stored.astype("bfloat16"))
    check = ModelCheck(path, compiled._schedule, inputs)
    assert check.first_difference(compiled._executor, {"n": 3}) is None
