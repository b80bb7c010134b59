"""precision= for a whole network."""

import pytest

import autotune
from autotune import Error, Target, ops
from autotune.export import export
from autotune.templates import templates_for
from tests.graph.networks import ANY_CPU, ANY_GPU, STRUCTURES, compiler, layers, model
from tests.units import EMULATED_AMX, EMULATED_BF16


def workloads(proto, target, **numerics):
    return [call.workload for call in compiler(proto, target, **numerics).network({}).calls]


@pytest.mark.parametrize("name", STRUCTURES)
def test_a_target_that_gains_nothing_keeps_the_workloads_of_float32(name):
    proto = STRUCTURES[name]()
    assert workloads(proto, ANY_CPU, precision="bfloat16") == workloads(proto, ANY_CPU)


def test_products_get_the_precision_that_the_target_uses():
    def precisions(**numerics):
        return [each.precision for each in workloads(layers("64"), ANY_GPU, **numerics)]

    assert precisions() == [None, None]
    assert precisions(precision="tf32") == ["tf32", "tf32"]
    assert precisions(layers={"y": "tf32"}) == [None, "tf32"]


def test_rounding_does_not_let_winograd_into_an_exact_convolution():
    text = "(float[1,32,16,16] x) => (y) { r = Conv(x, w) y = Conv(r, w) }"
    found = workloads(model(text, w=(32, 32, 3, 3)), ANY_GPU, precision="tf32")
    convolutions = [each for each in found if each.op == "conv2d"]
    first, second = ({t.name for t in templates_for(c, Target(ANY_GPU))} for c in convolutions)
    assert not any("winograd" in name for name in first)
    assert convolutions[1].precision == "tf32" and any("mma" in name for name in second)


@pytest.mark.parametrize("target", [EMULATED_AMX, EMULATED_BF16])
@pytest.mark.parametrize(("channels", "precision"), [(3, "bfloat16"), (32, "exact")])
def test_a_stem_rounds_without_winograd(channels, precision, target):
    text = f"(float[1,{channels},32,32] x) => (y) {{ y = Conv <strides = [2, 2]> (x, w) }}"
    found = workloads(model(text, w=(32, channels, 3, 3)), target, precision="bfloat16")
    [conv] = [each for each in found if each.op == "conv2d"]
    assert conv.precision == precision
    assert not any("winograd" in each.name for each in templates_for(conv, Target(target)))


@pytest.mark.parametrize(("rows", "precision"), [(1, None), (16, "bfloat16")])
def test_few_rows_read_a_varying_weight_in_place(rows, precision):
    text = f"""(float[{rows},256] x, float[256,256] given) => (y) {{
        a = Gemm <transB = 1> (x, given)  y = MatMul(a, w)
    }}"""
    found = workloads(model(text, w=(256, 256)), EMULATED_AMX, precision="bfloat16")
    assert [each.precision for each in found] == [precision, "bfloat16"]


def test_a_library_of_kernels_takes_a_precision(tmp_path):
    given = [ops.dense((64, 64), (64, 64)), ops.softmax((4, 8))]
    entries = export(given, tmp_path, "cuda -arch=sm_90", precision="tf32")["entries"]
    assert [each["workload"].get("precision") for each in entries] == ["tf32", None]


@pytest.mark.parametrize("wrong", [{"precision": "half"}, {"weights": "int2"}, {"weights": 8}])
def test_a_wrong_value_is_refused(wrong):
    with pytest.raises(Error, match=next(iter(wrong))):
        autotune.compile(layers(), "llvm", **wrong)
