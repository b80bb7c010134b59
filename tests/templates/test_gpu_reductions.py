import re

import numpy as np
import pytest

from autotune import ops
from autotune.devices.nvrtc import compile_cuda
from autotune.target import Target
from autotune.templates import templates_for
from tests.support import GPU, fault

# Rows of 1100 values end inside a step and inside a split.
ONE_BLOCK = {"threads": 64, "lanes": 16, "vector": 4, "loads": 2, "splits": 1}
SPLIT = ONE_BLOCK | {"splits": 4}
IN_REGISTERS = ONE_BLOCK | {"lanes": 64, "loads": 8}
LOWEST, HIGHEST = np.iinfo(np.int32).min, np.iinfo(np.int32).max


def template(workload, target):
    return templates_for(workload, Target(target))[0]


def default_program(workload, target):
    chosen = template(workload, target)
    return chosen.program(chosen.default)


def rows_fault(make_workload, rows, config, axis=1, **options):
    """Run on `rows`, laid along that axis."""
    data = np.ascontiguousarray(rows if axis else rows.T)
    workload = make_workload(data.shape, axis=axis, dtype=str(data.dtype), **options)
    return fault(workload, GPU, config=config, arrays=[data])


@pytest.mark.parametrize(
    ("target", "block"),
    [
        ("cuda", (32, 32)),
        ("nvptx", (32, 32)),
        ("nvptx -max_num_threads=512", (32, 16)),
        ("rocm", (32, 8)),
        ("rocm -max_num_threads=1024", (32, 32)),
        ("opencl", (16, 16)),
        ("opencl -max_num_threads=1024", (16, 16)),
    ],
)
def test_the_default_block_of_a_partial_reduction_follows_the_kind(target, block):
    for shape, axis in [((4096, 4096), 0), ((4096, 4096), 1), ((3, 5), 1), ((2, 10**7), 1)]:
        for op in ("sum", "argmax"):
            chosen = template(ops.reduce(shape, op=op, axis=axis), target)
            assert chosen.checked_plan(chosen.default).launches[0].block == (*block, 1)
            assert chosen.facts()["default_threads"] == list(block)


@pytest.mark.parametrize(
    ("target", "dtype", "warp_width", "shuffles"),
    [
        ("cuda", "float32", 32, 5),
        ("cuda", "float16", 32, 5),
        ("cuda -thread_warp_size=64", "float32", 64, 5),
        ("nvptx", "float32", 32, 5),
        ("nvptx", "float16", 32, 0),
        ("rocm", "float32", 64, 6),
        ("rocm", "float16", 64, 0),
        ("opencl -thread_warp_size=16", "float32", 16, 0),
    ],
)
def test_softmax_shuffles_where_the_kind_can(target, dtype, warp_width, shuffles):
    chosen = template(ops.softmax((64, 1024), dtype=dtype), target)
    assert chosen.facts()["combines_by"] == ("warp shuffles" if shuffles else "local memory")
    assert chosen.facts()["warp_width"] == warp_width
    kernel = chosen.program(chosen.default).source.partition(" softmax(")[2]
    rounds = re.findall(r"EACH\(i, (\d)\) {[^;]*SHUFFLE_XOR", kernel)
    assert rounds == ([str(shuffles)] * 2 if shuffles else [])


@pytest.mark.parametrize(
    ("config", "axis", "log"),
    [(IN_REGISTERS, 1, False), (ONE_BLOCK, 1, True), (SPLIT, 1, False), (SPLIT, 0, True)],
)
def test_softmax_of_large_masked_and_undefined_rows(config, axis, log):
    rows = np.random.default_rng(0).standard_normal((8, 1100), np.float32)
    rows[0] += 1e4
    rows[1] -= 1e4
    rows[2, :1090] = -np.inf
    rows[3, 1:] = -np.inf
    rows[4] = -np.inf
    rows[5, 700] = np.inf
    rows[6, 0] = np.nan
    rows[7] = np.finfo(np.float32).min
    assert rows_fault(ops.softmax, rows, config, axis, log=log) is None


