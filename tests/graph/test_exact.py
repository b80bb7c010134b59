"""precision="exact", and where a network gets it unasked."""

import numpy as np
import pytest

import autotune
from autotune import Error, Target, ops
from autotune.dispatch import Lookup, log_sources
from autotune.graph.fusion.exact import made_exact
from autotune.templates import templates_for
from tests.graph.networks import ANY_CPU, ANY_GPU, compiler, model, saved
from tests.support import CPU, GPU, ROOT

CUDNN = f"{ANY_GPU} -libs=cudnn"
SERVED = [
    (ops.conv1d, (1, 32, 96), (32, 32, 3)),
    (ops.conv2d, (1, 32, 24, 24), (32, 32, 3, 3)),
    (ops.conv3d, (1, 32, 3, 24, 24), (32, 32, 3, 3, 3)),
]


def precisions(nodes, target=ANY_CPU):
    """Of the convolution `s`, which reads another's result."""
    text = f"(float[1,4,8,8] x) => (y) {{ r = Conv(x, w) s = Conv<pads=[1,1,1,1]>(r, w) {nodes} }}"
    proto = model(text, w=(4, 4, 3, 3), one=np.float32(1), half=np.float32(0.5), m=(6, 6))
    calls = compiler(proto, target).network({}).calls
    return [call.workload.precision for call in calls if call.workload.op == "conv2d"]


@pytest.mark.parametrize("target", [ANY_CPU, ANY_GPU])
@pytest.mark.parametrize(
    "nodes",
    [
        "y = Greater(s, one)",
        "y = Sqrt(s)",
        "y = Pow(s, half)",
        "a = Relu(s) b = Add(a, one) y = Log(b)",
        "y = Div(one, s)",
        "y = Round(s)",
        "y = Cast<to=6>(s)",
        "y = ArgMax<axis=1>(s)",
        "y = LayerNormalization(s, one)",
        "a = MaxPool<kernel_shape=[2,2]>(s) b = Concat<axis=1>(a, a) c = Transpose(b) y = Floor(c)",
        "a = Conv<pads=[1,1,1,1]>(r, w) b = MatMul(a, m) y = Div(b, s)",
        "a = MatMul(r, m) b = Add(a, s) y = Sqrt(b)",
        'a = Einsum<equation="abcd,abcd->abcd">(s, s) y = Sqrt(a)',
    ],
)
def test_a_sensitive_reader_makes_a_convolution_exact(nodes, target):
    assert precisions(nodes, target)[:2] == ["exact", "exact"]


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Div(s, half) b = Gelu(a) y = Softmax(b)",
        "a = Sigmoid(s) b = Mul(a, s) y = GlobalAveragePool(b)",
        "a = MatMul(s, m) y = Sqrt(a)",
        "y = Mish(s)",
    ],
)
def test_other_convolutions_may_still_use_winograd(nodes):
    assert precisions(nodes) == ["exact", None]


@pytest.mark.parametrize(
    "nodes",
    [
        "b = Sub(a, one) c = MaxPool<kernel_shape=[2,2]>(b)",
        'c = Einsum<equation="abcd,b->abcd">(a, gains)',
    ],
)
def test_an_input_stays_raw_until_a_product_reads_it(nodes):
    text = f"(uint8[1,4,8,8] x) => (y) {{ a = Cast<to=1>(x) {nodes} y = Conv(c, w) }}"
    proto = model(text, w=(4, 4, 3, 3), one=np.float32(1), gains=(4,))
    [conv] = [c.workload for c in compiler(proto).network({}).calls if c.workload.op == "conv2d"]
    assert conv.precision == "exact"


@pytest.mark.parametrize("target", [ANY_CPU, ANY_GPU, CUDNN])
@pytest.mark.parametrize(("operator", "data", "weight"), SERVED)
def test_no_exact_kernel_transforms_its_data(operator, data, weight, target):
    for template in templates_for(operator(data, weight, precision="exact"), Target(target)):
        algorithms = template.space.knobs["algorithm"].values if template.library else []
        assert "winograd" not in template.name and all("gemm" in each for each in algorithms)


def test_a_convolution_that_winograd_cannot_serve_keeps_its_key():
    stem = ops.conv2d((1, 3, 32, 32), (8, 3, 7, 7), stride=2)
    depthwise = ops.conv2d((1, 8, 8, 8), (8, 1, 3, 3), groups=8)
    for target in ANY_CPU, ANY_GPU:
        assert [made_exact(each, Target(target)) for each in (stem, depthwise)] == [stem, depthwise]
    assert made_exact(depthwise, Target(CUDNN)).precision == "exact"  # cuDNN has the FFT


def test_an_exact_convolution_uses_the_plain_ones_records_but_not_winograds():
    log, kinds = ROOT / "logs" / "llvm_v0.01.log", set()
    sources = log_sources(log, only_logs=True)
    for record in autotune.read_log(log):
        exact = made_exact(record.workload, record.target)
        if exact != record.workload and ("winograd" in record.template) not in kinds:
            kinds.add("winograd" in record.template)
            chosen = Lookup(exact, record.target, None, sources).first()
            assert "winograd" not in chosen.template.name and not chosen.is_stale
            assert (chosen.record == record) == ("winograd" not in record.template)
    assert kinds == {True, False}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["llvm", CPU, GPU])
@pytest.mark.parametrize(("operator", "data", "weight"), SERVED)
def test_an_output_depends_on_its_own_window_alone(operator, data, weight, target):
    workload = operator(data, weight, precision="exact")
    x, w = workload.make_inputs(np.random.default_rng(0))
    x[..., 5:14] = 0
    x[..., 18].flat[0] = np.nan
    result, expected = autotune.build(workload, target)(x, w), workload.reference(x, w)
    assert np.array_equal(result == 0, expected == 0) and (expected == 0).any()
    assert np.array_equal(np.isnan(result), np.isnan(expected)) and np.isnan(expected).any()


@pytest.mark.slow
def test_compile_takes_a_precision_and_caches_each_apart(tmp_path):
    text = "(float[1,32,26,26] x) => (y) { r = Conv(x, w) y = Conv(r, w) }"
    file = saved(model(text, w=(32, 32, 3, 3)), tmp_path / "a.onnx")
    for precision in None, "exact", None:
        steps = autotune.compile(file, "llvm", precision=precision)._schedule.steps
        assert any("winograd" in step.template for step in steps) == (precision is None)
    with pytest.raises(Error, match="precision"):
        autotune.compile(file, "llvm", precision="float8")
