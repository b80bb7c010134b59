"""The acceptance command, rehearsed on tiny shapes without a GPU."""

import json
import os
import re
import subprocess
import sys
import sysconfig
from types import SimpleNamespace

import onnx
import pytest

import autotune
from autotune.bench.compare import unmeasured
from autotune.bench.results import Peaks, PeerResult
from benchmarks import gpu_acceptance, gpu_checks
from tests import cuda_standin
from tests.cuda_standin import libraries
from tests.support import ROOT, require

pytestmark = pytest.mark.slow
SUITE = [
    {"name": "first", "operator": "softmax", "data": [3, 40]},
    {"name": "second", "operator": "dense", "data": [5, 12], "weight": [7, 12]},
]


@pytest.fixture(params=["opencl", "cuda"])
def start(request, tmp_path):
    (tmp_path / "tiny.json").write_text(json.dumps(SUITE))
    options = ["--out", "out", "--suite", "tiny.json", "--trials", "2", "--target", request.param]
    if request.param == "cuda":
        require(cuda_standin.available(), cuda_standin.NEEDS)
        python, environment = [sys.executable], cuda_standin.environment()
        options += ["--check", "softmax.gpu", "--no-peaks"]  # peaks would take the stand-in hours
    else:
        python = [sys.executable, "-S"]  # which hides an editable install
        environment = {**os.environ, "PYTHONPATH": sysconfig.get_path("purelib")}
        options += ["--check", "softmax.cpu"]

    def start(*more, **gpu):
        environment["CUDA_STANDIN"] = json.dumps(gpu)
        command = [*python, ROOT / "benchmarks/gpu_acceptance.py", *options, *more]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, cwd=tmp_path, env=environment, text=True, **pipes)

    return start


def findings(tmp_path):
    return json.loads((tmp_path / "out/results.json").read_text())


def test_a_run_that_is_cut_off_is_continued(start, tmp_path):
    table, log = tmp_path / "out/table.md", tmp_path / "out/tuning.log"
    with start("--jobs=1") as process:
        assert any(line.startswith("first: ") for line in process.stdout)
        process.kill()
    before, records = findings(tmp_path), log.read_text()
    assert list(before["results"]) == ["first"] and before["results"]["first"]["samples"]
    assert "| second | 0 |  | pending |" in table.read_text()
    assert all(of and not any(of.values()) for of in before["checks"].values())

    with start("--jobs=1") as process:
        output = process.stdout.read()
    assert process.returncode == 0, output
    assert ": right" not in output  # no check is repeated
    assert output.index("second: ") < output.index("first: ")
    assert findings(tmp_path)["trials"] == {"first": 2, "second": 2}
    assert all(row["origin"] == "tuned" for row in findings(tmp_path)["results"].values())
    assert "pending" not in table.read_text() and "FAILED" not in table.read_text()
    assert log.read_text().startswith(records)
    assert sum(not record.is_retiming for record in autotune.read_log(log)) == 4


@pytest.mark.parametrize("start", ["opencl"], indirect=True)
def test_another_devices_folder_is_left_alone(start, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/results.json").write_text('{"device": "another"}')
    with start() as process:
        assert "is from another; choose another --out" in process.stdout.read()
    assert process.returncode == 1 and findings(tmp_path) == {"device": "another"}


@pytest.mark.parametrize("start", ["opencl"], indirect=True)
def test_it_stops_by_itself_when_the_time_is_up(start, tmp_path):
    with start("--suite", "resnet18", "--minutes", "0.2", "--no-peaks") as process:
        output = process.stdout.read()
    assert process.returncode == 0, output
    assert "pending" in (tmp_path / "out/table.md").read_text()


@pytest.mark.parametrize("start", ["cuda"], indirect=True)
def test_a_workload_that_fails_is_reported_and_the_rest_go_on(start, tmp_path):
    huge = {"name": "huge", "operator": "softmax", "data": [40000, 40000]}
    (tmp_path / "tiny.json").write_text(json.dumps([huge, SUITE[0]]))
    with start("--jobs=2") as process:
        output = process.stdout.read()
    assert process.returncode == 1
    assert "FAILED huge: " in output and "too big" in output
    assert findings(tmp_path)["results"]["first"]["samples"]


@pytest.mark.parametrize("start", ["cuda"], indirect=True)
def test_the_backend_a_library_and_a_network_on_an_exclusive_gpu_whose_driver_takes_no_ptx(
    start, tmp_path
):
    require(libraries.available(), libraries.NEEDS)
    text = """<ir_version: 9, opset_import: ["": 18]>
        net (float[3, 40] x) => (float[3, 40] y) { y = Softmax(x) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "net.onnx")
    (tmp_path / "tiny.json").write_text(json.dumps([SUITE[1] | {"group": "libraries"}]))
    checks = ["known_model", "dynamic_shared_memory", "replay", "dense.cublas"]
    gpu = {"exclusive": str(tmp_path), "nvrtc": (13, 1), "libraries": libraries.headers()}
    with start(
        "--suite=net.onnx", "--trials=3", *(f"--check={c}" for c in checks), **gpu
    ) as process:
        output = process.stdout.read()
    assert process.returncode == 0, output
    assert "stand-in is not in the table" in output and "Nothing ran on nvptx: NVRTC" in output
    found = findings(tmp_path)
    assert found["checks"]["the backend"] == {"dynamic_shared_memory": "", "replay": ""}
    assert len(found["clocks"]) == 3 and found["results"]["second"]["samples"]
    assert re.search(r"dense.cublas, cuda on .*: right", output)
    assert "dense.cublas" in {r.template for r in autotune.read_log(tmp_path / "out/tuning.log")}
    assert found["results"]["net"]["samples"] and found["results"]["net"]["origin"] == "tuned"


def test_a_device_that_differs_from_the_table_of_models_is_a_fault():
    def check(units):
        target = autotune.Target(f"cuda -model=h100-80gb-hbm3 -arch=sm_90 -compute_units={units}")
        return gpu_checks.known_model(target, SimpleNamespace(target=target))

    assert check(132) is None
    with pytest.raises(autotune.Error, match=r"the table has .*132.* the device .*114"):
        check(114)


def test_each_goal_is_judged_on_its_own_rows():
    rows = [unmeasured(entry) for entry in gpu_acceptance.load_entries(None, gpu=True)]
    for row in rows[1:]:
        row.samples = [row.bytes / 1e9 or 1]
        ratios = {"PyTorch": 4, "PyTorch channels-last": 3 if row.name.endswith("float16") else 2}
        for name, ratio in (ratios | {"torch.compile": 5, "ONNX Runtime": 1}).items():
            row.peers[name] = PeerResult(version="", samples=[ratio * row.seconds])
    assert [each[2:] for each in gpu_acceptance.goals(rows, Peaks(flops=1, bandwidth=2e9))] == [
        *(("2.00×", "10 of 11"), ("2.00×", "11 of 11"), ("2.00×", "1 of 1"), ("3.00×", "1 of 1")),
        *(("2.00×", "4 of 4"), ("2.00×", "5 of 5"), ("0.50×", "1 of 1"), ("0.50×", "2 of 2")),
        *(("2.62×", "3 of 3"), ("5.00×", "1 of 1"), ("5.00×", "1 of 1")),
    ]
