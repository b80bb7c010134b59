import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl
import pytest

import autotune
from autotune import Error, devices, ops
from autotune.dispatch.advice import tune_command
from autotune.measure.mismatch import mismatch
from autotune.records import ErrorNumber
from autotune.templates import templates_for
from tests.kernels import unruly
from tests.logs import log_line, write_log
from tests.support import CPU, GPU

LAYER = ops.conv2d((1, 5, 9, 9), (7, 5, 3, 3), padding=1, bias=True, activation="relu")
X, W, B = LAYER.make_inputs(np.random.default_rng(0))


@pytest.fixture(scope="module")
def kernel():
    return autotune.build(LAYER, CPU)


def test_every_way_of_calling_gives_the_same_bits(kernel):
    y = kernel(X, W, B)
    assert mismatch(y, LAYER.reference(X, W, B), 1e-4) is None
    layer, device = kernel.bind(weight=W, bias=B), kernel.device
    dx, dy = device.to_device(X), device.to_device(np.zeros_like(y))
    strided, read_only = np.zeros((1, 7, 9, 18), np.float32)[..., ::2], X.copy()
    read_only.flags.writeable = False
    assert layer(dx, out=dy) is dy and layer(X, out=strided) is strided
    others = [dy.get(), strided, layer(dx).get(), layer(read_only), kernel.bind(bias=B)(X, W)]
    others.append(kernel(np.asfortranarray(X), W[::-1].copy()[::-1], B))
    for other in others:
        np.testing.assert_array_equal(other, y)


def test_a_bound_weight_is_a_copy_of_its_own(kernel):
    weight = W.copy()
    layer, other = kernel.bind(weight=weight), kernel.bind(weight=-W)
    weight[:] = 0
    np.testing.assert_array_equal(other(X, B), kernel(X, -W, B))
    np.testing.assert_array_equal(layer(X, B), kernel(X, W, B))


def test_threads_can_share_a_kernel(kernel):
    expected = [kernel(X, W * n, B) for n in range(32)]
    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_array_equal(
            list(threads.map(lambda n: kernel(X, W * n, B), range(32))), expected
        )


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda k: k(X, W), r"takes \(data, weight, bias\)"),
        (lambda k: k(X[0], W, B), r"data must have the shape \(1, 5, 9, 9\)"),
        (lambda k: k(X, W.astype(float), B), "weight must have the dtype float32, not float64"),
        (lambda k: k(X, W, list(B)), "must be an array"),
        (lambda k: k(X, W, B, out=B.copy()), "out must have the shape"),
        (lambda k: k(k.device.to_device(X.astype("int32")), W, B), "dtype float32"),
        (lambda k: k.bind(weights=W), "did you mean 'weight'"),
        (lambda k: autotune.build(LAYER, CPU, require="tuned"), "run: autotune tune conv2d"),
        (lambda k: autotune.build(LAYER, CPU, config={**k.config, "x": 1}), "unknown knob 'x'"),
        (lambda k: autotune.build(LAYER, CPU, template="conv2d_nchw.cuda"), "does not apply"),
        (lambda k: autotune.build(LAYER, CPU, logs=["no.log"]), "there is no log no.log"),
        (lambda k: autotune.build("conv2d", CPU), "expected a workload"),
    ],
)
def test_a_mistake_is_named(kernel, call, cause):
    with pytest.raises(Error, match=cause):
        call(kernel)


def test_a_pinned_config_is_given(kernel):
    pinned = autotune.build(LAYER, CPU, config=kernel.config, require="tuned")
    assert (pinned.origin, pinned.source) == ("given", kernel.source)


def test_a_choice_that_fails_to_compile_gives_way_to_the_next(tmp_path):
    workload, target = unruly(1, 0), devices.require_device(CPU)[0]
    lines = [log_line(2.0 - m, {"V": 1, "MODE": m}, workload, target) for m in (0, 1)]
    kernel = autotune.build(workload, CPU, logs=write_log(tmp_path / "a.log", *lines))
    assert (kernel.origin, kernel.config["MODE"]) == ("tuned", 0)


@pytest.mark.parametrize(
    "workload",
    [
        LAYER.without_epilogue(),
        ops.softmax((2, 3), axis=0, log=True),
        ops.reduce((2, 3), axis=1, op="max", keepdims=True),
    ],
)
def test_the_suggested_command_names_that_very_workload(cli, workload):
    _, _, *flags = shlex.split(tune_command(workload, autotune.Target(CPU)))
    assert f"workload    {workload}\n" in cli("explain", *flags)[1]


SCRIPT = """
import sys, numpy, autotune
for columns in 3, 4:
    kernel = autotune.build(autotune.ops.reduce((2, columns), axis=1), "opencl")
print(kernel(numpy.ones((2, 4), "float32")), {"xgboost", "pandas", "onnx"} & set(sys.modules))
"""


def run_script(**variables):
    unset = ("POCL_CACHE_DIR", "AUTOTUNE_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME")
    environment = {k: v for k, v in os.environ.items() if k not in unset} | variables
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True
    )
    assert done.stdout == "[4. 4.] set()\n", done.stderr
    return done.stderr


