"""What `autotune compile` writes, short of building it."""

import json

import onnx
import pytest
from onnx import parser

import autotune
from autotune import devices
from tests.export.networks import FEATURES, POOLED, manifest_of, save_small
from tests.export.sized_networks import needs_a_size
from tests.logs import log_line, write_log
from tests.support import CPU

HEAD = '<ir_version: 9, opset_import: ["": 18]>'


@pytest.fixture
def softmax(tmp_path):
    model = parser.parse_model(f"{HEAD} g (float[N, 8] x) => (float[N, 8] y) {{ y = Softmax(x) }}")
    onnx.save(model, tmp_path / "softmax.onnx")
    return tmp_path / "softmax.onnx"


@pytest.mark.parametrize("target", ["llvm", "opencl", "cuda"])
def test_it_needs_no_device_and_keeps_names_out_of_code(cli, target, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "discover", lambda backend: ([], "there is none"))
    path, project = save_small(tmp_path / "small.onnx"), tmp_path / "net"
    status, printed, told = cli("compile", path, "--target", target, "--out", project, "--json")
    manifest = manifest_of(project)
    assert status == 0 and json.loads(printed) == manifest and "Untuned" in told
    assert {FEATURES, POOLED} <= {each["name"] for each in manifest["stored"]}
    assert all((project / step["source"]).is_file() for step in manifest["steps"])
    for file in set(project.rglob("*.*")) - {project / "manifest.json"}:
        assert not any(text in file.read_bytes() for text in (b'\n#error"', b'"b"*/', b"??/"))
    assert "${x}" not in (project / "CMakeLists.txt").read_text()


def test_every_tensor_gets_a_file_of_its_own(cli, tmp_path):
    names = ["y.out", "y.trace", "a/b", "a%2Fb", "..", "\\", "é" * 200 + "1", "é" * 200 + "2"]
    values = [onnx.helper.make_tensor_value_info(name, 1, [2]) for name in [*names, "y"]]
    nodes = [onnx.helper.make_node("Sum", names, ["y"])]
    graph = onnx.helper.make_graph(nodes, "g", values[:-1], values[-1:])
    opsets = [onnx.helper.make_opsetid("", 18)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets), path := tmp_path / "m.onnx")
    assert cli("compile", path, "--target", CPU, "--out", tmp_path / "net")[0] == 0
    manifest, folder = manifest_of(tmp_path / "net"), tmp_path / "data"
    folder.mkdir()
    for each in manifest["inputs"] + manifest["outputs"] + manifest["stored"]:
        (folder / each["file"]).touch(exist_ok=False)
    assert len(list(folder.iterdir())) == len(names) + 2


def test_require_refuses_until_the_kernels_are_tuned(cli, softmax, tmp_path, no_reference_logs):
    model = autotune.compile(softmax, CPU, shapes={"x": (4, 8)})
    [workload], project = model.workloads, tmp_path / "net"
    log = write_log(tmp_path / "a.log", log_line(1.0, 0, workload, model.target))
    flags = ["--input-shape", "4,8", "--target", CPU, "--out", project, "--require", "tuned"]
    status, _, told = cli("compile", softmax, *flags)
    assert status == 1 and "has no tuned record" in told and "tune --model" in told
    assert not project.exists()
    status, _, told = cli("compile", softmax, *flags, "--logs", log)
    assert (status, told) == (0, "")
    [step] = manifest_of(project)["steps"]
    tuned = autotune.build(workload, CPU, logs=log)
    assert (step["origin"], (project / step["source"]).read_text()) == ("tuned", tuned.source)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["softmax.onnx"], "--out"),
        (["sized.onnx", "--out", "lib"], "Give its sizes as numbers: --input-shape x=N"),
        (["latin.onnx", "--out", "lib"], "a name in it is not UTF-8"),
        (["complex.onnx", "--out", "lib"], "cannot take a tensor of complex64"),
        (["none.onnx", "--out", "lib"], "there is no file none.onnx"),
        (["softmax.onnx", "--out", "lib", "--name", "../x"], "not '../x'"),
        (["softmax.onnx", "--out", "lib", "--target", "rocm"], "no C library for rocm"),
        (["softmax.onnx", "--out", "lib", "--target", "llvm -mcpu=a;b"], "plain words"),
        (["softmax.onnx", "--out", "lib", "--input-shape", "1,8", "--require", "x"], "requirement"),
    ],
)
def test_a_mistake_is_one_line(cli, softmax, flags, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = f"{HEAD} g (float[2] x, complex64[2] unused) => (float[2] y) {{ y = Relu(x) }}"
    contents = parser.parse_model(text).SerializeToString()
    (tmp_path / "complex.onnx").write_bytes(contents)
    (tmp_path / "latin.onnx").write_bytes(contents.replace(b"unused", b"unus\xe9d"))
    onnx.save(needs_a_size(), tmp_path / "sized.onnx")
    status, printed, told = cli("compile", *flags)
    assert (status, printed, told.count("\n")) == (1, "", 1) and cause in told
    assert not (tmp_path / "lib").exists()
