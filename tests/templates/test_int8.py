"""Exact sums of int8. The draws try more shapes."""

import numpy as np
import pytest

from autotune import Error, Target, devices, ops
from autotune.ops.elementwise import elementwise
from autotune.templates import templates_for
from tests.draws import draws
from tests.support import GPU, fault

PLAIN_VNNI = "llvm -vnni=1 -vector_width=4"  # its layout, which at this width any processor runs


def dense(m=7, k=1100, **options):
    return ops.dense((m, k), (9, k), dtype="int8", **options)


@pytest.mark.parametrize(("target", "rows"), [("llvm", 7), ("llvm", 1), (PLAIN_VNNI, 7), (GPU, 7)])
def test_extremes_do_not_saturate_and_sums_past_24_bits_are_exact(target, rows):
    data, weight = np.full((rows, 1100), -128, np.int8), np.full((9, 1100), -128, np.int8)
    data[1::2], weight[1::2], data[:, 0], weight[:, 0] = 127, 127, 1, 1
    assert dense(rows).reference(data, weight)[0, 0] == 1099 * 128**2 + 1
    assert fault(dense(rows), target, arrays=[data, weight]) is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["conv2d_int8.cpu", "dense_int8.cpu"])
def test_the_layout_for_vnni(name):
    for template, config in draws(devices.require_device(PLAIN_VNNI)[0], 0, 4, [name]):
        assert fault(template.workload, PLAIN_VNNI, name, config) is None, template.workload


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize(("taps", "name"), [(1024, "depthwise_conv2d_int8"), (1025, "conv2d_int8")])
def test_a_depthwise_layer_sums_in_floats_only_where_that_is_exact(layout, taps, name):
    data, weight = (1, 1, taps + 1, 2), (1, taps, 1, 2)
    if layout == "NCHW":
        data, weight = (1, 2, 1, taps + 1), (2, 1, 1, taps)
    workload = ops.conv2d(data, weight, groups=2, layout=layout, dtype="int8")
    assert templates_for(workload, Target("llvm"))[0].name == f"{name}.cpu"
    if taps == 1024:
        arrays = [np.full(data, -128, np.int8), np.full(weight, -128, np.int8)]
        arrays[0].flat[0] = arrays[1].flat[0] = -127  # The first sum is odd, and just below 2²⁴.
        assert fault(workload, "llvm", arrays=arrays) is None


@pytest.mark.slow
def test_winograd_is_exact_at_the_extremes_of_its_longest_sum():
    def conv(channels):
        return ops.conv2d((1, 4, 4, channels), (3, 3, channels, 2), layout="NHWC", dtype="int8")

    def names(workload, target="llvm -vnni=0 -vector_width=8"):
        return [each.name for each in templates_for(workload, Target(target))]

    name, workload = "conv2d_int8_winograd.cpu", conv(3640)
    arrays = [np.full(each.shape, -128, np.int8) for each in workload.inputs.values()]
    arrays[1][..., 1] = 127
    assert fault(workload, "llvm", name, arrays=arrays) is None
    assert name not in names(conv(3641))
    layer = ops.conv2d((1, 16, 16, 256), (3, 3, 256, 256), layout="NHWC", dtype="int8")
    assert names(layer)[0] == name and names(layer, PLAIN_VNNI)[0] == "conv2d_int8.cpu"


def test_a_long_quantizing_step_passes_the_tuners_check():
    operand = ("float32", 1 << 22, 0, [(1 << 22, 1)])
    steps = [("mul", ("a0", 317.3), "float32"), ("add", ("v0", -300.37), "float32")]
    assert fault(elementwise([operand], [*steps, ("quantize", ("v1", 0), "int8")]), "llvm") is None


def test_vnni_is_refused_where_the_processor_lacks_it():
    if devices.require_device("llvm")[0].has_vnni:
        pytest.skip("this processor has it")
    with pytest.raises(Error, match="has no VNNI"):
        devices.require_device("llvm -vnni=1 -vector_width=8")


def test_an_epilogue_stays_int32_while_it_is_exact():
    def dtypes(**options):
        workload = dense(**options)
        return [each.dtype for each in (*workload.inputs.values(), workload.output)][2:]

    assert dtypes() == ["int32"]
    assert dtypes(bias=True, activation="relu") == ["int32", "int32"]
    assert dtypes(bias=True, epilogue=[("mul", "per_channel")]) == ["int32", "float32", "float32"]
    assert dtypes(epilogue=["cast", ("add", "per_tensor")]) == ["float32", "float32"]
    assert dtypes(epilogue=[("mul", 0.5), ("quantize", 3)]) == ["int8"]


@pytest.mark.parametrize("target", ["llvm", GPU])
def test_quantizing_rounds_ties_to_even_and_saturates(target):
    workload = ops.dense(
        (1, 1), (6, 1), dtype="int8", epilogue=[("mul", "per_channel"), ("quantize", 1)]
    )
    factors = np.float32([0.5, 1.5, -2.5, 1e30, -np.inf, np.nan])
    arrays = [np.ones((1, 1), np.int8), np.ones((6, 1), np.int8), factors]
    assert workload.reference(*arrays).tolist() == [[1, 3, -1, 127, -128, -128]]
    assert fault(workload, target, arrays=arrays) is None


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: dense(epilogue=[("quantize", 0)], activation="relu"), "must be the last"),
        (lambda: dense(precision="tf32"), "is for float32"),
        (lambda: ops.dense((1, 2), (3, 2), epilogue=[("quantize", 0)]), "epilogue step"),
        (lambda: ops.dense((1, 2), (3, 2), dtype="uint8"), "choose from .*int8"),
    ],
)
def test_what_is_impossible_is_refused_with_its_cause(make, cause):
    with pytest.raises(Error, match=cause):
        make()
