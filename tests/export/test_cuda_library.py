import re
import shutil
import sys

import pytest

from autotune import ops
from autotune.export import export
from tests import cuda_standin
from tests.export import networks
from tests.export.projects import STRICT, build, check_sample, run, succeeds
from tests.export.sized_networks import decoder
from tests.graph.networks import saved
from tests.support import ROOT, require

pytestmark = pytest.mark.slow

H100 = "cuda -model=h100 -arch=sm_90"
WORKLOADS = [
    ops.conv2d((1, 3, 6, 6), (4, 3, 3, 3), padding=1, bias=True),
    ops.dense((16, 32), (16, 32), dtype="bfloat16"),
    ops.softmax((3, 10)),
]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    require(shutil.which("nvcc"), "nvcc")
    folder = tmp_path_factory.mktemp("a library")
    manifest = export(WORKLOADS, folder, "cuda -model=a100 -arch=sm_80")
    build(folder, "-DBUILD_SHARED_LIBS=ON")
    return folder, manifest


def test_the_sample_matches_numpy_or_says_that_there_is_no_gpu(project, tmp_path):
    folder, manifest = project
    done = run(folder / "build/sample")
    if done.returncode:
        assert done.returncode == 1 and re.search("driver is missing|cuInit failed", done.stderr)
    else:
        check_sample(folder / "build/sample", manifest, WORKLOADS, tmp_path)


def test_the_library_runs_on_the_stand_in_driver(project, monkeypatch):
    require(cuda_standin.available(), cuda_standin.NEEDS)
    monkeypatch.chdir(ROOT)
    assert not succeeds(sys.executable, "-m", "tests.export.cuda_caller", project[0])


def run_on_the_stand_in(project, folder, monkeypatch):
    require(shutil.which("nvcc") and cuda_standin.available(), f"nvcc, {cuda_standin.NEEDS}")
    built = build(project, "-DBUILD_SHARED_LIBS=ON", flags=f"{STRICT} -fPIC")
    # The stand-in lives in a Python process, so the sample is linked again for that to load.
    [code] = built.rglob("sample.cpp.o")
    library = built / "libtuned_model.so", f"-Wl,-rpath,{built}"
    succeeds("g++", "-shared", code, *library, "-o", built / "sample.so")
    monkeypatch.chdir(ROOT)
    succeeds(sys.executable, "-m", "tests.export.cuda_caller", project, folder)


def test_a_network_on_the_stand_in_matches_onnx_runtime_layer_by_layer(tmp_path, monkeypatch):
    path, project = networks.compile_small(tmp_path, H100)
    inputs = networks.write_inputs(project, tmp_path)
    run_on_the_stand_in(project, tmp_path, monkeypatch)
    assert networks.FEATURES in networks.check_layers(path, project, inputs, tmp_path)


def test_a_network_on_the_stand_in_takes_any_size(cli, tmp_path, monkeypatch):
    path, project = saved(decoder(with_product=False), tmp_path / "m.onnx"), tmp_path / "net"
    assert cli("compile", path, "--target", H100, "--out", project)[0] == 0
    run_on_the_stand_in(project, tmp_path, monkeypatch)