def test_with_no_writable_home_it_builds_and_gives_one_notice():
    [notice] = run_script(HOME="/dev/null/home").splitlines()
    assert "is untuned" in notice and "autotune tune reduce --data 2,3 --axis 1" in notice


def test_compiled_kernels_are_cached_and_damage_to_the_cache_is_survived(home, tmp_path):
    run_script(AUTOTUNE_HOME=str(home))
    broken_linker = tmp_path / "ld"
    broken_linker.write_text("#!/bin/sh\nexit 1\n")
    broken_linker.chmod(0o755)
    run_script(AUTOTUNE_HOME=str(home), PATH=str(tmp_path))
    for entry in (home / "cache/entries").iterdir():
        entry.write_bytes(entry.read_bytes()[:-9] + b"corrupted")
    run_script(AUTOTUNE_HOME=str(home))


def test_a_config_on_record_as_wrong_is_not_built():
    with pytest.raises(Error, match="wrong answer"):
        autotune.tune(unruly(2), CPU)
    with pytest.raises(Error, match=r"tuned\.log:1 records a wrong answer"):
        autotune.build(unruly(2), CPU)


@pytest.mark.parametrize("outside_the_key", [{"scale": 0.3}, {"activation": "relu"}])
def test_a_wrong_answer_holds_for_every_workload_of_its_key(tmp_path, outside_the_key):
    layer = ops.attention(*[(1, 2, 32, 16)] * 3, **outside_the_key)
    target, info = devices.require_device(CPU)
    fields = {"runtime": info.runtime, "error": ErrorNumber.WRONG_ANSWER}
    lines = [
        log_line(np.inf, each.default, layer.canonical(), target, each.name, **fields)
        for each in templates_for(layer, target)
    ]
    with pytest.raises(Error, match="records a wrong answer"):
        autotune.build(layer, CPU, logs=[write_log(tmp_path / "a.log", *lines)], only_logs=True)


def test_out_cannot_be_a_view_of_an_input():
    kernel = autotune.build(ops.softmax((4, 4)), CPU)
    data = kernel.device.to_device(np.ones((4, 4), np.float32))
    with pytest.raises(Error, match="must not share"):
        kernel(data, out=data.view())


def test_out_cannot_be_a_bound_input():
    kernel = autotune.build(ops.softmax((4, 4)), CPU)
    data = kernel.device.to_device(np.ones((4, 4), np.float32))
    with pytest.raises(Error, match="out must not share its memory with data"):
        kernel.bind(data=data)(out=data)


def test_a_weight_on_the_device_is_packed_once_and_only_for_the_bound_kernel(monkeypatch):
    workload, allocated = ops.dense((40, 32), (48, 32)), []
    x, w = workload.make_inputs(np.random.default_rng(0))
    device = devices.open_device(devices.require_device("llvm")[1])
    weight, allocate = device.to_device(w), device.allocate
    monkeypatch.setattr(device, "allocate", lambda n: allocated.append(n) or allocate(n))
    layer = autotune.build(workload, "llvm").bind(weight=weight)
    assert len(allocated) == 1
    weight.set(0 * w)
    assert mismatch(layer(x), workload.reference(x, w), 1e-4) is None


def test_only_logs_reads_neither_the_store_nor_the_environment(cli, home, tmp_path, monkeypatch):
    target, workload = devices.require_device(CPU)[0], ops.softmax((4, 32))
    line = log_line(1e-3, workload=workload, target=target)
    write_log(home / "tuned.log", line)
    monkeypatch.setenv("AUTOTUNE_LOGS", str(write_log(tmp_path / "other.log", line)))
    release = write_log(tmp_path / "release.log", log_line(1e-3))
    assert autotune.build(workload, CPU, logs=release, require="tuned").origin == "tuned"
    with pytest.raises(Error, match="has no tuned record"):
        autotune.build(workload, CPU, logs=release, only_logs=True, require="tuned")
    flags = ["explain", "softmax", "--data", "4,32", "--target", CPU, "--only-logs"]
    assert "origin      default" in cli(*flags, "--logs", release)[1]
    assert "origin      tuned" in cli(*flags, "--logs", write_log(release, line))[1]
    assert "none is named" in cli(*flags)[2]


def test_an_untuned_kernel_shrinks_to_the_threads_that_its_compiled_code_can_run(monkeypatch):
    ask = pyopencl.Kernel.get_work_group_info

    def at_most_32(kernel, what, device):
        is_limit = what == pyopencl.kernel_work_group_info.WORK_GROUP_SIZE
        return 32 if is_limit else ask(kernel, what, device)

    monkeypatch.setattr(pyopencl.Kernel, "get_work_group_info", at_most_32)
    workload = ops.softmax((4, 2048))
    kernel, [x] = autotune.build(workload, GPU), workload.make_inputs(np.random.default_rng(0))
    assert kernel.target.max_threads == 32
    np.testing.assert_allclose(kernel(x), workload.reference(x), rtol=1e-4)
    roomy = templates_for(workload, autotune.Target(GPU))[0]
    with pytest.raises(autotune.Error, match="at most 32 threads"):
        autotune.build(workload, GPU, template=roomy.name, config=roomy.default)
