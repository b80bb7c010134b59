"""What is particular to the CPU's depthwise convolution, softmax and reduce."""

import math

import numpy as np
import pytest

from autotune import Error, devices, ops
from autotune.devices.executable import Executable
from autotune.measure.mismatch import mismatch
from autotune.target import Target
from autotune.templates import templates_for
from tests.support import CPU, fault

slow = pytest.mark.slow
INT32 = np.iinfo(np.int32)
MANY_CORES = Target(f"{CPU} -compute_units=16 -vector_width=16")


def slowly(*values):
    return pytest.param(*values, marks=slow)


def fault_with(workload, arrays=None, lanes=16, **knobs):
    """As `fault`, for the default config with some knobs changed."""
    target = f"{CPU} -vector_width={lanes}"
    template = templates_for(workload, devices.require_device(target)[0])[0]
    return fault(workload, target, template.name, {**template.default, **knobs}, arrays)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def depthwise(layout, channels, image, kernel, multiplier=1, **options):
    filters = channels * multiplier
    if layout == "NCHW":
        data, weight = (2, channels, *image), (filters, 1, *kernel)
    else:
        data, weight = (2, *image, channels), (*kernel, 1, filters)
    return ops.conv2d(data, weight, groups=channels, layout=layout, **options)


def awkward_rows(length):
    """Rows with ties, infinities and NaNs at both ends and in between."""
    rows = normal(21, length).round()
    rows[0], rows[1], rows[2] = -np.inf, np.inf, 7
    rows[3, :-1] = rows[4, 1:] = rows[5, : length // 2] = -np.inf
    rows[6, -1] = rows[7, 0] = rows[8, length // 3 :: 2] = np.nan
    rows[9, -1] = rows[10, length // 2 :: 5] = np.inf
    rows[11, [0, -1]] = np.inf, np.nan
    rows[12] += 1e30
    rows[13] *= 1000
    rows[14] -= 1000
    return rows


# The length of a row, the axis it lies on and its parts: one case for each way to walk the data.
WALKS = [(2051, 1, 4), (70, 0, 1), slowly(3, 1, 1), slowly(150, 1, 1), slowly(70, 0, 2)]


@pytest.mark.parametrize(("length", "axis", "parts"), WALKS)
def test_softmax_of_masks_large_values_and_nan(length, axis, parts):
    data = awkward_rows(length) if axis else awkward_rows(length).T
    assert fault_with(ops.softmax(data.shape, axis=axis), [data], parts=parts) is None


@pytest.mark.parametrize(("length", "parts"), [(150, 1), slowly(2051, 4)])
def test_log_softmax_of_masks_and_nan(length, parts):
    data = np.delete(awkward_rows(length), 13, axis=0)  # whose size would widen the tolerance
    assert fault_with(ops.softmax(data.shape, log=True), [data], parts=parts) is None


def test_small_probabilities_are_accurate_in_unaligned_arrays():
    workload = ops.softmax((1001,))
    data, out = np.zeros(1002, np.float32)[1:], np.zeros(1004, np.float32)[3:]
    data[:] = np.linspace(-80, 0, 1001)
    data[5] = -np.inf
    target, info = devices.require_device(CPU)
    device, template = devices.open_device(info), templates_for(workload, target)[0]
    buffers = {"data": device.mirror(data, copy=True), "out": device.mirror(out, copy=False)}
    Executable(device, template.program(template.default), target).run(buffers)
    device.read(buffers["out"], out)
    np.testing.assert_allclose(out, workload.reference(data), rtol=2e-6, atol=0)


@pytest.mark.parametrize(("length", "axis", "parts"), WALKS)
def test_argmax_takes_the_first_nan_and_the_first_of_equals(length, axis, parts):
    data = awkward_rows(length) if axis else awkward_rows(length).T
    assert fault_with(ops.reduce(data.shape, op="argmax", axis=axis), [data], parts=parts) is None


@pytest.mark.parametrize("op", ["max", slowly("min"), slowly("argmin")])
def test_extremes_keep_nan_and_infinity(op):
    data = np.delete(awkward_rows(37), [12, 13, 14], axis=0)
    assert fault_with(ops.reduce(data.shape, op=op, axis=1), [data], lanes=8) is None


@pytest.mark.parametrize("op", ["mean", "sum", slowly("prod"), slowly("argmax"), slowly("min")])
def test_integers_at_their_limits(op):
    data = np.random.default_rng(0).integers(INT32.min, INT32.max, (4, 37), np.int32) | 1
    data[0], data[1] = INT32.min, INT32.max
    assert fault_with(ops.reduce(data.shape, op=op, axis=1, dtype="int32"), [data]) is None


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((3, 2, 5, 4, 19), (0, 2, 4)), ((1, 1), 0), slowly((3, 5, 2, 19, 3), (0, 2, 4))],
)
def test_an_index_counts_through_all_reduced_axes(shape, axis):
    assert fault_with(ops.reduce(shape, op="argmin", axis=axis), lanes=4) is None


@pytest.mark.parametrize("shape", [(4_000_000,), slowly((100_000_000,)), slowly((2_000_000, 3))])
def test_a_long_sum_of_one_value_stays_accurate(shape):
    data = np.full(shape, 0.1, np.float32)
    workload = ops.reduce(shape, axis=0)
    assert mismatch(data[:1_000_000].cumsum()[-1:], np.array([1e5]), workload.tolerance)
    assert fault_with(workload, [data], lanes=4, parts=1, streams=1) is None


@slow
def test_softmax_of_a_very_long_row():
    data = np.full(3_000_001, -2.3, np.float32)
    data[:1_000_000], data[-1] = -np.inf, 0
    assert fault_with(ops.softmax(data.shape), [data]) is None


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.filterwarnings("ignore:invalid value")  # from the reference
def test_depthwise_padding_is_zero_beside_nan_and_infinity(layout):
    workload = depthwise(layout, 19, (11, 7), (3, 3), padding=1, bias=True, activation="relu")
    data, weight, bias = workload.make_inputs(np.random.default_rng(0))
    data.flat[::41], data.flat[5::97], weight.flat[0] = np.nan, np.inf, np.inf
    assert fault_with(workload, [data, weight, bias]) is None


@slow
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("kernel", "lanes", "options"),
    [
        ((3, 5), 16, {"stride": 2, "padding": (0, 3, 2, 1), "multiplier": 3}),
        ((33, 33), 8, {"stride": (1, 3), "dilation": (2, 1), "padding": 22}),
    ],
)
def test_depthwise_of_any_geometry(layout, kernel, lanes, options):
    assert fault_with(depthwise(layout, 7, (23, 37), kernel, **options), lanes=lanes) is None


