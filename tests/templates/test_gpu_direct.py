import json
from collections import Counter

import numpy as np
import pytest

from autotune import ops
from autotune.devices.nvrtc import compile_cuda
from autotune.target import Target
from autotune.templates import templates_for
from tests.support import GPU, fault, outside_data

DIRECT, DEPTHWISE = "conv2d_nchw.cuda", "depthwise_conv2d_nchw.cuda"
CHANNELS_LAST = "depthwise_conv2d_nhwc.gpu"
LAYER = ops.conv2d((1, 64, 56, 56), (64, 64, 3, 3), padding=1)
UNEVEN = {"stride": (2, 1), "padding": (1, 0, 2, 3), "dilation": (1, 2)}
FUSED = {"bias": True, "activation": "relu"}


def template(workload, name, target="cuda"):
    return templates_for(workload, Target(target), name)[0]


def depthwise(channels, size, taps=3, multiplier=1, **options):
    weight = (channels * multiplier, 1, taps, taps)
    return ops.conv2d((1, channels, size, size), weight, groups=channels, **options)


@pytest.mark.parametrize(
    ("workload", "size"),
    [
        (ops.conv2d((1, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3), 79_027_200),
        (LAYER, 90_316_800),
        (ops.conv2d((1, 512, 7, 7), (512, 512, 3, 3), padding=1), 844_800),
    ],
)
def test_the_direct_space_has_autotvms_size(workload, size):
    assert template(workload, DIRECT).space.size == size


@pytest.mark.parametrize(
    ("kind", "values"), [("cuda", [0, 1]), ("nvptx", [1]), ("rocm", [1]), ("opencl", [0, 1])]
)
def test_unroll_explicit_follows_the_kind(kind, values):
    for each in (template(LAYER, DIRECT, kind), template(depthwise(8, 14), DEPTHWISE, kind)):
        assert each.space.knobs["unroll_explicit"].values == values
        assert each.facts()["unroll_explicit"] == values


def test_splits_mean_blocks_virtual_threads_threads_and_inner():
    direct = template(ops.conv2d((3, 64, 56, 56), (64, 64, 3, 3), padding=1), DIRECT)
    tiles = {"tile_f": [2, 2, 8, 2], "tile_y": [14, 1, 2, 2], "tile_x": [4, 2, 7, 1]}
    stage = {"tile_rc": [16, 4], "tile_ry": [3, 1], "tile_rx": [1, 3]}
    [launch] = direct.checked_plan(direct.default | tiles | stage).launches
    assert (launch.grid, launch.block) == ((4, 14, 3 * 2), (7, 2, 8))
    assert launch.shared_bytes == 4 * (4 * 4 * 16 + 32 * 4 * 3)


def test_every_setting_of_the_unroll_knobs_gives_other_source():
    direct = template(LAYER, DIRECT)
    config = direct.default | {"tile_f": [2, 1, 8, 4], "tile_y": [28, 1, 1, 2], "tile_rc": [4, 16]}
    sources = {
        direct.program(config | {"auto_unroll_max_step": steps, "unroll_explicit": explicit}).source
        for steps in (0, 512, 1500)
        for explicit in (0, 1)
    }
    assert len(sources) == 6


@pytest.mark.parametrize(
    ("steps", "explicit"), [(0, 0), pytest.param(512, 1, marks=pytest.mark.slow)]
)
def test_direct_with_every_factor_in_play(steps, explicit):
    workload = ops.conv2d((2, 4, 32, 19), (16, 4, 4, 4), **UNEVEN, **FUSED)
    config = {name: [2, 2, 2, 2] for name in ("tile_f", "tile_y", "tile_x")}
    config |= {name: [2, 2] for name in ("tile_rc", "tile_ry", "tile_rx")}
    config |= {"auto_unroll_max_step": steps, "unroll_explicit": explicit}
    assert fault(workload, GPU, DIRECT, config) is None


def test_a_depthwise_tile_may_straddle_the_filters_of_a_channel():
    workload = depthwise(4, 6, multiplier=3, dtype="float16", **UNEVEN, **FUSED)
    config = template(workload, DEPTHWISE, GPU).default | {"tile_f": [3, 2, 2, 1]}
    assert fault(workload, GPU, DEPTHWISE, config) is None


@pytest.mark.parametrize(("multiplier", "dtype"), [(1, "float16"), (3, "float32")])
def test_channels_last_with_a_strip_past_the_edge(multiplier, dtype):
    shapes = (2, 5, 8, 8), (2, 3, 1, 8 * multiplier)
    workload = ops.conv2d(*shapes, groups=8, layout="NHWC", dtype=dtype, **UNEVEN, **FUSED)
    config = template(workload, CHANNELS_LAST, GPU).default | {"pixels": 4}
    assert fault(workload, GPU, CHANNELS_LAST, config) is None


def test_a_nan_passes_relu_and_does_not_leak_into_the_padding():
    workload = ops.conv2d((1, 2, 6, 6), (2, 2, 3, 3), padding=1, **FUSED)
    arrays = workload.make_inputs(np.random.default_rng(0))
    arrays[0][0, 0, 0, 0] = np.nan
    assert fault(workload, GPU, DIRECT, arrays=arrays) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workload", "name"),
    [
        (ops.conv2d((70_000, 1, 2, 2), (2, 1, 2, 2)), DIRECT),  # more blocks than z allows
        (depthwise(2, 72, taps=70), DEPTHWISE),  # a filter larger than shared memory
        (depthwise(2, 300, dilation=100, stride=7), DEPTHWISE),  # and a window
    ],
)
def test_shapes_beyond_autotvms_reach(workload, name):
    small = "opencl -device=gpu -max_num_threads=64 -max_shared_memory_per_block=16384"
    assert fault(workload, small, name) is None


def test_autotvms_own_records_are_valid_as_they_stand():
    outcomes = Counter()
    for line in outside_data("tophub/cuda_v0.10.log").read_text().splitlines():
        if f'"{DIRECT}"' not in line and f'"{DEPTHWISE}"' not in line:
            continue
        record = json.loads(line)
        _, name, (data, weight, stride, padding, *_), _ = record["input"]
        groups = data[1][1] if name == DEPTHWISE else 1
        workload = ops.conv2d(data[1], weight[1], stride=stride, padding=padding, groups=groups)
        each = template(workload, name)
        wanted = {knob: value for knob, _, value in record["config"]["entity"]}
        outcomes["moved" if each.space.distance(each.project(wanted), wanted) else "kept"] += 1
    assert outcomes == {"kept": 684, "moved": 13}  # these have more taps than their filters


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("workload", "name"),
    [
        (LAYER, DIRECT),
        (ops.conv2d((1, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3), DIRECT),
        (ops.conv2d((1, 128, 28, 28), (128, 128, 3, 3), padding=1), DIRECT),
        (ops.conv2d((32, 256, 14, 14), (256, 256, 3, 3), padding=1), DIRECT),
        (depthwise(64, 112, stride=2, padding=1), DEPTHWISE),
        (ops.conv2d((8, 56, 56, 128), (3, 3, 1, 128), groups=128, layout="NHWC"), CHANNELS_LAST),
    ],
)
def test_defaults_stay_in_registers(workload, name, capability):
    each = template(workload, name, "cuda -compute_units=132")
    program = each.program(each.default)
    [kernel] = compile_cuda(program.source, capability).kernels.values()
    assert (kernel.stack_bytes, kernel.shared_bytes) == (0, program.launches[0].shared_bytes)
