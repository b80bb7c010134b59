import re
import shutil
import sys

import pytest

from autotune import ops
from autotune.export import export
from tests import cuda_standin
from tests.export.projects import build, check_sample, run, succeeds
from tests.support import ROOT, require

pytestmark = pytest.mark.slow

WORKLOADS = [
    ops.conv2d((1, 3, 6, 6), (4, 3, 3, 3), padding=1, bias=True),
    ops.dense((16, 32), (16, 32), dtype="float16"),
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
