"""What the GEMV of a quantized weight compiles to. The drawn tests check its results."""

import re
import subprocess

import pytest

from autotune import Target, devices
from autotune.devices.llvm import clang, unit
from autotune.ops.quantized_dense import quantized_dense
from autotune.templates import templates_for
from tests.support import require


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize(
    ("processor", "conversion", "multiply_add"),
    [
        ("-mtriple=x86_64-linux-gnu -mcpu=haswell", "vcvtu?dq2ps.*ymm", "vfmadd.*ymm"),
        ("-mtriple=x86_64-linux-gnu -mcpu=skylake-avx512", "vcvtu?dq2ps.*zmm", "vfmadd.*zmm"),
        ("-mtriple=aarch64-linux-gnu -mcpu=neoverse-v1", r"[su]cvtf.*\.4s", r"fmla.*\.4s"),
    ],
)
def test_each_level_is_widened_once_in_registers(processor, conversion, multiply_add, rows):
    require(devices.discover("llvm")[0], "clang")
    target = Target(f"llvm {processor}")
    workload = quantized_dense((rows, 512), (512, 512), (4, 32, "in_scale"))
    template = templates_for(workload, target)[0]
    program = template.program(template.default)
    options = *unit.OPTIONS, *clang.processor_options(target), "-S", "-o", "-", "-"
    source = unit.translation_unit(program.source, program.launches)
    code = subprocess.check_output([*clang.find().command, *options], input=source, text=True)
    blocks = re.split(r"\n\.LBB|\n\t(?:j|b\.|cbn?z)", code)
    loop = max(blocks, key=lambda block: len(re.findall(conversion, block)))
    levels = 8 * template.default["streams"] * 16 // target.vector_width
    counts = [len(re.findall(each, loop)) for each in (conversion, multiply_add)]
    assert counts == [levels, rows * levels]
    assert not re.search(r"vmov\w+\s+%[yz]mm\d+, \S*\(%r[sb]p\)|\sst[rp]\s+q", loop)
