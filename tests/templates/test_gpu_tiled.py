import json

import numpy as np
import pytest

from autotune import ops
from autotune.target import Target
from autotune.templates import templates_for
from autotune.templates.gpu.gemm import TiledGemm
from autotune.templates.winograd_matrices import transforms
from tests import cuda_standin
from tests.support import GPU, fault, outside_data

TILED, THIN, IMPLICIT = "dense_tiled.gpu", "dense_thin.gpu", "conv2d_implicit.gpu"
WINOGRAD, AUTOTVM = "conv2d_winograd.gpu", "conv2d_nchw_winograd.cuda"
MMA, CONV_MMA, NCHW_MMA = "dense_mma.cuda", "conv2d_nhwc_mma.cuda", "conv2d_nchw_mma.cuda"
H100 = "cuda -arch=sm_90 -compute_units=132"
FUSED = {"bias": True, "activation": "relu"}
UNEVEN = {"stride": (2, 1), "padding": (1, 0, 2, 3), "dilation": (1, 2), "groups": 2}
HALF_NHWC = {"layout": "NHWC", "dtype": "float16"}
slow = pytest.mark.slow


def template(workload, name=None, target=H100):
    return templates_for(workload, Target(target), name)[0]


def dense(rows, depth, columns, **options):
    return ops.dense((rows, depth), (columns, depth), **options)


