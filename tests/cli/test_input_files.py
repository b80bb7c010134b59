"""`--input` takes arrays as people have them."""

import numpy as np
import pytest

import autotune
from autotune import Error
from autotune.cli.model_inputs import _converted
from tests.graph.networks import expected, inputs_for, model, saved
from tests.graph.test_defaults import listing

X, IDS = np.linspace(-1, 1, 6).reshape(2, 3), np.int32([[1, 2, 3], [4, 5, 6]])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = """(float[batch, 3] x, int64[batch, 3] ids) => (float[] y) {
        wide = Cast <to = 1> (ids) y = Sub(x, wide)
    }"""
    saved(model(graph), tmp_path / "two.onnx")
    saved(model("(float[2, 3] z) => (float[] y) { y = Neg(z) }"), tmp_path / "one.onnx")
    np.savez("named.npz", ids=IDS, x=X)
    np.savez_compressed("unnamed.npz", np.asfortranarray(X), IDS.astype(">u2"))
    np.savez("others.npz", image=X, tokens=IDS)
    np.save("row.npy", X[0])
    (tmp_path / "torn.npy").write_bytes((tmp_path / "row.npy").read_bytes().replace(b"}", b" "))


def result(cli, *arguments):
    status, out, err = cli("run", *arguments, "--target=llvm", "--out=out.npz")
    assert status == 0, out + err
    return np.load("out.npz")["y"], err


@pytest.mark.slow
def test_archives_by_name_in_order_and_from_another_model(cli, tmp_path):
    wanted = X.astype(np.float32) - IDS.astype(np.float32)
    for flags in ["named.npz"], ["unnamed.npz"], ["x=named.npz", "--input", "ids=named.npz"]:
        y, err = result(cli, "two.onnx", "--input", *flags)
        assert np.array_equal(y, wanted) and "x was converted from float64 to float32" in err
    (tmp_path / "out.npz").rename("y.npz")
    assert np.array_equal(result(cli, "one.onnx", "--input=y.npz")[0], -wanted)
    assert cli("check", "two.onnx", "--input=named.npz", "--target=llvm")[0] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["others.npz"], "others.npz holds image, tokens, but the model takes x, ids"),
        (["x=others.npz"], "others.npz has no array named 'x', only image, tokens"),
        (["named.npz", "x=row.npy"], "more than once"),
        (["x=torn.npy"], "cannot read the arrays of torn.npy"),
        (["x=row.npy"], "lack the batch axis"),
    ],
)
def test_a_file_that_does_not_suit_is_explained(cli, flags, message):
    status, _, err = cli("run", "two.onnx", *(f"--input={each}" for each in flags), "--target=llvm")
    assert status and message in " ".join(err.split())


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.int64(2**31), "int32"),
        (np.int8(-1), "uint8"),
        (np.uint64(2**63), "int64"),
        (np.int64(2**24 + 1), "float32"),
        (np.int64(2**60 + 1), "float32"),
        (np.float64(2**63), "int64"),
        (np.int32(2), "bool"),
        (np.float32(1.5), "int64"),
        (np.float32("nan"), "int32"),
        (np.float64(1e300), "float32"),
    ],
)
def test_a_conversion_never_changes_a_whole_number_or_overflows(value, dtype):
    for array in np.asarray(value), np.stack([np.zeros_like(value), value]):
        with pytest.raises(Error, match=f"x must have the dtype {dtype}, which cannot hold"):
            _converted("x", array, dtype)


@pytest.mark.slow
def test_commands_take_an_input_that_has_an_initializer(cli, tmp_path):
    path, inputs = saved(listing("rows"), tmp_path / "m.onnx"), tmp_path / "in.npz"
    np.savez(inputs, **inputs_for({"x": ((3, 8), "float32"), "b": ((8,), "float32")}))
    assert cli("check", path, "--input", inputs, "--target=llvm")[0] == 0
    autotune.compile(path, "llvm", shapes={"b": (8,)}).save(tmp_path / "m.autotune")
    assert (
        cli("run", tmp_path / "m.autotune", "--input", inputs, "--out", tmp_path / "y.npz")[0] == 0
    )
    wanted = expected(listing(), dict(np.load(inputs)))["y"]
    np.testing.assert_allclose(np.load(tmp_path / "y.npz")["y"], wanted, atol=1e-5)
    status, out, _ = cli(
        "compile", path, "--input-shape=b=8", "--target=llvm", "--out", tmp_path / "c"
    )
    assert status == 0 and "b.bin" in out
