"""No option that writes may cost the user an input, or a file of another kind."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.graph.networks import ANY_CPU, model, saved
from tests.support import ROOT

RELEASED = ROOT / "tests/released/0.1.0"


def as_it_is(path):
    return path


def by_symbolic_link(path):
    Path("link").symlink_to(path)
    return "link"


def by_hard_link(path):
    Path("link").hardlink_to(path)
    return "link"


def by_a_folder_that_is_yet_to_be_made(path):
    return f"new/../{path}"


spellings = pytest.mark.parametrize(
    "spell", [as_it_is, by_symbolic_link, by_hard_link, by_a_folder_that_is_yet_to_be_made]
)


@pytest.fixture(autouse=True)
def network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.ones((2, 4), np.float32))
    return with_weights_in("m.weights", Path("m.onnx"))


def with_weights_in(location, path):
    proto = model("(float[2, 4] x) => (float[2, 4] y) { y = Add(x, w) }", w=(4,))
    return saved(proto, path, save_as_external_data=True, location=location, size_threshold=0)


@pytest.fixture
def refuses(cli):
    def refuses(kept, why, *arguments):
        before = Path(kept).read_bytes()
        status, _, said = cli(*arguments)
        assert Path(kept).read_bytes() == before
        assert status == 1 and why in said

    return refuses


RUN = "run", "m.onnx", "--target", "llvm", "--input", "x=x.npy"


@spellings
@pytest.mark.parametrize("kept", ["m.onnx", "m.weights", "x.npy"])
def test_run_keeps_its_inputs(refuses, spell, kept):
    refuses(kept, "would destroy the input", *RUN, "--out", spell(kept))


def checkpoint():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("model/data.pkl", "weights")
    return buffer.getvalue()


@pytest.mark.parametrize("contents", [b"notes", checkpoint()], ids=["text", "zip"])
def test_run_keeps_a_file_of_another_kind(refuses, contents):
    Path("y.npz").write_bytes(contents)
    refuses("y.npz", "is not an .npz file", *RUN, "--out", "y.npz")


def test_run_replaces_its_own_outputs(cli):
    Path("y.npz").touch()
    for _ in range(2):
        assert cli(*RUN, "--out", "y.npz", "--trace", "trace")[0] == 0
    assert np.array_equal(np.load("y.npz")["y"], np.load("trace/y.npy"))


def test_a_trace_keeps_an_input_or_another_file_that_has_a_tensors_name(refuses):
    Path("x.npy").rename("y.npy")
    refuses("y.npy", "would destroy the input", *RUN[:-1], "x=y.npy", "--trace", ".")
    Path("y.npy").write_text("notes")
    refuses("y.npy", "is not an .npy file", *RUN[:-2], "--trace", ".")


COMPILE = "--target", ANY_CPU, "--out"


def test_compile_keeps_weights_that_have_the_name_of_its_own(cli, refuses):
    assert cli("compile", "m.onnx", "--name", "old", *COMPILE, "net")[0] == 0
    path = with_weights_in("tuned.weights", Path("net/m.onnx"))
    refuses("net/tuned.weights", "would destroy the input", "compile", path, *COMPILE, "net")
    assert cli("compile", path, "--name", "old", *COMPILE, "net")[0] == 0


def test_an_earlier_export_does_not_make_other_weights_its_own(cli, refuses):
    assert cli("compile", "m.onnx", *COMPILE, "net")[0] == 0
    Path("net/yolo.weights").write_bytes(bytes(64))
    command = "compile", "m.onnx", "--name", "yolo", *COMPILE, "net"
    refuses("net/yolo.weights", "is not from an export", *command)


def test_an_export_writes_through_no_link(cli, refuses):
    command = "export", "softmax", *COMPILE, "library"
    assert cli(*command)[0] == 0
    Path("library/sample.cpp").unlink()
    Path("library/sample.cpp").hardlink_to("m.onnx")
    before = Path("m.onnx").read_bytes()
    assert cli(*command)[0] == 0 and Path("m.onnx").read_bytes() == before
    Path("library/sample.cpp").unlink()
    Path("library/sample.cpp").symlink_to("../m.onnx")
    refuses("m.onnx", "is not from an export", *command)


@pytest.mark.parametrize("folder", [".", "new/.."])
def test_a_folder_of_other_files_is_no_place_for_an_export_or_a_dashboard(refuses, folder):
    for name in "CMakeLists.txt", "index.html":
        Path(name).write_text("mine")
    refuses("CMakeLists.txt", "is not from an export", "export", "softmax", *COMPILE, folder)
    refuses("index.html", "is not a dashboard", "dashboard", RELEASED / "history", "--out", folder)


def test_a_dashboard_empties_no_file(cli):
    Path(".nojekyll").write_text("mine")
    assert cli("dashboard", RELEASED / "history", "--out", ".")[0] == 0
    assert Path(".nojekyll").read_text() == "mine"


@spellings
def test_another_log_is_replaced_only_by_force(refuses, spell):
    Path("other.log").write_bytes((RELEASED / "internal.log").read_bytes())
    command = "logs", "best", RELEASED / "internal.log", "--out", spell("other.log")
    refuses("other.log", "add --force", *command)


@pytest.mark.filterwarnings("ignore:.*is skipped")
@pytest.mark.parametrize(
    "contents",
    [
        *(b"notes\n", b'\x08\x0a{"labels": ["entity"]}', b"#\x00\x80\x3f"),
        *(b'{\n  "rate": 1\n}\n', b'{"input": ["a", "b"], "output": "c"}', b"int main()\n{"),
    ],
    ids=repr,
)
def test_no_log_is_written_over_a_file_that_merely_resembles_one(refuses, contents):
    Path("mine").write_bytes(contents)
    why, log = "is not a tuning log", RELEASED / "internal.log"
    refuses("mine", why, "tune", "softmax", "--target", "llvm", "--trials", 1, "--log", "mine")
    refuses("mine", why, "logs", "best", log, "--out", "mine", "--force")
    refuses("mine", why, "logs", "merge", log, "mine", "--out", "mine")


@pytest.mark.filterwarnings("ignore:.*is skipped")
@pytest.mark.parametrize("kept", [1, 30, 200])
def test_a_log_whose_only_record_is_torn_is_still_a_log(cli, kept):
    log = RELEASED / "internal.log"
    Path("mine").write_bytes(b"# mine\n" + log.read_bytes()[:kept])
    assert cli("logs", "merge", log, "mine", "--out", "mine")[0] == 0