def layer(batch, channels, size, filters, taps=3, **options):
    shapes = (batch, channels, size, size), (filters, channels, taps, taps)
    return ops.conv2d(*shapes, padding=taps // 2, **options)


def volume(taps, channels=8, **options):
    shapes = (1, channels, *(n + 1 for n in taps)), (4, channels, *taps)
    return ops.conv3d(*shapes, stride=(2, 1, 2), padding=(1, 0, 2, 0, 1, 1), **options)


def tiles(*values):
    names = "threads_y", "threads_x", "work_y", "work_x", "tile_k", "split_k"
    return dict(zip(names, values, strict=True))


@pytest.mark.parametrize(
    ("workload", "name", "config"),
    [
        (dense(70, 100, 132, **FUSED), TILED, tiles(4, 16, 8, 8, 8, 3)),
        (dense(33, 67, 35, dtype="float16", **FUSED), TILED, tiles(8, 4, 2, 4, 16, 1)),
        (dense(9, 68, 12, dtype="bfloat16", **FUSED), TILED, tiles(4, 8, 2, 2, 16, 1)),
        (ops.batch_matmul((3, 9, 64), (3, 17, 64)), "batch_matmul_tiled.gpu", None),
        (dense(3, 4100, 7, **FUSED), THIN, {"split_k": 2}),
        (ops.batch_matmul((2, 37, 45), (2, 2, 45)), "batch_matmul_thin.gpu", None),
        (ops.conv2d((2, 32, 9, 6), (24, 16, 2, 3), **UNEVEN, **FUSED), IMPLICIT, {"split_k": 2}),
        (ops.conv2d((2, 9, 6, 24), (2, 3, 12, 10), **UNEVEN, **HALF_NHWC, **FUSED), IMPLICIT, None),
        (layer(3, 5, 6, 7, taps=1), IMPLICIT, tiles(4, 8, 2, 4, 8, 1)),  # wide loads of pixels
        (volume((2, 3, 2), **FUSED), "conv3d_implicit.gpu", {"split_k": 2}),  # a table of taps
        (volume((1, 2, 16)), "conv3d_implicit.gpu", {"tile_k": 8}),  # too wide for its masks
        (volume((9, 8, 1), channels=1), "conv3d_implicit.gpu", None),  # too many bits for them
        (layer(3, 70, 13, 6, **FUSED), WINOGRAD, {"split_k": 2}),
        pytest.param(layer(1, 3, 7, 5, taps=5), WINOGRAD, None, marks=slow),
    ],
)
def test_tails_splits_and_epilogues(workload, name, config):
    config = template(workload, name, GPU).default | (config or {})
    assert fault(workload, GPU, name, config) is None


def test_autotvms_winograd_with_every_factor_in_play_and_one_stage():
    workload = ops.conv2d((2, 128, 8, 22), (24, 128, 3, 3), padding=(1, 2), **FUSED)
    config = {"tile_b": [36, 1, 1, 1], "tile_y": [1, 2, 6, 2], "tile_x": [2, 2, 3, 2]}
    config |= {"tile_rc": [2, 64], "auto_unroll_max_step": 128, "unroll_explicit": 1}
    small = "opencl -device=gpu -max_shared_memory_per_block=16384"
    product = template(workload, AUTOTVM, small).checked_plan(config).launches[1]
    assert (product.blocks, product.threads, product.shared_bytes) == (72, 18, 4 * 64 * (24 + 12))
    assert fault(workload, small, AUTOTVM, config) is None


def test_a_nan_passes_relu_and_stays_in_its_row():
    workload = dense(70, 100, 132, **FUSED)
    arrays = workload.make_inputs(np.random.default_rng(0))
    arrays[0][[0, 69], [0, 99]] = np.nan
    assert fault(workload, GPU, TILED, tiles(4, 16, 8, 8, 8, 3), arrays) is None


@pytest.mark.parametrize("m", [2, 4])
@pytest.mark.parametrize("taps", [3, 4, 5])
def test_winograds_matrices_correlate(m, taps):
    data, weight, out = map(np.array, transforms(m, taps))
    random = np.random.default_rng(0)
    signal, kernel = random.random(m + taps - 1), random.random(taps)
    assert out @ (weight @ kernel * (data @ signal)) == pytest.approx(np.correlate(signal, kernel))


def test_autotvms_winograd_records_are_valid_as_they_stand():
    lines = outside_data("tophub/cuda_v0.10.log").read_text().splitlines()
    records = [json.loads(line) for line in lines if AUTOTVM in line]
    assert len(records) == 95
    for record in records:
        data, weight, _, padding, *_ = record["input"][2]
        each = template(ops.conv2d(data[1], weight[1], padding=padding), AUTOTVM, "cuda")
        config = each.project({knob: value for knob, _, value in record["config"]["entity"]})
        assert each.space.index(config) == record["config"]["index"]


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        *[(f"cuda -arch=sm_{each}", True) for each in (75, 80, 90, 120)],
        *[(each, False) for each in ("cuda", "cuda -arch=sm_61", "cuda -arch=sm_70")],
        *[(each, False) for each in ("nvptx -mcpu=sm_90", "rocm", GPU)],
    ],
)
def test_tensor_cores_are_for_float16_on_cuda(target, expected):
    halves = [
        dense(64, 64, 64, dtype="float16"),
        ops.batch_matmul((2, 64, 64), (2, 64, 64), dtype="float16"),
        ops.conv2d((1, 8, 8, 16), (3, 3, 16, 16), **HALF_NHWC),
    ]
    for workload in halves:
        assert template(workload, target=target).facts()["tensor_cores"] is expected
    singles = templates_for(dense(64, 64, 64), Target(target))
    assert not any(each.facts()["tensor_cores"] for each in singles)


@pytest.mark.parametrize(
    ("workload", "name"),
    [
        (dense(1, 4096, 4096, dtype="float16"), THIN),
        (dense(4096, 4096, 8), THIN),
        (dense(32, 4096, 4096), TILED),
        (layer(1, 64, 56, 64), IMPLICIT),
        (layer(1, 64, 56, 64, dtype="bfloat16"), NCHW_MMA),
        (dense(64, 64, 64, precision="tf32"), MMA),
        (layer(1, 64, 56, 64, precision="bfloat16"), NCHW_MMA),
        (ops.conv2d((1, 64, 56, 56), (64, 16, 3, 3), groups=4), IMPLICIT),
    ],
)
def test_the_untuned_choice(workload, name):
    assert template(workload).name == name


