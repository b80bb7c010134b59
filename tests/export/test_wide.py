"""A library that one core has exported keeps more cores busy, and is right on either."""

from dataclasses import replace

import pytest

from autotune import Target, devices, ops
from autotune.export import export
from autotune.export.wide import wide_schedule
from autotune.target.target import as_written
from tests.export import networks
from tests.export.projects import (
    SANITIZED,
    build,
    check_sample,
    clang_option,
    require_opencl_headers,
    run,
    succeeds,
    threads_of,
)
from tests.graph.networks import ANY_CPU, compiler, model, saved
from tests.support import CPU, on_two_cores

pytestmark = pytest.mark.usefixtures("no_reference_logs")
# The cache is so small that each work-group of a convolution needs a workspace.
ONE_CORE = {"compute_units": 1, "max_shared_memory_per_block": 4096}
LAYER = "(float[1, 64, 4, 4] x) => (y) { y = Conv <pads = [1, 1, 1, 1]> (x, w) }"


def shrink_builder(monkeypatch, backend):
    info = devices.require_device(backend)[1]
    info = replace(info, target=Target(as_written(info.target) | ONE_CORE))
    monkeypatch.setattr(devices, "discover", lambda _: ([info], ""))


def test_the_wide_cut_has_more_tasks_and_its_workspace_lies_past_the_arena():
    target = Target(as_written(Target(ANY_CPU)) | ONE_CORE)
    narrow, _ = compiler(model(LAYER, w=(128, 64, 3, 3)), target).schedule({})
    wide = wide_schedule(narrow, target)
    assert narrow.offsets.items() < wide.offsets.items() and narrow.constants == wide.constants
    [(before, after)] = [
        pair
        for pair in zip(narrow.steps, wide.steps, strict=True)
        if "workspace" in pair[0].buffers
    ]
    assert before.launches[0].grid[0] == 1 < after.launches[0].grid[0]
    assert wide.offsets[after.buffers["workspace"]] >= narrow.arena_bytes


@on_two_cores
@pytest.mark.slow
def test_a_kernel_of_one_task_is_shared_out(tmp_path, monkeypatch):
    option = clang_option()
    shrink_builder(monkeypatch, "llvm")
    workloads = [ops.conv2d((1, 64, 4, 4), (128, 64, 3, 3), padding=1)]
    manifest = export(workloads, tmp_path, "llvm")
    assert [launch["grid"] for launch in manifest["entries"][0]["launches"]] == [[1, 1, 1]]
    sample = build(tmp_path, option, flags=SANITIZED) / "sample"
    assert threads_of(sample) > 1
    for threads in "1", "2":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        check_sample(sample, manifest, workloads, tmp_path)


@on_two_cores
@pytest.mark.slow
def test_a_network_of_single_tasks_is_shared_out(cli, tmp_path, monkeypatch):
    option = clang_option()
    shrink_builder(monkeypatch, "llvm")
    path, project = saved(model(LAYER, w=(128, 64, 3, 3)), tmp_path / "m.onnx"), tmp_path / "net"
    assert cli("compile", path, "--target", "llvm", "--out", project)[0] == 0
    sample = build(project, option, flags=SANITIZED) / "sample"
    assert threads_of(sample) > 1
    inputs = networks.write_inputs(project, tmp_path)
    for threads in "1", "2":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        succeeds(sample, tmp_path, "--trace")
        networks.check_layers(path, project, inputs, tmp_path)


@on_two_cores
@pytest.mark.slow
def test_opencl_on_a_cpu_builds_only_the_cut_that_it_takes(cli, tmp_path, monkeypatch):
    require_opencl_headers()
    shrink_builder(monkeypatch, CPU)
    proto = model("(float[12, 256] x) => (y) { y = MatMul(x, w) }", w=(256, 128))
    path, project = saved(proto, tmp_path / "m.onnx"), tmp_path / "net"
    assert cli("compile", path, "--target", CPU, "--out", project)[0] == 0
    (project / "kernels/dense.cl").write_text("#error")
    sample, inputs = build(project) / "sample", networks.write_inputs(project, tmp_path)
    succeeds(sample, tmp_path, "--trace")
    networks.check_layers(path, project, inputs, tmp_path)
    for name in "POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT":
        monkeypatch.setenv(name, "1")
    assert "dense does not compile" in run(sample).stderr
