"""float16 models on a CPU, which computes them in float32."""

import numpy as np
import pytest

import autotune
from tests.graph.networks import inputs_for, lowered, model, saved


def half_network(rows="6"):
    random = np.random.default_rng(0)
    graph = f"""(float16[{rows}, 16] x) => (float16[] y, float16[] active, float16[] x2) {{
        product = MatMul(x, w)
        active = Relu(product)
        wide = Cast <to = 1> (active)
        shares = Softmax(wide)
        narrow = Cast <to = 10> (shares)
        sizes = Shape(narrow)
        ones = ConstantOfShape <value = float16[1] {{15360}}> (sizes)
        raised = Add(narrow, ones)
        y = MatMul(raised, w)
        x2 = Transpose(x)
    }}"""
    return model(graph, w=(random.standard_normal((16, 16)) / 4).astype(np.float16))


def test_only_the_ends_stay_in_float16():
    calls = lowered(half_network())
    halves = [c.workload.op for c in calls if c.workload.output.dtype == "float16"]
    assert set(halves) == {"elementwise"}
    assert [c.workload.dtype for c in calls if c.workload.op == "dense"] == ["float32"] * 2


ROUNDED = """(float[8] x) => (float[] lost, int32[] whole, bool[] huge, bool[] same, int64[] i) {
    h = Cast <to = 10> (x)
    back = Cast <to = 1> (h)
    lost = Sub(back, x)
    small = Min(h, most)
    whole = Cast <to = 6> (small)
    huge = IsInf(h)
    sum = Add(h, most)
    same = Equal(sum, most)
    best, i = TopK <largest = 0> (sum, k)
}"""


@pytest.mark.slow
def test_a_cast_rounds_and_so_does_what_is_compared():
    proto = model(ROUNDED, most=np.float16(4096), k=[2])
    x = np.float32([1.0001, 7e4, 2049, 2.9999, 1e-9, 0.5, 4, 5])
    lost, whole, huge, same, chosen = autotune.compile(proto, "llvm")(x)
    with np.errstate(over="ignore"):
        assert np.array_equal(lost, x.astype(np.float16) - x)
    assert whole.tolist() == [1, 4096, 2048, 3, 0, 0, 4, 5]
    assert np.flatnonzero(huge).tolist() == [1]
    assert np.flatnonzero(same).tolist() == [0, 4, 5]
    assert chosen.tolist() == [0, 4]


@pytest.mark.parametrize("length", [1, pytest.param(16, marks=pytest.mark.slow)])
def test_every_float16_is_widened_and_every_tie_rounded_as_numpy_does(length):
    """A row of unknown length is taken without vectors."""
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        ties = (wide + np.roll(wide, 1)) / 2
        near = [ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), wide, wide * 1.0003]
        floats = np.concatenate([*near, np.float32([65520, 65519.996, 1e30, 1e-30] * 4)])
        wanted = wide, floats.astype(np.float16)
    graph = f"""(float16[n, {length}] h, float[m, {length}] f) => (float[] y, float16[] z) {{
        y = Cast <to = 1> (h) z = Cast <to = 10> (f)
    }}"""
    compiled = autotune.compile(model(graph), "llvm")
    results = compiled(halves.reshape(-1, length), floats.reshape(-1, length))
    for result, right in zip(results, wanted, strict=True):
        assert result.dtype == right.dtype
        assert np.array_equal(result.ravel(), right, equal_nan=True)
        assert np.array_equal(*(np.signbit(each.ravel()[right == 0]) for each in (result, right)))


@pytest.mark.slow
def test_check_takes_a_float16_file(cli, tmp_path):
    path = saved(
        half_network("rows"), tmp_path / "half.onnx", save_as_external_data=True, size_threshold=0
    )
    np.save(tmp_path / "x.npy", inputs_for({"x": ((5, 16), "float16")})["x"])
    status, out, err = cli("check", path, "--target", "llvm", "--input", tmp_path / "x.npy")
    assert status == 0, out + err