@pytest.mark.parametrize(
    ("workload", "name"),
    [(layer(1, 512, 7, 512), IMPLICIT), (dense(128, 3072, 768), TILED), (dense(1, 2**22, 1), THIN)],
)
def test_a_default_fills_the_device_though_outputs_are_few(workload, name):
    each = template(workload, name)
    assert each.checked_plan(each.default).launches[0].blocks >= 128


@pytest.mark.parametrize(
    "workload",
    [
        *[dense(*sizes) for sizes in [(1, 1, 1), (5, 3, 1), (7, 10007, 3), (1, 2, 10**9)]],
        dense(44000, 44000, 44000, dtype="float16"),
        ops.batch_matmul((100_000, 2, 3), (100_000, 5, 3), dtype="float16"),
        *[layer(*sizes) for sizes in [(1, 1, 1, 1), (1, 1009, 53, 1013), (70_000, 2, 8, 2)]],
    ],
)
def test_defaults_fit_a_small_device(workload):
    small = Target("cuda -arch=sm_80 -max_num_threads=64 -max_shared_memory_per_block=16384")
    tiled = [each for each in templates_for(workload, small) if isinstance(each, TiledGemm)]
    assert tiled and all(each.is_valid(each.default) for each in tiled)


@pytest.mark.parametrize(
    ("architecture", "rounded"),
    [(90, ["tf32", "tf32", "tf32", None]), (75, [None, "float16", None, None]), (70, [None] * 4)],
)
def test_a_precision_gives_float32_the_tensor_cores_that_are_as_good(architecture, rounded):
    target = Target(f"cuda -arch=sm_{architecture}")
    allowed = [dense(64, 64, 64, precision=p) for p in ("tf32", "float16", "bfloat16", "bf16x3")]
    assert [templates_for(each, target)[0].precision for each in allowed] == rounded


@pytest.mark.parametrize("capability", [(9, 0), pytest.param((7, 5), marks=slow)])
def test_tensor_cores_on_the_stand_in(capability):
    wide = {"warps_y": 2, "warps_x": 1, "work_y": 16, "work_x": 32}
    cases = [
        (dense(37, 200, 36, dtype="float16", **FUSED), MMA, (32, 3, 1)),
        (dense(19, 133, 21, dtype="float16"), MMA, (64, 2, 2)),
        (ops.conv2d((1, 9, 4, 48), (2, 3, 24, 40), **UNEVEN, **HALF_NHWC), CONV_MMA, (32, 4, 2)),
        (dense(21, 77, 36, precision="float16", **FUSED), MMA, (16, 2, 1)),
    ]
    if capability >= (8, 0):
        brain = ops.conv2d((2, 22, 5, 4), (40, 11, 2, 3), **UNEVEN, **FUSED, dtype="bfloat16")
        shapes = (1, 3, 4, 3, 8), (2, 3, 2, 8, 24)
        video = ops.conv3d(*shapes, padding=1, layout="NDHWC", dtype="float16")
        cases += [
            (brain, NCHW_MMA, (64, 4, 1)),
            (video, "conv3d_ndhwc_mma.cuda", (32, 3, 1)),
            (dense(20, 72, 36, precision="tf32"), MMA, (16, 2, 1)),
        ]
    script = [
        "from autotune import ops",
        "from tests.cuda_standin import driver",
        "from tests.support import fault",
        f"driver.gpu.capability = {capability}",
    ]
    for workload, name, values in cases:
        config = wide | dict(zip(("tile_k", "stages", "split_k"), values, strict=True))
        script.append(f"print(fault({workload}, 'cuda', {name!r}, {config}))")
    result = cuda_standin.python("-c", "\n".join(script))
    assert result.stdout.splitlines() == ["None"] * len(cases), result.stderr
