"""`Model.save` and `autotune.load`."""

import gzip
import io
import json
import os
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

import autotune
from autotune import Error, devices
from autotune.devices import host
from tests import cuda_standin
from tests.graph import networks
from tests.runtime import saved_models
from tests.runtime.saved_models import assert_runs, inputs, manifest_of, rewritten, with_facts
from tests.support import CPU, GPU, ROOT

pytestmark = pytest.mark.slow
BARE = """
import sys
for name in sys.argv[2:]:
    sys.modules[name] = None
import autotune
from tests.runtime.saved_models import assert_runs
assert_runs(autotune.load(sys.argv[1]))
"""


@pytest.fixture(scope="module")
def compiled():
    return autotune.compile(saved_models.lookup(), "llvm", shapes={"ids": (2, 3)})


@pytest.fixture(scope="module")
def saved(compiled, tmp_path_factory):
    compiled.save(path := tmp_path_factory.mktemp("saved") / "lookup.autotune")
    return path


def test_a_loaded_model_is_the_one_that_was_saved(compiled, saved):
    model = autotune.load(saved)
    assert_runs(model)
    for name in "inputs", "outputs", "launches", "target", "memory":
        assert getattr(model, name) == getattr(compiled, name)
    assert model.device is compiled.device
    assert model.workloads == [str(each) for each in compiled.workloads]


def test_every_schedule_is_stored_and_they_share_their_weights(saved):
    schedules = manifest_of(saved)["schedules"]
    kinds = [(bool(each["example"]), each["switches"]["bent"]) for each in schedules]
    assert kinds == [(False, False), (False, True), (True, False), (True, True)]
    with zipfile.ZipFile(saved) as archive:
        members = [archive.read(name) for name in archive.namelist()]
    assert members.count(saved_models.weights()["table"].tobytes()) == 1


def test_a_loaded_model_saves_the_same_file(saved, tmp_path):
    autotune.load(saved).save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == saved.read_bytes()


