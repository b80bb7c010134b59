import json

import numpy as np
import pytest

import autotune
from autotune import Error, Target, read_log, read_t1
from autotune.catalogue.expression import Expression
from autotune.devices.nvrtc import compile_cuda
from autotune.errors import CompileError
from autotune.templates import templates_for
from tests.logs import log_line, write_log
from tests.support import CPU, fault

SOURCE = """
__kernel void add(__global float *c, __global const float *a, __global const float *b, int n) {
    for (int t = 0; t < tile; t++) {
        const int i = (get_group_id(0) * tile + t) * block_size_x + get_local_id(0);
        if (i < n) c[i] += kernel_tuner * a[i] + (tile == 3 ? 0 : b[i]);
    }
}"""


def array(name, access, fill, **more):
    kind = {"Type": "float", "MemoryType": "Vector", "Size": "ProblemSize[0] + max(tile) - 3"}
    return {"Name": name, **kind, "AccessType": access, "FillType": fill, **more}


def problem(**changes):
    parameters = [
        {"Name": "block_size_x", "Type": "int", "Values": "[2**i for i in range(3, 6)]"},
        {"Name": "tile", "Type": "int", "Values": "list(range(1, 4))", "Default": 2},
    ]
    specification = {
        **{"Language": "OpenCL", "KernelName": "add", "KernelFile": "add.cl"},
        **{"LocalSize": {"X": "block_size_x", "Y": "block_size_y"}, "GlobalSize": {"X": "7"}},
        **{"ProblemSize": 100, "GridDivX": ["block_size_x", "tile"]},
        "CompilerOptions": ["-std=c++11"],
        "Arguments": [
            array("c", "ReadWrite", "Constant", FillValue=1.0),
            array("a", "ReadOnly", "Generator", DataSource="i / 2"),
            array("b", "ReadOnly", "Random", FillValue=8),
            {"Name": "n", "Type": "int32", "MemoryType": "Scalar", "FillValue": 100.0},
        ],
    }
    conditions = [{"Parameters": [], "Expression": "16 <= block_size_x * tile < 32"}]
    space = {"TuningParameters": parameters, "Conditions": conditions}
    return {"ConfigurationSpace": space, "KernelSpecification": specification | changes}


@pytest.fixture
def written(tmp_path):
    def write(document, source=SOURCE, encoding="utf-8"):
        (tmp_path / "add.cl").write_text(source)
        text = document if isinstance(document, str) else json.dumps(document, indent=2)
        (tmp_path / "add.json").write_text(text, encoding, newline="\r\n")
        return tmp_path / "add.json"

    return write