def test_depthwise_of_one_column_fills_its_vectors():
    workload = depthwise("NCHW", 3, (125, 1), (5, 1), stride=(2, 1), padding=(4, 0, 2, 0))
    template = templates_for(workload, MANY_CORES)[0]
    assert template.checked_plan(template.default).flops == workload.flops
    assert fault_with(workload) is None


@pytest.mark.parametrize(
    "workload",
    [
        ops.reduce((4096, 4096)),
        ops.reduce((3, 1_000_000), op="argmax", axis=1),
        ops.reduce((1_000_000, 3), op="max", axis=0),
        ops.reduce((8, 100_000), axis=0),
        ops.softmax((1, 1_000_000)),
        ops.softmax((1024, 1024), axis=0),
        depthwise("NCHW", 3, (512, 512), (3, 3)),
    ],
    ids=repr,
)
def test_few_results_still_use_every_core(workload):
    template = templates_for(workload, MANY_CORES)[0]
    assert template.checked_plan(template.default).launches[0].blocks >= MANY_CORES.compute_units


@pytest.mark.parametrize("shape", [(2_000_000_000,), (1000, 2_000_000), (666_666_666, 3), (900, 9)])
def test_defaults_fit_little_local_memory_and_need_little_scratch(shape):
    target = Target(f"{CPU} -max_shared_memory_per_block=16384")
    for axis in range(len(shape)):
        for workload in ops.softmax(shape, axis=axis), ops.reduce(shape, axis=axis):
            template = templates_for(workload, target)[0]
            scratch = template.checked_plan(template.default).temporaries.values()
            assert sum(tensor.size for tensor in scratch) <= math.prod(shape) / 10


@pytest.mark.parametrize("operator", [ops.softmax, ops.reduce])
def test_float16_is_refused(operator):
    with pytest.raises(Error, match="float16 needs a GPU"):
        templates_for(operator((8, 8), dtype="float16"), MANY_CORES)
