"""`run` and `explain --model`."""

import json

import numpy as np
import onnx
import pytest

from tests.graph import networks

pytestmark = pytest.mark.usefixtures("shared_kernels")
X = np.random.default_rng(0).standard_normal((2, 32), np.float32)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.cli.run._TIMED_SECONDS", 0)
    monkeypatch.chdir(tmp_path)
    proto = networks.layers("rows")
    proto.graph.node[1].output[0] = proto.graph.node[2].input[0] = "../layer/hidden"
    networks.saved(proto, tmp_path / "m.onnx")
    np.save("x.npy", X)


@pytest.mark.parametrize("flag", ["x=x.npy", "x.npy"])
def test_run_takes_its_sizes_from_the_input_and_writes_what_it_computes(cli, tmp_path, flag):
    flags = ["--input", flag, "--out=y.npz", "--trace=trace", "--profile", "--json"]
    status, out, err = cli("run", "m.onnx", "--target=llvm", *flags)
    assert status == 0, err
    figures, wanted = json.loads(out), networks.expected(onnx.load("m.onnx"), {"x": X})["y"]
    assert figures["seconds"] > 0 and (figures["launches"], figures["memory"]) == (2, 4096)
    assert [step["nodes"] for step in figures["steps"]] == [["product", "hidden"], ["y"]]
    assert np.allclose([np.load("y.npz")["y"], np.load("trace/y.npy")], wanted, atol=1e-4)
    assert {each.name for each in (tmp_path / "trace").iterdir()} == {
        *("..%2Flayer%2Fhidden.npy", "y.npy")
    }


def test_run_makes_up_inputs_and_says_how_to_tune(cli, no_reference_logs):
    status, out, err = cli("run", "m.onnx", "--input-shape=2,32", "--target=llvm", "--profile")
    assert status == 0 and "y: float32 (2, 8)" in out and "dense((2, 32), (48, 32))" in out
    assert "autotune tune --model m.onnx --input-shape x=2,32 --target llvm" in err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "--input-shape x=rows,32"),
        (["--input=absent.npy"], "cannot read absent.npy"),
        (["--input=m.onnx"], "m.onnx is not a file that numpy.save"),
        (["--input=z=x.npy"], "unknown input 'z'"),
        (["--input=x.npy", "--input=x.npy"], "more than once"),
        (["--input=x=x.npy", "--input-shape=x=3,32"], "x must have the shape (3, 32), not (2, 32)"),
        (["--input-shape=2,32", "--input-shape=3,32"], "one --input-shape for each input"),
        (["--input=x.npy", "--out=absent/y.npz"], "cannot write absent/y.npz"),
    ],
)
def test_run_refuses_in_one_line(cli, flags, words):
    status, out, err = cli("run", "m.onnx", "--target=llvm", *flags)
    assert status and not out and words in err and err.count("\n") == 1, err


def test_explain_needs_no_device(cli, no_reference_logs):
    flags = ["--model=m.onnx", "--input-shape=2,32", "--target", networks.ANY_GPU]
    steps = json.loads(cli("explain", *flags, "--json")[1])["steps"]
    assert [(step["nodes"], step["origin"]) for step in steps] == [
        (["product", "hidden"], "default"),
        (["y"], "default"),
    ]
    out = cli("explain", *flags)[1]
    assert steps[0]["template"] in out and "product, hidden" in out and "tune --model" in out


@pytest.mark.parametrize("opened", ["inputs and outputs", "inputs"])
def test_shapes_that_the_file_stores_mislead_nothing(cli, opened):
    proto = onnx.shape_inference.infer_shapes(networks.layers("1"))
    for value in [*proto.graph.input, *proto.graph.output][: 1 if opened == "inputs" else 2]:
        value.type.tensor_type.shape.dim[0].dim_param = "rows"
    onnx.save(proto, "m.onnx")
    out = cli("explain", "--model=m.onnx", "--input-shape=8,32", "--target=llvm", "--json")[1]
    assert [step["workload"]["data"] for step in json.loads(out)["steps"]] == [[8, 32], [8, 48]]