def template_of(path, target=CPU):
    return templates_for(read_t1(path), Target(target))[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_knobs_a_restriction_and_a_grid(written, encoding):
    template = template_of(written(problem(), encoding=encoding))
    assert template.default == {"block_size_x": 8, "tile": 2}
    assert template.space.count() == (3, True)
    [launch] = template.program({"block_size_x": 8, "tile": 3}).launches
    assert (launch.grid, launch.block) == ((5, 1, 1), (8, 1, 1))


@pytest.mark.parametrize(("default", "first"), [("3", 3), ([3], 3), (7, 1), (None, 1)])
def test_the_default_comes_first_however_it_is_spelt(written, default, first):
    document = problem()
    document["ConfigurationSpace"]["TuningParameters"][1]["Default"] = default
    assert dict(read_t1(written(document)).knobs)["tile"][0] == first


@pytest.mark.parametrize(("kind", "blocks"), [("OpenCL", 7), ("CUDA", 50), (None, 7)])
def test_a_global_size_counts_threads_or_blocks(written, kind, blocks):
    path = written(problem(GridDivX=None, GlobalSize={"X": "100 // tile"}, GlobalSizeType=kind))
    template = template_of(path)
    assert template.program(template.default).launches[0].grid == (blocks, 1, 1)


def test_a_call_takes_the_files_arguments(written):
    c, a = np.ones(100, np.float32), np.arange(100, dtype=np.float32)
    autotune.build(read_t1(written(problem())), CPU)(c, a, a, 100)
    assert (c == 2 * a + 1).all()


def test_a_reference_comes_from_python_or_from_the_file(written, tmp_path):
    wrong = {"block_size_x": 8, "tile": 3}
    given = read_t1(written(problem()), reference=lambda c, a, b, n: a + b + c)
    document = problem(
        ReferenceArguments=[{"TargetName": "c", "FillType": "BinaryRaw", "DataSource": "c.bin"}]
    )
    document["KernelSpecification"]["Arguments"][2]["FillType"] = "Constant"
    (np.arange(100, dtype=np.float32) / 2 + 9).tofile(tmp_path / "c.bin")
    for workload in given, read_t1(written(document)):
        assert fault(workload, CPU) is None and "wrong" in fault(workload, CPU, config=wrong)


@pytest.mark.slow
def test_a_file_is_tuned_against_its_default_and_its_results_are_written(written, cli, tmp_path):
    path, log, out = written(problem()), tmp_path / "my.log", tmp_path / "results.json"
    status, shown, err = cli("tune", "--custom", path, "--target", CPU, "--log", log)
    assert status == 0 and f"autotune.read_t1('{path}')" in shown, err
    assert cli("logs", "t4", log, "--custom", path, "--out", out)[0] == 0
    results = json.loads(out.read_text())["results"]
    verdicts = {each["configuration"]["tile"]: each["invalidity"] for each in results}
    assert verdicts == {2: "correct", 1: "correct", 3: "correctness"} and len(results) == 3
    latest = [r.seconds for r in read_log(log) if r.config == results[0]["configuration"]][-1]
    assert results[0]["measurements"] == [{"name": "time", "value": 1000 * latest, "unit": "ms"}]


def test_t4_holds_one_search_and_replaces_only_its_own_kind(cli, tmp_path):
    lines = [
        log_line(np.inf, 1, timestamp=2.0),
        log_line(0.5, 0),
        log_line(0.25, 0, timestamp=3.0, is_retiming=True),
        log_line(1.0, target="cuda -model=t4"),
    ]
    log, notes = write_log(tmp_path / "a.log", *lines), write_log(tmp_path / "notes.json", "{}")
    assert "not 2; choose with" in cli("logs", "t4", log)[2]
    command = "logs", "t4", log, "--device", "v100"
    results = json.loads(cli(*command)[1])["results"]
    assert [(r["invalidity"], r["correctness"], r["times"]["runtimes"]) for r in results] == [
        ("correct", 1, [250.0]),
        ("runtime", 0, []),
    ]
    assert "would destroy" in cli(*command, "--out", log)[2]
    assert "would be lost" in cli(*command, "--out", notes)[2]
    assert [cli(*command, "--out", tmp_path / "new/r.json")[0] for _ in range(2)] == [0, 0]


CUDA = """
CONSTANT
__global__ void add(float *c, const float *a, const float *b, int n) {
    #pragma unroll loop_unroll_factor_i
    for (int i = 0; i < n; i++) c[i] += a[i] * grid_size_x;
}"""


def test_kernel_tuners_conventions_reach_a_cuda_source(written):
    document = problem(Language="CUDA", CompilerOptions=["-std=c++17", "-O3"])
    unrolling = {"Name": "loop_unroll_factor_i", "Values": [7, 0]}
    document["ConfigurationSpace"]["TuningParameters"].append(unrolling)
    document["KernelSpecification"]["Arguments"][2]["MemType"] = "Constant"

    def ptx(declaration):
        template = template_of(written(document, CUDA.replace("CONSTANT", declaration)), "cuda")
        return compile_cuda(template.program(template.default).source, 90).ptx

    assert ptx("").count("st.global") == 7 + 1
    with pytest.raises(CompileError, match="b is in __constant__ memory"):
        ptx("__constant__ float b[100];")


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ("", "not JSON"),
        ('{"cache": {}}', "T1 file: ConfigurationSpace: Field required"),
        (problem(Language="Vulkan"), "KernelSpecification.Language"),
        (problem(KernelFile="absent.cl"), "cannot read the source .*absent.cl"),
        (problem(KernelFile="add\0.cl"), "KernelSpecification.KernelFile"),
        (problem(LocalSize={"X": "threads"}), "LocalSize, 'threads', .* threads is unknown"),
        (problem(Arguments=[array("c", "ReadOnly", "Random")]), "every array is ReadOnly"),
        (problem(Arguments=[array("c", "WriteOnly", "Script")]), "Arguments.0.FillType"),
        (problem(Arguments=[array("c", "WriteOnly", "Random", Size="10**12")]), "elements"),
        (problem(Arguments=[array("c", "WriteOnly", "Random")] * 2), "one name"),
        (problem(ReferenceArguments=[{"TargetName": "cc"}]), "did you mean 'c'"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(written, document, cause):
    with pytest.raises(Error, match=f"add.json: .*{cause}"):
        read_t1(written(document))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("[1, 2] + list(range(32, 96 + 1, 32))", [1, 2, 32, 64, 96]),
        ("[i * j for i in (1, 2) for j in range(x) if j % 4 == 1]", [1, 5, 2, 10]),
        (" not (x == 6 and 1 < x <= 5) or 1 / 0", True),
        ("x % (x * 2 / 8) == 0 if x in [5, 6] else 9", True),
        ("math.ceil(x / 4) << 2 | -~2", 11),
        ("[sum(x for x in range(4)), x]", [6, 6]),
        ("['a', true][0]", "a"),
    ],
)
def test_an_expression_means_what_it_does_in_python(text, value):
    assert Expression("it", text, ["x"])({"x": 6}) == value


@pytest.mark.parametrize(
    "text",
    [
        *("__import__('os')", "open('made', 'w')", "x.real", "math.__dict__", "(lambda: 1)()"),
        *("f'{x}'", "[max][0](1, 2)", "max(1, 2, key=abs)", "(y := 1)", "[1 for x[0] in [1]]"),
        *("9**9**9", "1 << 10**9", "pow(7, 10**9)", "(2**200) * (2**200)", "1e308**2", "1 // 0"),
        *("list(range(10**12))", "[0] * 10**9", "'a' * 10**9", "'%999999999d' % 1", "[[1]]"),
        "[0 for i in range(50000) for j in range(50000) if 0]",
        pytest.param("-" * 5000 + "1", id="deep"),
        pytest.param("1" + "+1" * 20000, id="long"),
    ],
)
def test_an_expression_is_never_run_and_is_bounded(text, monkeypatch):
    monkeypatch.setattr("autotune.catalogue.expression._MOST_STEPS", 150_000)
    with pytest.raises(Error, match="cannot be"):
        Expression("it", text, ["x"])({"x": 6})