@pytest.mark.parametrize(
    ("op", "axis", "config"),
    [("argmax", 1, SPLIT), ("argmin", 0, ONE_BLOCK), ("max", 0, SPLIT), ("min", 1, ONE_BLOCK)],
)
def test_nan_ties_and_infinities_as_in_numpy(op, axis, config):
    rows = np.random.default_rng(0).integers(-50, 50, (8, 1100)).astype(np.float32)
    rows[1, [333, 334, 900]] = np.nan
    rows[2, [5, 6, 1099]] = np.inf, -np.inf, np.nan
    rows[3], rows[4], rows[5] = -np.inf, np.inf, np.nan
    rows[6], rows[6, ::2] = 0.0, -0.0
    rows[7] = 1 + np.abs(rows[7]) if op.endswith("min") else -1 - np.abs(rows[7])
    assert rows_fault(ops.reduce, rows, config, axis, op=op) is None


@pytest.mark.slow
@pytest.mark.parametrize("op", ["sum", "prod", "mean", "argmax", "min"])
def test_integers_at_the_ends_of_their_range(op):
    rows = np.random.default_rng(0).integers(LOWEST, HIGHEST, (3, 1100), np.int32) | 1
    rows[0], rows[1] = LOWEST, HIGHEST
    assert rows_fault(ops.reduce, rows, SPLIT, op=op) is None


@pytest.mark.parametrize("vector", [2, 8])
def test_float16_in_vectors_of_every_width(vector):
    workload = ops.softmax((32, 8), axis=0, dtype="float16")
    assert fault(workload, GPU, config=ONE_BLOCK | {"vector": vector}) is None


@pytest.mark.slow
@pytest.mark.parametrize("axis", [(0, 2), (1, 3)])
def test_an_index_counts_through_axes_that_lie_apart(axis):
    assert fault(ops.reduce((5, 7, 3, 8), op="argmax", axis=axis), GPU) is None


@pytest.mark.parametrize(
    "shape", [(1, 1), (1, 1_999_999_999), (666_666_666, 3), (10**9, 2), (44_721, 44_721)]
)
def test_the_largest_shapes_have_defaults_on_the_smallest_device(shape):
    for axis in (0, 1):
        for workload in (ops.softmax(shape, axis=axis), ops.reduce(shape, op="argmax", axis=axis)):
            chosen = template(workload, "opencl -max_num_threads=64")
            assert chosen.checked_plan(chosen.default).launches[0].threads <= 64


def test_a_row_that_fits_is_read_once_and_a_lone_result_is_shared_out():
    chosen = template(ops.softmax((64, 32000)), "cuda")
    assert chosen.checked_plan(chosen.default).traffic == chosen.workload.bytes
    first, second = default_program(ops.reduce((4096, 4096)), "cuda -compute_units=132").launches
    assert (first.blocks >= 132, second.blocks) == (True, 1)


def test_no_config_adds_up_a_long_row_in_one_thread():
    chosen = template(ops.reduce((10**8,)), "cuda")
    assert not chosen.is_valid(chosen.default | {"splits": 1})


@pytest.mark.slow
def test_a_sum_of_100_million_floats_stays_accurate():
    # Equal values are the worst case, since every rounding errs the same way.
    workload = ops.reduce((10**8,))
    longest_steps = {"threads": 256, "lanes": 256, "vector": 1, "loads": 1, "splits": 512}
    for config in (None, longest_steps):
        assert fault(workload, GPU, config=config, arrays=[np.full(10**8, 0.1, "f")]) is None


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    "workload",
    [
        *(ops.softmax(shape) for shape in [(1024, 1024), (1536, 128), (64, 32000), (16384, 4096)]),
        ops.softmax((1024, 1024), axis=0),
        ops.softmax((16384, 4096), dtype="float16"),
        *(ops.reduce((4096, 4096), axis=axis) for axis in (0, 1, None)),
        *(ops.reduce((4096, 4096), op=op, axis=1) for op in ("max", "argmax")),
        *(ops.reduce((16384, 16384), axis=axis) for axis in (0, 1)),
    ],
    ids=repr,
)
def test_defaults_load_16_bytes_at_a_time_and_stay_in_registers(workload, capability):
    program = default_program(workload, "cuda -compute_units=132")
    compiled = compile_cuda(program.source, capability)
    assert re.search(r"ld\.global\.nc\.v4\.[fub]32", compiled.ptx)
    for launch in program.launches:
        kernel = compiled.kernels[launch.kernel]
        assert (kernel.stack_bytes, kernel.shared_bytes) == (0, launch.shared_bytes)
