"""A compiled network, built inside another CMake project and under the address sanitizer."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from autotune import ops
from autotune.export import export
from tests.export import networks, projects
from tests.export.projects import SANITIZED, build, clang_option, outcomes_of, run, succeeds
from tests.support import CPU

pytestmark = pytest.mark.slow

PROGRAM = """
cmake_minimum_required(VERSION 3.18)
project(program CXX)
find_package(Threads REQUIRED)
add_subdirectory(network)
add_executable(caller model_caller.cpp)
target_link_libraries(caller tuned_model Threads::Threads)
"""
WITH_OTHER = "add_subdirectory(other)\ntarget_link_libraries(caller other_kernels)\n"
WITH_OPENCL = "target_compile_definitions(caller PRIVATE WITH_OPENCL)\n"
BAD_WEIGHTS = {
    "missing": "No such file",
    "network": "Is a directory",
    "empty": "is truncated",
    "cut in the header": "is truncated",
    "cut at the end": "is truncated",
    "one bit flipped": "is damaged",
    "longer": "too long",
    "foreign": "is of another model",
    "small.onnx": "is not a file of weights",
}


@pytest.fixture(scope="module", params=["llvm", CPU])
def built(request, tmp_path_factory):
    folder, target = tmp_path_factory.mktemp("a program"), request.param
    path, project = networks.compile_small(folder, target)
    shutil.copy(Path(__file__).with_name("model_caller.cpp"), folder)
    if target == CPU:
        projects.require_opencl_headers()
        options, rest = [], WITH_OPENCL
    else:
        export(ops.softmax((3, 10)), folder / "other", target, name="other")
        options = [clang_option(name, "-fsanitize=address") for name in ("tuned", "other")]
        rest = WITH_OTHER
    (folder / "CMakeLists.txt").write_text(PROGRAM + rest)
    binaries = build(folder, *options, flags=SANITIZED)
    return SimpleNamespace(target=target, path=path, project=project, binaries=binaries)


@pytest.fixture(scope="module")
def outcomes(built, tmp_path_factory):
    folder, weights = tmp_path_factory.mktemp("weights"), built.project / "tuned.weights"
    other = networks.compile_small(folder, built.target, seed=1)[1]
    good, foreign = weights.read_bytes(), (other / "tuned.weights").read_bytes()
    assert len(good) == len(foreign)
    for name, contents in {
        "empty": b"",
        "cut in the header": good[:20],
        "cut at the end": good[:-1],
        "one bit flipped": good[:-9] + bytes([good[-9] ^ 1]) + good[-8:],
        "longer": good + b"\n",
        "foreign": foreign,
    }.items():
        (folder / name).write_bytes(contents)
    found = outcomes_of(built.binaries / "caller", weights, *(folder / n for n in BAD_WEIGHTS))
    return {Path(label).name: outcome for label, outcome in found.items()}


def test_the_sample_matches_onnx_runtime_layer_by_layer(built, tmp_path):
    (folder := tmp_path / "data").mkdir()
    inputs = networks.write_inputs(built.project, folder)
    printed = succeeds(built.binaries / "network/sample", folder, "--trace")
    names = networks.check_layers(built.path, built.project, inputs, folder)
    assert {networks.FEATURES, "second", "sum", networks.POOLED, "rows", "scores"} <= set(names)
    assert len(list(folder.iterdir())) == 4 + len(names) and list(tmp_path.iterdir()) == [folder]
    steps = networks.manifest_of(built.project)["steps"]
    for step, line in zip(steps, printed.splitlines()[:-1], strict=True):
        assert line.endswith(", ".join(step["nodes"]).replace("\n", "?"))


def test_the_sample_names_a_missing_input(built, tmp_path):
    done = run(built.binaries / "network/sample", tmp_path)
    assert done.returncode == 1 and "image.bin must be a file of 360 bytes" in done.stderr


def test_it_describes_its_inputs_and_outputs(outcomes):
    described = "image 2:32 1 3 6 5;ids 0:64 2;scores 2:32 2 3;is/small 6:8 2 8;"
    assert outcomes["description"] == (0, described)


def test_clones_run_in_two_threads_and_outlive_the_original(outcomes):
    assert outcomes["two threads"] == (0, "")


@pytest.mark.parametrize(("label", "message"), BAD_WEIGHTS.items())
def test_a_bad_file_of_weights_is_refused_by_name(outcomes, label, message):
    status, text = outcomes[label]
    assert status == 9 and message in text and f"/{label}" in text


@pytest.mark.parametrize(
    ("label", "status", "message"),
    [
        ("no model", 1, "run: the model is null"),
        ("null", 1, "set_input: image is null"),
        ("no name", 1, "the name is null"),
        ("unknown input", 1, "there is no input named %s%n"),
        ("unset input", 1, "the input ids has not been set"),
        ("early output", 1, "run the model first"),
        ("fused tensor", 1, "there is no stored tensor named first"),
        ("rank", 2, "image must have rank 4, not 3"),
        ("shape", 3, "axis 2 of image must have size 6, not 5"),
        ("short vector", 3, "image must have 90 elements, not 6"),
        ("dtype", 4, "image must be float32, not float64"),
        ("wrong vector", 4, "ids must be int64, not float32"),
        ("device", 5, "not on device 0 of type 2"),
        ("strides", 6, "row-major"),
        ("no such device", 7, "device 99"),
        ("bad index", 10, "an index is out of range"),
        ("bad index, synchronized", 10, "among 5 entries"),
        ("bad index, traced", 10, "among 5 entries"),
        ("bad index, profiled", 10, "among 5 entries"),
        ("output of a failed run", 1, "run the model first"),
    ],
)
def test_a_wrong_call_gets_a_code_and_a_message(outcomes, label, status, message):
    assert outcomes[label][0] == status and message in outcomes[label][1]