def test_loading_needs_no_compiler_no_onnx_and_no_folder(saved, tmp_path):
    blocked = ["xgboost", "pandas", "sympy", "onnx", "onnx_ir", "ziglang", "jinja2", "pyopencl"]
    blocked += ["ml_dtypes", "autotune.ops", "autotune.records"]  # These are slow to import.
    folders = dict.fromkeys(["HOME", "AUTOTUNE_HOME", "TMPDIR"], str(tmp_path / "absent"))
    command = [sys.executable, "-B", "-c", BARE, saved, *blocked]
    done = subprocess.run(command, env={"PATH": ""} | folders, cwd=ROOT, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert not [*tmp_path.iterdir()]


def test_a_loaded_model_checks_its_inputs(saved):
    model = autotune.load(saved)
    for shape in (2, 3), (1, 4):
        with pytest.raises(Error, match=r"out of range in the node 'embedded'.* 11 entries"):
            model(np.full(shape, 11), np.array([True]))
    with pytest.raises(Error, match=r"cannot take inputs of the shapes .*\(1, 21\)"):
        model(**inputs(1, 21, True))
    with pytest.raises(Error, match="does not fit the input 'ids'"):
        model(np.zeros(3, np.int64), np.array([True]))
    assert_runs(model)


def test_a_loaded_model_is_profiled_but_not_traced(compiled, saved):
    model, given = autotune.load(saved), inputs(1, 9, True)
    ours, theirs = model.profile(**given), compiled.profile(**given)
    assert ours[["nodes", "template", "origin"]].equals(theirs[["nodes", "template", "origin"]])
    assert (ours.seconds > 0).all()
    with pytest.raises(Error, match="loaded model cannot be traced"):
        model.trace(**given)


@pytest.mark.parametrize("sizes", [(2, 3), (3, 17)])
def test_a_call_with_out_allocates_no_array(compiled, saved, sizes):
    given = inputs(*sizes, True)
    for model in compiled, autotune.load(saved):
        out, held = np.zeros_like(model(**given)), []

        def look(frame, event, argument, held=held):
            """A temporary array is gone when the call ends, so look after each function in it."""
            traces = tracemalloc.take_snapshot().traces
            held.append(sum(each.domain == np.lib.tracemalloc_domain for each in traces))

        for named, allocates in ({"out": out}, False), ({}, True):
            tracemalloc.start()
            sys.setprofile(look)
            try:
                model(**given, **named)
            finally:
                sys.setprofile(None)
                tracemalloc.stop()
            assert any(held) == allocates
        assert np.array_equal(out, saved_models.answer(**given))


def test_a_model_that_is_compiled_for_each_size_saves_those_that_it_has(tmp_path):
    proto = networks.model("(float[n] x) => (float[n] y) { y = Neg(x) }")
    proto.graph.input[0].type.tensor_type.ClearField("shape")
    compiled = autotune.compile(proto, "llvm", shapes={"x": (3,)})
    compiled(np.ones((2, 2), np.float32))
    compiled.save(tmp_path / "model")
    model = autotune.load(tmp_path / "model")
    for shape in (3,), (2, 2):
        assert np.array_equal(model(np.ones(shape, np.float32)), -np.ones(shape))
    with pytest.raises(Error, match=r"\(4,\).*saved with code only for .*\(3,\).* and .*\(2, 2\)"):
        model(np.ones(4, np.float32))


def test_a_loaded_decoder_appends_in_place(tmp_path):
    autotune.compile(saved_models.decoder(), "llvm").save(tmp_path / "model")
    saved_models.assert_appends_in_place(autotune.load(tmp_path / "model"))


def test_a_truncated_file_is_refused(saved, tmp_path):
    whole = saved.read_bytes()
    for length in [*range(0, len(whole), len(whole) // 40), 30, 49, len(whole) - 1]:
        (tmp_path / "cut").write_bytes(whole[:length])
        with pytest.raises(
            Error, match=r"truncated or damaged|its start is damaged" if length else "empty"
        ):
            autotune.load(tmp_path / "cut")


def test_a_damaged_byte_is_refused_or_is_one_that_nothing_reads(saved, tmp_path):
    whole, random, refused = saved.read_bytes(), np.random.default_rng(0), 0
    with zipfile.ZipFile(saved) as archive:
        starts = [each.header_offset for each in archive.infolist()]
        places = [*random.integers(archive.start_dir, len(whole), 60), *range(-22, 0), *range(30)]
    for place in [*places, *(start + 60 for start in starts)]:
        damaged = bytearray(whole)
        damaged[place] ^= 1 << random.integers(8)
        (tmp_path / "damaged").write_bytes(damaged)
        try:
            assert_runs(autotune.load(tmp_path / "damaged"), [(2, 3), (1, 2)])
        except Error as error:
            assert "damaged" in str(error)
            refused += 1
        else:
            assert place - 60 not in starts
    assert refused > len(starts)


def test_other_files_are_refused(saved, tmp_path):
    onnx_file = networks.saved(networks.layers(), tmp_path / "layers.onnx")
    for path, message in (
        (onnx_file, "not a model that `save` wrote"),
        (tmp_path / "absent", "there is no file"),
        (tmp_path, "there is no file"),
        (3, "takes the path"),
        (rewritten(saved, tmp_path / "later", format=2), "has format 2.*upgrade autotune"),
    ):
        with pytest.raises(Error, match=message):
            autotune.load(path)
    with pytest.raises(Error, match="there is no device 'cuda:0' for it, only llvm:0"):
        autotune.load(saved, device="cuda:0")
    with pytest.raises(Error, match="is compiled already"):
        autotune.compile(saved, "llvm")


def test_a_file_that_was_changed_on_its_way_is_named_for_what_it_is(saved, tmp_path):
    def zipped(members, compression=zipfile.ZIP_STORED):
        with zipfile.ZipFile(memory := io.BytesIO(), "w", compression) as archive:
            for name, contents in members:
                archive.writestr(name, contents)
        return memory.getvalue()

    with zipfile.ZipFile(saved) as archive:
        members = [(name, archive.read(name)) for name in archive.namelist()]
    for contents, message in (
        (zipped(members, zipfile.ZIP_DEFLATED), "zipped again"),
        (zipped(members[::-1]), "zipped again"),
        (zipped((f"model/{name}", each) for name, each in members), "zipped again"),
        (zipped([("m.autotune", saved.read_bytes())]), "holds m.autotune; unpack it"),
        (gzip.compress(saved.read_bytes()), "gzip; unpack it"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ):
        (tmp_path / "changed").write_bytes(contents)
        with pytest.raises(Error, match=message):
            autotune.load(tmp_path / "changed")


def test_a_written_share_is_kept_though_it_is_all_of_this_machine(tmp_path):
    cores = devices.require_device("llvm")[0].compute_units
    proto = networks.model("(float[4] x) => (float[4] y) { y = Neg(x) }")
    autotune.compile(proto, f"llvm -compute_units={cores}").save(tmp_path / "share")
    autotune.load(tmp_path / "share").save(tmp_path / "again")
    for name in "share", "again":
        assert [e["facts"]["threads"] for e in manifest_of(tmp_path / name)["programs"]] == [cores]


def test_a_processor_needs_the_instructions_but_not_the_name(saved, tmp_path, monkeypatch):
    with pytest.raises(Error, match="the code is for riscv64"):
        autotune.load(with_facts(saved, tmp_path / "other", architecture="riscv64"))
    needed = manifest_of(saved)["programs"][0]["facts"]["instructions"]
    assert {"avx2", "avx512f", "asimd", "pni"} & {*host.features()} <= {*needed}
    monkeypatch.setattr(host, "name", lambda: "Another processor")
    monkeypatch.setattr(host, "features", lambda: needed)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert_runs(autotune.load(saved))
    monkeypatch.setattr(host, "features", lambda: needed[1:])
    with pytest.raises(Error, match=f"Another processor.* lacks the instructions {needed[0]}$"):
        autotune.load(saved)


def test_a_share_of_the_cores_is_kept_and_all_of_them_means_all_anywhere(saved, tmp_path):
    share = devices.require_device("llvm")[0].compute_units + 1
    proto = networks.model("(float[4] x) => (float[4] y) { y = Neg(x) }")
    autotune.compile(proto, f"llvm -compute_units={share}").save(tmp_path / "share")
    for path, threads in (tmp_path / "share", share), (saved, share - 1):
        assert {each.threads for each in autotune.load(path)._executor.modules.values()} == {
            threads
        }
    assert {each["facts"]["threads"] for each in manifest_of(saved)["programs"]} == {None}


def test_saving_replaces_only_a_saved_model(compiled, saved, tmp_path):
    options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    source = networks.saved(networks.layers(), tmp_path / "layers.onnx", **options)
    (tmp_path / "link").symlink_to(source)
    os.mkfifo(tmp_path / "pipe")
    before = source.read_bytes(), (tmp_path / "weights").read_bytes()
    for name in "layers.onnx", "weights", "link", "absent/../layers.onnx":
        with pytest.raises(Error, match="is not a saved model, and would be lost"):
            compiled.save(tmp_path / name)
    for name in "pipe", ".", "absent/model":
        with pytest.raises(Error, match="cannot save to"):
            compiled.save(tmp_path / name)
    assert (source.read_bytes(), (tmp_path / "weights").read_bytes()) == before
    earlier = rewritten(saved, tmp_path / "earlier", format=0)
    earlier.chmod(0o600)
    compiled.save(earlier)
    assert earlier.read_bytes() == saved.read_bytes() and earlier.stat().st_mode & 0o777 == 0o600


def test_a_save_that_fails_leaves_the_earlier_file(compiled, saved, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    before = rewritten(saved, tmp_path / "model", format=0).read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(Error, match="No space left"):
        compiled.save(tmp_path / "model")
    assert [each.read_bytes() for each in tmp_path.iterdir() if each.is_file()] == [before]


def test_the_command_runs_a_saved_model(saved, cli, tmp_path):
    given, out = inputs(3, 5, True), tmp_path / "out.npz"
    flags = []
    for name, array in given.items():
        np.save(tmp_path / name, array)
        flags += ["--input", f"{name}={tmp_path / name}.npy"]
    status, printed, _ = cli("run", saved, *flags, "--out", out, "--profile")
    assert status == 0 and "y: float32 (3, 5, 8)" in printed and "embedded" in printed
    assert np.array_equal(np.load(out)["y"], saved_models.answer(**given))
    assert "(2, 3, 8)" in cli("run", saved)[1]
    printed = cli("run", saved, "--input-shape", "ids=1,7", "--profile", "--json")[1]
    assert json.loads(printed)["steps"][0]["nodes"] == ["embedded"]
    for flags, message in (["--target", "llvm"], "compiled already"), (["--out", saved], "destroy"):
        status, _, complaint = cli("run", saved, *flags)
        assert status == 1 and message in " ".join(complaint.split())


@pytest.mark.parametrize("target", [CPU, GPU])
def test_on_opencl(target, tmp_path):
    autotune.compile(saved_models.lookup(), target).save(tmp_path / "model")
    assert_runs(autotune.load(tmp_path / "model"))
    with pytest.raises(Error, match="the code is for adreno-740"):
        other = with_facts(tmp_path / "model", tmp_path / "other", is_cpu=False, model="adreno-740")
        autotune.load(other)


def test_on_cuda():
    cases = Path(__file__).with_name("cuda_cases.py")
    result = cuda_standin.python("-m", "pytest", "-q", "-p", "no:cacheprovider", cases)
    assert result.returncode == 0, result.stdout + result.stderr
