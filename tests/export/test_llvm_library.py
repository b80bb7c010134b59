import platform
import re

import pytest
from onnx import parser, save

from autotune import devices, ops
from autotune.export import export
from tests.export import networks
from tests.export.projects import build, check_sample, clang_option, run, succeeds

pytestmark = pytest.mark.slow

WORKLOADS = [
    ops.conv2d((1, 5, 9, 9), (7, 5, 3, 3), padding=1, bias=True, activation="relu"),
    ops.dense((3, 5), (4, 5), bias=True),
    ops.dense((7, 5), (4, 5), bias=True, dtype="int8"),
    ops.batch_matmul((2, 3, 5), (2, 4, 5)),
    ops.conv1d((1, 5, 9), (7, 5, 2)),
    ops.conv3d_transpose((1, 2, 2, 3, 4), (2, 3, 2, 2, 2), stride=2),
    ops.deformable_conv2d((1, 3, 4, 5), (1, 8, 3, 4), (2, 3, 2, 2), mask=True, bias=True),
    ops.correlation((1, 3, 4, 5), max_displacement=1, padding=1),
    ops.attention(*[(1, 2, 5, 8)] * 3, causal=True),
    ops.softmax((3, 10)),
    ops.reduce((4, 6), op="argmax", axis=1),
]
# No weights, no arena, a scalar, and an input that nothing reads.
BARE = """
<ir_version: 9, opset_import: ["": 18]>
bare (float x, float[2] unused) => (float y) { y = Tanh(x) }
"""


def test_every_operator_in_one_library_matches_numpy(tmp_path):
    manifest = export(WORKLOADS, tmp_path, "llvm")
    check_sample(build(tmp_path, clang_option()) / "sample", manifest, WORKLOADS, tmp_path)


def test_a_shared_library_needs_little_and_refuses_a_lesser_processor(cli, tmp_path):
    path, project = tmp_path / "bare.onnx", tmp_path / "a library"
    save(parser.parse_model(BARE), path)
    assert cli("compile", path, "--target", "llvm", "--out", project)[0] == 0
    built = build(project, clang_option(), "-DBUILD_SHARED_LIBS=ON")
    needed = re.findall(
        r"NEEDED.*\[([a-z]+)", succeeds("readelf", "-d", built / "libtuned_model.so")
    )
    assert {"libc", "libgomp"} <= set(needed) <= {"libc", "libm", "libgomp", "ld"}

    inputs = networks.write_inputs(project, tmp_path)
    moved = (built / "sample").rename(tmp_path / "sample")  # the weights are beside the library
    succeeds(moved, tmp_path, "--trace")
    assert networks.check_layers(path, project, inputs, tmp_path) == ["y"]

    if platform.machine() == "x86_64":  # no processor since Bulldozer has all its instructions
        assert cli("compile", path, "--target", "llvm -mcpu=bdver2", "--out", project)[0] == 0
        succeeds("cmake", "--build", built)
        done = run(built / "sample")
        assert done.returncode == 1 and re.search("processor lacks (SSE4A|XOP)", done.stderr)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these units are x86's")
@pytest.mark.parametrize(
    ("unit", "options", "extension"),
    [("amx", "-vector_width=16", "AMX_INT8"), ("vnni", "-vector_width=8", "AVX(512)?VNNI")],
)
def test_a_unit_that_kernels_use_in_assembly_is_required(unit, options, extension, tmp_path):
    workloads = [ops.dense((32, 64), (16, 64), dtype="int8")]
    manifest = export(workloads, tmp_path, f"llvm -{unit}=1 {options}")
    sample = build(tmp_path, clang_option()) / "sample"
    if unit in devices.require_device("llvm")[0].units:
        check_sample(sample, manifest, workloads, tmp_path)
    else:
        done = run(sample)
        assert done.returncode == 1 and re.search(f"lacks {extension}|use AMX", done.stderr)
