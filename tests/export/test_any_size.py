"""A network's library takes any size, and each branch of an If on an input."""

import shutil
from pathlib import Path
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

from autotune.dispatch import log_sources
from autotune.export.arithmetic import Arithmetic
from autotune.export.literals import braced
from autotune.export.model import export_model
from autotune.extent import at, maximum, minimum, symbol
from tests.export import projects
from tests.export.networks import manifest_of
from tests.export.projects import SANITIZED, build, clang_option, outcomes_of, run, succeeds
from tests.export.sized_networks import check_sample, decoder, decoder_inputs, needs_a_size
from tests.graph.networks import ANY_CPU, inputs_for, model, saved
from tests.support import CPU, ROOT, require

CALLER = """
add_executable(caller sized_caller.cpp)
target_link_libraries(caller tuned_model)
"""
EVALUATOR = """
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
typedef int DLDataType, launch;
#include "sizes.h.j2"
static const struct operation rows[] = ROWS;
int main(int argc, char **argv) {
    enum { COUNT = sizeof rows / sizeof *rows };
    int64_t sizes[COUNT], symbols[] = {atoll(argv[1]), atoll(argv[argc - 1])};
    if (evaluate(&(struct schedule){.operations = rows, .size_count = COUNT}, symbols, sizes))
        for (int i = 0; i < COUNT; i++) printf("%lld ", (long long)sizes[i]);
}
"""
A, B = symbol("a"), symbol("b")


def exported(folder, proto, target=ANY_CPU, **shapes):
    path = saved(proto, folder / "m.onnx")
    export_model(path, folder / "net", target, None, log_sources(None), shapes, "tuned", None)
    return folder / "net"


@pytest.fixture(scope="module", params=["llvm", CPU])
def built(request, tmp_path_factory):
    project = exported(tmp_path_factory.mktemp("decoder"), decoder(), request.param)
    shutil.copy(Path(__file__).with_name("sized_caller.cpp"), project)
    with (project / "CMakeLists.txt").open("a") as file:
        file.write(CALLER)
    if request.param == CPU:
        projects.require_opencl_headers()
        binaries = build(project)
    else:
        binaries = build(project, clang_option("tuned", "-fsanitize=address"), flags=SANITIZED)
    outcomes = outcomes_of(binaries / "caller", project / "tuned.weights")
    return SimpleNamespace(project=project, sample=binaries / "sample", outcomes=outcomes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes", [(1, 1, 0, True), (3, 7, 13, True), (2, 9, 0, False), (0, 2, 3, True), (2, 0, 5, True)]
)
def test_the_sample_agrees_with_onnx_runtime(built, sizes, tmp_path):
    inputs, proto = decoder_inputs(*sizes), decoder()
    stored = check_sample(
        lambda *words: succeeds(built.sample, *words), built.project, proto, inputs, tmp_path / "in"
    )
    [table] = [each for each in proto.graph.initializer if each.name == "table"]
    rows = np.frombuffer(table.raw_data, np.float32).reshape(11, 8)[inputs["ids"]]
    np.testing.assert_array_equal(stored["rows"], rows, strict=True)


@pytest.mark.slow
def test_the_sample_has_sizes_of_its_own_and_names_its_symbols(built):
    assert "a whole call" in succeeds(built.sample)
    assert "[batch=SIZE] [length=SIZE]" in run(built.sample, "--help").stderr
    assert "batch=-1 does not give a size" in run(built.sample, "batch=-1").stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("label", "status", "message"),
    [
        ("early shape", 1, "prepare or run the model first"),
        ("early output", 1, "run the model first"),
        ("disagreement", 3, "on batch: it is 2 along axis 0 of ids, but 3 along axis 0 of mask"),
        ("output of a refused run", 1, "run the model first"),
        (
            "sum",
            3,
            "1 of mask must have a size that is length + past_s_n_error, here 7, not 8",
        ),
        ("fixed axis", 3, "axis 2 of past must have size 8, not 9"),
        ("negative", 3, "axis 1 of past must have a size from 0 to 2147483647, not -1"),
        ("long axis", 3, "not 2147483648"),
        ("many elements", 3, "past has over 2000000000 elements"),
        ("rank", 2, "past must have rank 3, not 2"),
        ("no shape", 3, "give set_input its shape"),
        ("short vector", 3, "mask must have 14 elements, not 13"),
        ("condition", 3, "length=10, past_s_n_error=0, total=10: the node 'places' needs 9"),
        ("bad index", 10, "in the node 'rows', which chooses among 11 entries"),
        ("small output", 3, "axis 1 of y must have size 2, not 1"),
    ],
)
def test_a_wrong_call_gets_a_code_and_a_message(built, label, status, message):
    assert built.outcomes[label][0] == status and message in built.outcomes[label][1]


