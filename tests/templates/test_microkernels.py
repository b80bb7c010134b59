"""Each row of the table of micro-kernels: its results here, and its code for its processors."""

import re

import pytest

from autotune import Target, devices, ops
from autotune.devices import host
from autotune.ops.epilogue import Fusable
from autotune.templates import render, templates_for
from autotune.templates.cpu import microkernels
from autotune.templates.cpu.microkernels import MICROKERNELS, Microkernel, Tile
from tests.support import assembly, fault

X86, AARCH64 = "llvm -mtriple=x86_64-linux-gnu", "llvm -mtriple=aarch64-linux-gnu"
# A target that selects the row, and that any processor can run by the row's portable C.
PORTABLE = {
    "fma": "llvm",
    "neon_int8": "llvm -vnni=0 -dotprod=0 -vector_width=4 -vector_registers=32",
    "sdot": "llvm -vnni=0 -dotprod=1 -emulate=1 -vector_width=4 -vector_registers=32",
    "vpmaddwd": "llvm -vnni=0 -amx=0 -vector_registers=16",
    "vnni": "llvm -vnni=1 -vector_width=4",
}
# The row, a processor, the default tile there, and the instruction that must do the multiplying.
INSTRUCTIONS = [
    ("fma", f"{X86} -mcpu=haswell", Tile(6, 2), r"vfmadd.*ymm"),
    ("fma", f"{X86} -mcpu=skylake-avx512", Tile(6, 4), r"vfmadd.*zmm"),
    ("fma", f"{AARCH64} -mcpu=neoverse-v1", Tile(6, 4), r"fmla\s+v\d+\.4s"),
    ("neon_int8", f"{AARCH64} -mcpu=cortex-a72", Tile(6, 4), r"sadalp\s+v\d+\.4s"),
    ("sdot", f"{AARCH64} -mcpu=neoverse-n1", Tile(6, 4), r"sdot\s+v\d+\.4s"),
    ("vpmaddwd", f"{X86} -mcpu=haswell", Tile(6, 2), r"vpmaddwd.*ymm"),
    ("vpmaddwd", f"{X86} -mcpu=skylake-avx512", Tile(6, 4), r"vpmaddwd.*zmm"),
    ("vnni", f"{X86} -mcpu=cascadelake", Tile(6, 4), r"vpdpbusd.*zmm"),
    ("vnni", f"{X86} -mcpu=alderlake", Tile(6, 2), r"\{vex\}\s+vpdpbusd.*ymm"),
]
ROWS = {row.name: row for row in MICROKERNELS}


def test_every_row_is_tested():
    assert ROWS.keys() == PORTABLE.keys() == {name for name, *_ in INSTRUCTIONS}


@pytest.mark.parametrize("name", ROWS)
def test_a_row_is_right_with_groups_padding_and_tails(name):
    options = {"groups": 2, "padding": 1, "bias": True, "dtype": ROWS[name].a}
    workload = ops.conv2d((1, 14, 5, 7), (74, 7, 3, 3), **options)
    target, _ = devices.require_device(PORTABLE[name])
    assert templates_for(workload, target)[0].microkernel is ROWS[name]
    assert fault(workload, PORTABLE[name]) is None


# A bfloat16 is the upper half of a float32, so shifting and masking widen the two in a word.
BFLOAT16 = Microkernel(
    "made_up",
    *("bfloat16", "bfloat16", "float32"),
    k_pack=2,
    scratch=3,
    instructions={
        "1": "const uints x = __builtin_astype(a, uints), y = __builtin_astype(b, uints);"
        " *acc += __builtin_astype(x << 16, words) * __builtin_astype(y << 16, words)"
        " + __builtin_astype(x >> 16 << 16, words) * __builtin_astype(y >> 16 << 16, words);"
    },
)


@pytest.mark.parametrize(
    ("operator", "shapes", "options"),
    [
        (ops.conv2d, [(1, 7, 5, 19), (21, 7, 3, 3)], {"padding": 1, "stride": 2}),
        (ops.dense, [(3, 75), (21, 75)], {}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (ops.conv2d, [(1, 9, 14, 7), (3, 3, 7, 21)], {"padding": 1, "layout": "NHWC"}),
                (ops.conv2d, [(1, 7, 9, 14), (21, 7, 1, 1)], {"stride": 3}),
                (ops.conv2d, [(1, 7, 9, 14), (21, 7, 1, 1)], {}),
                (ops.conv3d, [(1, 5, 3, 4, 5), (9, 5, 3, 3, 3)], {"padding": 1}),
                (ops.conv2d_transpose, [(1, 5, 4, 5), (5, 9, 3, 3)], {"stride": 2}),
                (ops.batch_matmul, [(2, 5, 75), (2, 21, 75)], {}),
            ]
        ),
    ],
)
def test_a_new_type_needs_only_its_row_and_its_c_type(operator, shapes, options, monkeypatch):
    monkeypatch.setattr(microkernels, "MICROKERNELS", (*MICROKERNELS, BFLOAT16))
    monkeypatch.setitem(render.C_TYPES, "bfloat16", "ushort")
    # The accumulators are stored as they are, since rounding them is the epilogue's job.
    monkeypatch.setattr(Fusable, "stored", lambda self, dtype: "float32")
    workload = operator(*shapes, **options, dtype="bfloat16")
    for template in templates_for(workload, devices.require_device("llvm")[0]):
        assert fault(workload, "llvm", template.name) is None


@pytest.mark.slow
@pytest.mark.parametrize(("name", "target", "tile", "instruction"), INSTRUCTIONS, ids=str)
def test_the_accumulators_stay_in_registers(name, target, tile, instruction):
    target = Target(target)
    template = templates_for(ops.dense((60, 512), (64, 512), dtype=ROWS[name].a), target)[0]
    assert (template.microkernel.name, template.tile(template.default)) == (name, tile)
    code = assembly(template)
    blocks = re.split(r"\n\.LBB|\n\t(?:j|b\.|cbn?z)", code)
    loop = max(blocks, key=lambda block: len(re.findall(instruction, block)))
    assert len(re.findall(instruction, loop)) >= tile.mr * tile.nr_vectors
    assert not re.search(r"mm.*%r[sb]p\)|\sq\d+.*\[(sp|x29)", loop)


@pytest.mark.parametrize(
    ("target", "registers"),
    [
        ("llvm -mcpu=x86-64", 16),
        ("llvm -mcpu=znver3", 16),
        ("llvm -mcpu=znver4", 32),
        ("llvm -mcpu=neoverse-v1", 32),
        (AARCH64, 32),
        ("llvm -mtriple=armv7l-linux-gnueabihf -mcpu=cortex-a53", 16),
        ("opencl -device=cpu -vector_width=4 -vector_registers=32", 32),
    ],
)
def test_the_number_of_vector_registers(target, registers):
    assert Target(target).vector_registers == registers


def test_an_aarch64_host_reports_its_registers(monkeypatch):
    monkeypatch.setattr(host.platform, "machine", lambda: "aarch64")
    assert host.vector_options(4) == {"vector_registers": 32}
