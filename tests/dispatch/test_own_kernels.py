import json
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import autotune
from autotune import Error, Split, devices, ops, read_log
from autotune.catalogue import user_file
from autotune.cli.progress import speed
from autotune.export import export
from autotune.measure.case import Case
from autotune.measure.session import Session
from autotune.templates import templates_for
from tests import cuda_standin
from tests.export import projects
from tests.kernels import SCALE, scale
from tests.logs import log_line, write_log
from tests.manual import write_examples
from tests.support import CPU, ROOT, fault, require

VECTOR = (64,), "float32"
SLOW = pytest.mark.slow
SMALL = """
from axpy import axpy_of
from moments import moments_of
from stencil import stencil_of
from row_sums import row_sums_of
row_sums = row_sums_of(12)
examples = [axpy_of(300), moments_of(300), stencil_of(16)]
"""


@pytest.fixture
def examples(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (write_examples("own-kernels.md", tmp_path) / "small.py").write_text(SMALL)
    yield f"{tmp_path}/small.py:examples"
    for name in "axpy", "moments", "stencil", "row_sums":
        sys.modules.pop(name, None)


def mixed(body="", **changes):
    """A scalar of each kind, an array in place, one more output, and dynamic shared memory."""
    source = f"""
    __kernel void mixed(float a, __global const float *x, __global float *y, long k, double d,
                        __global int *count, __local float *spare) {{
        const int i = get_global_id(0);
        spare[0] = a * x[i];
        {body or "y[i] = y[i] * 4 + spare[0] + d; count[i] = (k >> 32) + i;"}
    }}"""
    arguments = {
        "inputs": {"a": "float32", "x": VECTOR, "y": VECTOR, "k": np.int64(-3 << 32), "d": float},
        "outputs": {"count": ((64,), "int32"), "y": VECTOR},
        "knobs": {"V": [1]},
        "launch": lambda knobs: (64, 1, 4),
        "reference": lambda a, x, y, k, d: ((k >> 32) + np.arange(64), 4 * y + a * x + d),
    }
    return ops.custom(name="mixed", source=source, **arguments | changes)


@pytest.mark.parametrize("number", range(3))
def test_the_manuals_examples_are_right(examples, number):
    assert fault(user_file.load(examples)[number], CPU) is None


@SLOW
@pytest.mark.parametrize("target", [CPU, "cuda"])
def test_the_manuals_examples_tune(examples, cli, target):
    flags = ["tune", "--custom", examples, "--target", target, "--trials", 6, "--timeout", 60]
    if target == "cuda":
        done = cuda_standin.python("-m", "autotune", *flags, "--json")
        out, err = done.stdout, done.stderr
    else:
        _, out, err = cli(*flags, "--json")
    records = read_log(json.loads(out or pytest.fail(err))["log"])
    assert {record.operator_names[1] for record in records} == {"axpy", "moments", "stencil"}
    assert [record.message for record in records if record.error] == []


@pytest.mark.parametrize("target", [CPU, pytest.param("llvm", marks=SLOW)])
def test_a_split_reaches_the_source_and_lends_its_inner_factors(examples, tmp_path, target):
    twelve = user_file.load_one(examples.replace(":examples", ":row_sums"))
    assert twelve.flops == 384 and fault(twelve, target, config={"ROWS": [2, 2, 3]}) is None
    placed = devices.require_device(target)[0]
    log = write_log(tmp_path / "a.log", log_line(1.0, {"ROWS": [2, 2, 3]}, twelve, placed))
    longer = sys.modules["row_sums"].row_sums_of(30)
    assert autotune.build(longer, target, logs=log).config == {"ROWS": [5, 2, 3]}


def test_each_kind_of_target_gets_its_own_source_launch_and_options():
    def program(workload, target):
        return templates_for(workload, autotune.Target(target))[0].program({"V": 1})

    by_kind = {
        "source": {"cuda": "for_cuda", "opencl": "for_opencl"},
        "launch": {
            "cuda": lambda k: (2, 32),
            "opencl": lambda k: (4, 16),
            "llvm": lambda k: (64, 1),
        },
        "options": {"cuda": "--use_fast_math"},
    }
    for target, text, threads in ("cuda", "cuda", 32), ("rocm", "cuda", 32), ("llvm", "opencl", 1):
        made = program(scale(**by_kind), target)
        assert f"for_{text}" in made.source and made.launches[0].threads == threads
        assert ("fast_math" in made.source) == (target == "cuda")
    edited = by_kind | {"source": {"cuda": "for_cuda", "opencl": "edited"}}
    assert scale(**by_kind).key == scale(**by_kind, flops=5).key != scale(**edited).key


def test_flops_give_the_speed_its_unit():
    assert speed(scale(flops=2e9), 0.5) == "4.0 GFLOP/s" and speed(scale(), 1e-6) == "8.2 GB/s"


TOO_BIG = """
from autotune import ops
source = '''extern "C" __global__ void twice(const float *x, float *out) {
    __shared__ volatile float staged[WORDS];
    staged[threadIdx.x * (WORDS / 4)] = x[threadIdx.x];
    out[threadIdx.x] = 2 * staged[threadIdx.x * (WORDS / 4)];
}'''
twice = ops.custom(
    name="twice", source=source, inputs={"x": ((4,), "float32")}, output=((4,), "float32"),
    knobs={"WORDS": [*range(20_000, 20_009), 8]}, launch=lambda k: (1, 4),
    reference=lambda x: 2 * x,
)
"""


@SLOW
def test_a_config_that_the_compiler_finds_too_big_costs_no_trial(tmp_path):
    (tmp_path / "big.py").write_text(TOO_BIG)
    flags = ["--custom", f"{tmp_path}/big.py:twice", "--trials", 1, "--tuner", "grid", "--json"]
    done = cuda_standin.python("-m", "autotune", "tune", "--target", "cuda", *flags)
    [result] = json.loads(done.stdout or pytest.fail(done.stderr))["results"]
    assert (result["config"], result["trials"]) == ({"WORDS": 8}, 1)


@SLOW
def test_the_manuals_call(examples, tmp_path):
    assert subprocess.check_output([sys.executable, tmp_path / "use_axpy.py"]) == b"3.0\n"


@pytest.mark.parametrize("target", [CPU, pytest.param("llvm", marks=SLOW)])
def test_every_way_of_calling(target):
    require(devices.discover(target.split()[0])[0], target)
    assert fault(mixed(), target) is None
    kernel, x = autotune.build(mixed(), target), np.arange(64, dtype=np.float32)
    counted, expected = np.arange(64) + 5, 4 + 2 * x + 0.5

    y = np.ones(128, np.float32)
    count, changed = kernel(2, x, y[::2], 5 << 32, 0.5)
    assert (count == counted).all() and (y[::2] == expected).all() and (y[1::2] == 1).all()
    assert changed.base is y

    y, count = np.ones(64, np.float32), np.zeros(64, np.int32)
    assert kernel.bind(a=2, k=5 << 32, x=x)(y, 0.5, out=count)[0] is count
    assert (count == counted).all() and (y == expected).all()

    on_device = kernel.device.to_device(np.ones(64, np.float32))
    count, changed = kernel(2.0, x, on_device, np.int64(5 << 32), 0.5)
    assert changed is on_device and (count.get() == counted).all()
    assert (on_device.get() == expected).all()


def test_a_wrong_call_is_named():
    kernel, (x, y) = autotune.build(mixed(), CPU), np.ones((2, 64), np.float32)
    for call, cause in [
        (lambda: kernel(x, x, y, 1, 1), "a takes one number that fits float32"),
        (lambda: kernel(1, x, y, 1.5, 1), "k takes one number that fits int64"),
        (lambda: kernel(1, x, y, 1 << 63, 1), "k takes one number that fits int64"),
        (lambda: kernel(1, y, y, 1, 1), "y must not share its memory with x"),
        (lambda: kernel(1, x, y, 1, 1, out=y.view(np.int32)), "must not share its memory"),
        (lambda: kernel(1, x, np.broadcast_to(y[0], 64), 1, 1), "y is read-only"),
        (lambda: kernel(1, x, y, 1, 1, out=(x, y)), r"not inputs: \(count\)"),
        (lambda: kernel(1, x), r"takes \(a, x, y, k, d\)"),
        (lambda: kernel.bind(y=y), "cannot be bound"),
    ]:
        with pytest.raises(Error, match=cause):
            call()
    assert (y == 1).all()


def test_each_timed_call_starts_from_the_same_values(monkeypatch):
    """Left alone, y would be infinite after 64 calls."""
    target, info = devices.require_device(CPU)
    session, case, seen = Session(info.id), Case.of(mixed()), []
    session.load(case)
    session.compile(0, templates_for(mixed(), target)[0].program({"V": 1}), target)
    assert not session.check(0, 60, 60).error and not session.check(0, 60, 60).error
    device = devices.open_device(info)

    def time(enqueue, calls):
        for _ in range(calls):
            enqueue()
            device.read(enqueue.args[0]["y"], y := np.empty(64, np.float32))
            seen.append(y)
        return 1e-6

    monkeypatch.setattr(device, "time", time)
    session.time(0, 0.04, np.inf)
    assert len(seen) > 6 and np.allclose(seen, case.outputs["y"].values, atol=1e-4)


@pytest.mark.parametrize(
    ("workload", "cause"),
    [
        (scale(launch=lambda knobs: (63, 16)), "16 of 1024 values are wrong: out[1008] was never"),
        (scale(fault="y[i] = sqrt(-1 - fabs(x[i]));"), "out[0] is nan"),
        (mixed("y[i] = y[i] * 4 + spare[0] + d;"), "64 of 64 values are wrong: count[0] was never"),
    ],
    ids=["float", "computed", "integer"],
)
def test_poison_is_told_from_a_wrong_value(workload, cause):
    assert cause in fault(workload, CPU)


@pytest.mark.parametrize(
    ("a", "cause"),
    [
        (((1,), "float32"), "float, but a is an array"),
        ("int32", "float, but a is a scalar of int32"),
    ],
)
def test_a_parameter_of_another_kind_is_named(a, cause):
    inputs = {"a": a, "x": VECTOR, "y": VECTOR, "k": "int64", "d": "float64"}
    with pytest.raises(Error, match=f"parameter 1 of mixed is {cause}"):
        autotune.build(mixed(inputs=inputs), CPU)


def test_indices_bfloat16_options_and_a_tolerance_for_each_output():
    def gather(**changes):
        return ops.custom(
            name="gather",
            source="""__kernel void gather(__global const ushort *x, __global const int *at,
                                           __global ushort *y, __global float *rough) {
                const int i = get_global_id(0);
                y[i] = x[at[i]];
                rough[i] = as_float((uint)y[i] << 16) * ROUGH * __FAST_RELAXED_MATH__;
            }""",
            options=["-DROUGH=1.02f", "-cl-fast-relaxed-math"],
            inputs={"x": ((64,), "bfloat16"), "at": ((64,), "int32")},
            outputs={"y": ((64,), "bfloat16"), "rough": VECTOR},
            knobs={},
            launch=lambda knobs: {"blocks": 4, "threads": 16},
            make_inputs=lambda random: {"at": random.permutation(64)},
            reference=lambda x, at: {"rough": x[at], "y": x[at]},
            **changes,
        )

    assert "rough[" in fault(gather(tolerance={"y": 0.5}), CPU)
    assert fault(gather(tolerance={"y": 0, "rough": 0.03}), CPU) is None


def test_an_edited_header_is_compiled_and_is_no_longer_tuned(tmp_path):
    target, x = devices.require_device(CPU)[0], np.ones(1024, np.float32)
    (tmp_path / "k.cl").write_text('#include "factor.h"' + SCALE.replace("2 *", "FACTOR *"))

    def with_factor(factor):
        (tmp_path / "factor.h").write_text(f"#define FACTOR {factor}\n#define FAULT")
        return scale(source=tmp_path / "k.cl")

    log = write_log(tmp_path / "a.log", log_line(1.0, 1, with_factor(2), target))
    assert autotune.build(with_factor(2), CPU, logs=log, require="tuned")(x)[0] == 2
    with pytest.raises(Error, match=r"no tuned record .* autotune\.tune\(workload, 'opencl"):
        autotune.build(with_factor(3), CPU, logs=log, require="tuned")
    edited = autotune.build(with_factor(3), CPU, logs=log)
    assert (edited.origin, edited.config, edited(x)[0]) == ("adapted", {"V": 4}, 3)


def test_a_record_from_before_headers_were_read_still_serves(tmp_path):
    target = devices.require_device(CPU)[0]
    (tmp_path / "none.h").write_text("")
    workload = scale(fault='\n#include "none.h"', include_dirs=tmp_path)
    released = replace(workload, text=workload.source, headers=())
    log = write_log(tmp_path / "a.log", log_line(1.0, 1, released, target))
    assert autotune.build(workload, CPU, logs=log, require="tuned").config == {"V": 4}


def test_the_commands_adapt_from_the_nearest_size(examples, cli, tmp_path):
    target, axpy = devices.require_device(CPU)[0], user_file.load(examples)[0]
    axpy_of = sys.modules["axpy"].axpy_of
    near, far = {"THREADS": 128, "ITEMS": 2}, {"THREADS": 256, "ITEMS": 8}
    lines = log_line(1.0, far, axpy_of(90000), target), log_line(2.0, near, axpy_of(500), target)
    log = write_log(tmp_path / "a.log", *lines)
    flags = ["--custom", f"{examples}[0]", "--target", CPU]
    explained = cli("explain", *flags, "--logs", log)[1]
    assert "adapted" in explained and json.dumps(near) in explained and str(axpy) in explained
    assert f"autotune tune --custom '{examples}[0]'" in explained
    assert "custom: 12 configs" in cli("space", *flags)[1]
    assert "name one" in cli("space", "--custom", examples)[2]
    shown = "axpy(int32=500, float32, float32[500], float32[500]) -> float32[500]"
    assert shown in cli("logs", "show", log)[1]


ON_THE_STAND_IN = """
import ctypes, pathlib, sys
from tests.export.cuda_caller import accept_fatbins, cuda_standin
sample = pathlib.Path(sys.argv[1])
accept_fatbins(sample.parents[1])
cuda_standin.install()
sys.exit(ctypes.CDLL(sample).main(2, (ctypes.c_char_p * 2)(b"", sys.argv[2].encode())))
"""


@SLOW
@pytest.mark.parametrize("target", [CPU, "llvm"])
def test_an_export_is_right(examples, tmp_path, target):
    body = "y[i] = y[i] * 4 + spare[0] + d; count[i] = (k >> 32) + i * __FAST_RELAXED_MATH__;"
    workloads = [mixed(body, options="-cl-fast-relaxed-math"), ops.dense((3, 5), (4, 5))]
    if target == CPU:
        projects.require_opencl_headers()
        workloads += user_file.load(examples)
    manifest = export(workloads, tmp_path / "lib", target)
    built = projects.build(tmp_path / "lib", *[projects.clang_option()] if target != CPU else [])
    projects.check_sample(built / "sample", manifest, workloads, tmp_path)


@SLOW
def test_an_export_is_right_on_the_stand_in(examples, tmp_path, monkeypatch):
    require(shutil.which("nvcc") and cuda_standin.available(), f"nvcc, {cuda_standin.NEEDS}")
    workloads = user_file.load(examples)[:2]
    manifest = export(workloads, tmp_path / "lib", "cuda -model=h100 -arch=sm_90")
    built = projects.build(tmp_path / "lib", flags=f"{projects.STRICT} -fPIC")
    sample, linked = built / "sample.so", [*built.rglob("sample.cpp.o"), *built.glob("*.a")]
    projects.succeeds("g++", "-shared", *linked, "-o", sample)
    monkeypatch.chdir(ROOT)
    run = partial(projects.succeeds, sys.executable, "-c", ON_THE_STAND_IN)
    projects.check_sample(sample, manifest, workloads, tmp_path, run)


def test_export_from_the_named_logs_alone(examples, cli, home, tmp_path):
    target, axpy = devices.require_device(CPU)[0], user_file.load(examples)[0]
    store = write_log(home / "tuned.log", log_line(1.0, 1, axpy, target))
    flags = ["export", "--custom", f"{examples}[0]", "--target", CPU, "--out", tmp_path / "lib"]
    flags += ["--require", "tuned", "--only-logs", "--logs"]
    assert "no tuned record" in cli(*flags, write_log(tmp_path / "a.log", log_line(1.0)))[2]
    assert "tuned_custom_axpy" in cli(*flags, store)[1]
    declared = "int32_t n_, float a_, const DLTensor *x_, DLTensor *y_);"
    assert declared in (tmp_path / "lib/include/tuned/kernels.h").read_text()


@SLOW
def test_bench(examples, cli):
    _, out, err = cli("bench", "--custom", examples, "--target", CPU, "--rounds", 1, "--json")
    results = json.loads(out)["results"]
    assert [each["name"] for each in results] == [
        "axpy 300",
        "moments 300 1",
        "stencil 18x18 16x16",
    ]
    assert all(each["samples"] and "source" not in each["workload"] for each in results), err


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"source": "scale.cl"}, r"give Path\('scale.cl'\)"),
        ({"source": Path("absent.cl")}, "cannot read the source absent.cl"),
        ({"outputs": {"y": VECTOR}}, "either output="),
        ({"output": None, "outputs": {"x": VECTOR}}, "must be the same array"),
        ({"options": ["-O3\nint x;"]}, "options takes a compiler's"),
        ({"include_dirs": "absent"}, "no include folder absent"),
        ({"tolerance": {"ou": 1}}, "did you mean 'out'"),
        ({"temporaries": {"x": VECTOR}}, "x names an input"),
        ({"launch": lambda k: {"blocks": 1, "thread": 1}}, "did you mean 'threads'"),
        ({"launch": lambda k: [{"blocks": 1, "threads": 1, "arguments": ["z"]}]}, "argument"),
        ({"launch": lambda k: (1, 1, 1 << 40)}, "no config"),
        ({"make_inputs": lambda random: {"xx": 0}}, "did you mean 'x'"),
        ({"restrict": lambda k: False}, "no config .* that restrict= allows"),
        ({"source": {"cuda": SCALE}}, "a source for cuda and hip, but none for opencl"),
        ({"source": {"opncl": SCALE}}, "did you mean 'opencl'"),
        ({"knobs": {"V": Split(8, 0)}}, "at least 1"),
        ({"knobs": {"V": Split(2**30, 16)}}, "too many splits"),
        ({"knobs": {"V": Split(8, 2), "V_1": [1]}}, "V_1 is a factor of the split V"),
        ({"flops": "many"}, "flops takes"),
        ({"reference": lambda x: None}, "reference"),
    ],
)
def test_a_mistake_is_named(changes, cause):
    with pytest.raises(Error, match=cause):
        fault(scale(**changes), CPU)