@pytest.mark.slow
def test_sizes_must_be_multiples_of_a_stride_and_within_what_kernels_index(tmp_path):
    graph = """(float[a, 1] x, float[b] z) => (y) {
        evens = Slice(z, zero, far, zero, two)
        doubled = Concat <axis = 0> (evens, evens)
        row = Add(z, doubled)
        y = Add(x, row) }"""
    proto = model(graph, zero=np.int64([0]), two=np.int64([2]), far=np.int64([2**63 - 1]))
    sample = build(project := exported(tmp_path, proto, "llvm"), clang_option()) / "sample"
    inputs = inputs_for({"x": ((3, 1), "float32"), "z": ((14,), "float32")})
    check_sample(lambda *words: succeeds(sample, *words), project, proto, inputs, tmp_path / "in")
    assert "axis 0 of z must have a size that is a multiple of 2" in run(sample, "b=7").stderr
    refusal = run(sample, "a=50000", "b=50000").stderr
    assert "cannot take a=50000, b=50000" in refusal and "elements passes 2,000,000,000" in refusal


@pytest.mark.slow
def test_fixed_sizes_may_suit_only_one_branch(tmp_path):
    shapes = {"ids": (1, 4), "past": (1, 2, 8), "mask": (1, 5)}
    project = exported(tmp_path, proto := decoder(with_product=False), "llvm", **shapes)
    sample, folder = build(project, clang_option()) / "sample", tmp_path / "in"
    inputs = decoder_inputs(1, 4, 2, False) | {"mask": np.ones((1, 5), np.float32)}
    check_sample(lambda *words: succeeds(sample, *words), project, proto, inputs, folder)
    np.array([True]).tofile(folder / "cached.bin")
    assert "this branch does not take the library's sizes" in run(sample, folder).stderr


def test_c_works_out_extents_as_python_does(tmp_path):
    require(shutil.which("gcc"), "gcc")
    random, extents = Random(0), [A, B, A - 7, 3 - B, A * A * B]
    operations = [minimum, maximum, lambda x, y: x - y, lambda x, y: x // maximum(y, 1)]
    for _ in range(60):
        x, y = random.choice(extents), random.choice([*extents[:4], 2, 5])
        extents.append(random.choice(operations)(x, y))
    extents.append((A - 7) // B)
    arithmetic = Arithmetic(["a", "b"], {})
    rows = arithmetic.rows_of(extents)
    source = EVALUATOR.replace("ROWS", braced(map(braced, arithmetic.rows)))
    (tmp_path / "main.c").write_text(source)
    flags = f"-I{ROOT}/autotune/export/files/model", "-ftrapv", "-o", tmp_path / "main"
    succeeds("gcc", tmp_path / "main.c", *flags)
    for a, b in (0, 0), (1, 4), (3, 2), (13, 0), (1009, 31):
        sizes = [*map(int, succeeds(tmp_path / "main", a, b).split())]
        assert [sizes[row] for row in rows] == at(extents, {"a": a, "b": b})
    assert not succeeds(tmp_path / "main", 2**31 - 1, 3), "a * a * b overflows"


def test_the_branches_share_one_set_of_weights_and_names_stay_text(tmp_path):
    manifest = manifest_of(project := exported(tmp_path, decoder()))
    assert [each["shape"] for each in manifest["outputs"]] == [
        ["batch", "length", 24],
        ["batch", None, 8],
    ]
    sizes = manifest["symbols"]
    assert sizes["total"] == sizes["length"] + sizes["past_s_n_error"]
    assert (project / "tuned.weights").stat().st_size == 48 + 4 * 8 * (11 + 9 + 24)
    for file in project.rglob("*.*"):
        assert not any(text in file.read_bytes() for text in (b'past*/"', b"%s%n", b"??/"))


def test_a_given_shape_fixes_only_its_own_symbols(tmp_path):
    manifest = manifest_of(exported(tmp_path, decoder(), ids=(2, 3)))
    assert list(manifest["symbols"]) == ["past_s_n_error", "total"]
    assert manifest["outputs"][0]["shape"] == [2, 3, 24]


def test_a_symbol_that_cannot_be_carried_names_its_node(cli, tmp_path):
    flags = saved(needs_a_size(), tmp_path / "m.onnx"), "--target", ANY_CPU, "--out", tmp_path / "c"
    status, _, told = cli("compile", *flags)
    assert status == 1 and "'squeezed'" in told and "--input-shape x=N,8" in told
    assert cli("compile", *flags, "--input-shape", "1,8")[0] == 0


@pytest.mark.slow
def test_a_fixed_size_of_zero_leaves_no_step(tmp_path):
    proto = model("(float[n, 8] x) => (y) { y = MatMul(x, w) }", w=(8, 4))
    project = exported(tmp_path, proto, "llvm", x=(0, 8))
    sample = build(project, clang_option()) / "sample"
    inputs = {"x": np.zeros((0, 8), np.float32)}
    check_sample(lambda *words: succeeds(sample, *words), project, proto, inputs, tmp_path / "in")
