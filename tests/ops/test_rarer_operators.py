"""The references of the less common operators against their peers, and what those refuse."""

import shlex
from contextlib import suppress
from dataclasses import replace
from itertools import product
from random import Random

import numpy as np
import pytest

import autotune
from autotune import Error, Target, catalogue, devices, ops
from autotune.bench import peers, suite
from autotune.bench.operator_groups import OPERATOR_GROUPS
from autotune.dispatch.advice import tune_command
from autotune.measure.case import Case
from autotune.measure.mismatch import mismatch
from autotune.templates import templates_for
from tests.draws import MAX_FLOPS, RARER, int8
from tests.support import CPU, GPU, fault, require


def drawn(draw, count):
    """Without the links of an epilogue, which the peers lack."""
    random, found = Random(0), []
    while len(found) < count:
        with suppress(Error):
            workload = draw(random)
            if workload.flops <= MAX_FLOPS and "16" not in workload.dtype:
                found.append(replace(workload, epilogue=()))
    return found


@pytest.mark.parametrize("draw", RARER)
def test_the_reference_agrees_with_the_peers(draw):
    device = devices.open_device(devices.require_device(CPU)[1])
    installed, compared = peers.installed(device.info), 0
    require({"PyTorch", "ONNX Runtime"} <= installed.keys(), "torch and onnxruntime")
    # Of int8, only dense has a peer that gives the int32 sums.
    for workload in drawn(draw, 80 if draw is int8 else 40):
        case = Case.of(workload)
        for library in ("PyTorch", "ONNX Runtime"):
            found = installed[library].contenders(workload, list(case.inputs.values()), device)
            for name, peer in found.items():
                expected = case.outputs["out"].values
                assert mismatch(peer.result(), expected, 1e-4) is None, (name, workload)
                compared += 1
    assert compared >= 30


@pytest.mark.parametrize("draw", RARER)
def test_a_workload_survives_its_repr_and_its_json(draw):
    for workload in drawn(draw, 20):
        assert eval(repr(workload)) == workload == catalogue.from_json(workload.to_json())


@pytest.mark.parametrize("group", OPERATOR_GROUPS)
def test_a_group_has_templates_and_distinct_names(group):
    benchmarks = suite.load([group])
    assert len({each.name for each in benchmarks}) == len(benchmarks)
    for (_, _, workload), target in product(benchmarks, ["llvm", "cuda -arch=sm_90"]):
        template = templates_for(workload, Target(target))[0]
        assert template.is_valid(template.default)


@pytest.mark.parametrize("draw", RARER)
def test_the_advice_names_the_same_workload_by_its_flags(draw, cli):
    for workload in drawn(draw, 6):
        arguments = shlex.split(tune_command(workload, Target("cuda -arch=sm_90")))[2:]
        status, out, *_ = cli("explain", *arguments)
        assert status == 0 and f"workload    {workload.without_epilogue()}\n" in out


@pytest.mark.parametrize("target", ["llvm", GPU])
@pytest.mark.parametrize("layout", ["NCW", "NWC"])
def test_a_signal_is_convolved_as_an_image_of_one_row(target, layout):
    shapes = ((2, 6, 37), (4, 3, 5)) if layout == "NCW" else ((2, 37, 6), (5, 3, 4))
    steps = {"stride": 2, "padding": (3, 1), "dilation": 2, "groups": 2}
    assert fault(ops.conv1d(*shapes, **steps, layout=layout, bias=True), target) is None


def test_the_records_of_a_signal_are_found_again():
    workload = ops.conv1d((1, 4, 40), (8, 4, 3))
    autotune.tune(workload, target="llvm", trials=2)
    kernel = autotune.build(workload, target="llvm", require="tuned")
    assert kernel(*workload.make_inputs(np.random.default_rng(0))).shape == (1, 8, 38)


def test_a_transposed_convolution_multiplies_no_inserted_zeros():
    workload = ops.conv2d_transpose((1, 8, 16, 16), (8, 64, 3, 3), stride=2, padding=1)
    assert workload.flops == 2 * 8 * 16 * 16 * 64 * 9
    for target in ("llvm", "cuda -arch=sm_90"):
        template = templates_for(workload, Target(target))[0]
        assert template.checked_plan(template.default).flops <= 1.2 * workload.flops


@pytest.mark.parametrize(
    ("target", "name"), [("llvm", "attention.cpu"), ("llvm", "attention_thin.cpu"), (GPU, None)]
)
def test_a_query_with_every_key_masked_gives_zeros_and_a_nan_stays(target, name):
    workload = ops.attention((1, 2, 9, 8), *[(1, 2, 70, 8)] * 2, mask=(9, 70))
    query, key, value, mask = arrays = workload.make_inputs(np.random.default_rng(0))
    mask[3], mask[5, :66], query[0, 1, 7, 2] = -np.inf, -np.inf, np.nan
    expected = workload.reference(query, key, value, mask)
    assert not expected[:, :, 3].any() and np.isnan(expected).sum() == 8
    assert fault(workload, target, name, arrays=arrays) is None


@pytest.mark.parametrize("target", ["llvm", "cuda -arch=sm_90"])
def test_attention_needs_no_memory_for_its_scores(target):
    [template] = templates_for(ops.attention(*[(1, 8, 100_000, 64)] * 3), Target(target))
    assert not template.program(template.default).scratch


@pytest.mark.parametrize("target", ["llvm", GPU])
def test_an_offset_far_outside_samples_zero_and_a_nan_stays_in_its_pixel(target):
    workload = ops.deformable_conv2d((1, 3, 5, 7), (1, 2, 5, 7), (2, 3, 1, 1))
    data, offset, weight = arrays = workload.make_inputs(np.random.default_rng(0))
    offset[0, 0, 0] = offset[0, 1, 1] = [np.inf, -np.inf, 3e38, -3e38, 2**31, -(2**31), 7]
    offset[0, :, 2, :2] = [np.nan, 0], [0, np.nan]
    expected = workload.reference(data, offset, weight)
    assert not expected[:, :, :2].any() and np.isnan(expected).sum() == 4
    assert fault(workload, target, arrays=arrays) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workload", "name"),
    [
        (
            ops.deformable_conv2d(
                (2, 270, 7, 11), (2, 54, 7, 11), (70, 135, 3, 3), mask=True, padding=1, groups=2
            ),
            "deformable_conv2d.cpu",
        ),
        (ops.conv1d((2, 150, 401), (70, 150, 3), padding=(2, 1)), "conv1d_winograd.cpu"),
        (ops.conv1d((1, 70, 131), (20, 70, 11), padding=5), "conv1d_winograd.cpu"),
        (
            ops.conv1d((2, 401, 70), (7, 70, 20), padding=(9, 4), dilation=3, layout="NWC"),
            "conv1d_winograd.cpu",
        ),
        (
            ops.conv2d((2, 17, 19, 150), (3, 3, 150, 70), padding=12, dilation=12, layout="NHWC"),
            "conv2d_dilated.cpu",
        ),
        (
            ops.conv2d_transpose(
                (2, 3, 37, 150), (150, 37, 3, 5), stride=(2, 3), padding=1, layout="NHWC", bias=True
            ),
            "conv_transpose.cpu",
        ),
        (ops.conv3d((2, 80, 3, 13, 11), (40, 80, 3, 3, 3), padding=1), "conv3d_winograd.cpu"),
        (
            ops.conv3d(
                (1, 19, 2, 5, 131), (19, 1, 1, 3, 7), stride=2, padding=(0, 1, 40), groups=19
            ),
            "depthwise_conv_nd.cpu",
        ),
        (
            ops.conv2d_transpose(
                (1, 5, 31, 19), (19, 1, 2, 21), stride=3, groups=19, layout="NHWC"
            ),
            "depthwise_conv_nd.cpu",
        ),
    ],
)
def test_a_layer_of_several_slabs_and_blocks(workload, name):
    """Drawn shapes are too small for that."""
    target, _ = devices.require_device("llvm")
    [template] = templates_for(workload, target, name)
    config = template.project(template.default | {"depth": 128, "block": 8, "tasks": 16})
    assert fault(workload, target, name, config) is None


def test_a_correlation_peaks_at_the_shift_between_its_images():
    workload = ops.correlation((1, 64, 9, 9), max_displacement=2, padding=2)
    data, _ = workload.make_inputs(np.random.default_rng(0))
    volume = workload.reference(data, np.roll(data, (1, -2), (2, 3)))
    assert np.unravel_index(volume[0, :, 4, 4].argmax(), (5, 5)) == (2 + 1, 2 - 2)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ops.deformable_conv2d((1, 3, 8, 8), (1, 18, 8, 8), (4, 3, 3, 3)), "offset needs"),
        (lambda: ops.deformable_conv2d((1, 3, 8, 8), (1, 9, 6, 6), (4, 3, 3, 3)), "offset needs"),
        (lambda: ops.deformable_conv2d((1, 3, 8, 8), (1, 4, 8, 8), (4, 3, 1, 1)), "offset .* 2 gr"),
        (lambda: ops.correlation((1, 3, 8, 8), kernel_size=2), "kernel_size must be odd"),
        (lambda: ops.correlation((1, 3, 8, 8), padding=0), "max_displacement=4 .* no output"),
        (lambda: ops.correlation((1, 3, 8, 8), stride2=0), "stride2"),
        (lambda: ops.conv1d((1, 3, 8, 8), (4, 3, 3)), r"data needs the shape \(N, C, W\)"),
        (lambda: ops.conv1d((1, 3, 8), (4, 3, 3), padding=(1, 1, 1)), "padding takes 1 or 2"),
        (lambda: ops.conv3d((1, 3, 8, 8, 8), (4, 5, 3, 3, 3)), "data has 3 channels"),
        (lambda: ops.conv3d((1, 4, 8, 8, 8), (3, 2, 3, 3, 3), groups=2), "weight .* groups=2"),
        (lambda: ops.conv3d((1, 3, 2, 8, 8), (4, 3, 3, 3, 3)), "leaves no output"),
        (lambda: ops.conv3d((1, 3, 8, 8, 8), (4, 3, 3, 3, 3), layout="NHWC"), "layout"),
        (lambda: ops.conv2d_transpose((1, 3, 8, 8), (4, 3, 3, 3)), "data has 3 channels"),
        (lambda: ops.conv1d_transpose((1, 3, 8), (3, 3, 3), output_padding=1), "output_padding"),
        (lambda: ops.attention((1, 4, 8, 8), (1, 3, 8, 8), (1, 3, 8, 8)), "key .* heads"),
        (lambda: ops.attention((1, 4, 8, 8), (1, 4, 8, 8), (1, 4, 7, 8)), "value .* length"),
        (lambda: ops.attention(*[(1, 4, 8, 8)] * 3, mask=(3, 8)), "mask .* broadcast"),
        (lambda: ops.attention(*[(1, 4, 8, 8)] * 3, scale=np.inf), "scale"),
    ],
)
def test_what_is_impossible_is_refused_with_its_cause(make, cause):
    with pytest.raises(Error, match=cause):
        make()


def test_a_pixel_of_a_vector_and_a_bit_keeps_its_neighbour():
    assert fault(ops.conv3d((1, 9, 2, 3, 5), (4, 9, 1, 1, 3)), "llvm -vector_width=8") is None
