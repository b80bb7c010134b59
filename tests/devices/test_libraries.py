"""Vendors' libraries as templates. CBLAS and CLBlast are the real ones."""

import json
import multiprocessing
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import autotune
from autotune import Error, devices, ops
from autotune.devices import opencl
from autotune.devices.libraries import cblas, clblast
from autotune.errors import MachineError
from autotune.export import export
from autotune.plan import Gemm
from autotune.templates import templates_for
from tests import cuda_standin
from tests.cuda_standin import hip, libraries
from tests.graph import networks
from tests.logs import favouring, log_line, write_log
from tests.support import CPU, GPU, fault, require

LLVM = "llvm -libs=cblas"
DENSE = ops.dense((5, 7), (19, 7))
FUSED = ops.dense((5, 7), (19, 7), bias=True, epilogue=[("add", "per_element")], activation="relu")
BATCH = ops.batch_matmul((2, 5, 7), (2, 3, 7), epilogue=[("mul", 2)])


def require_library(module):
    try:
        module.load()
    except MachineError as error:
        require(False, error)


@pytest.fixture
def blas():
    require_library(cblas)


@pytest.fixture
def blast():
    require_library(clblast)


@pytest.fixture
def log(tmp_path, blas):
    """In which CBLAS has won, and one of our configs is second."""
    target = devices.require_device(LLVM)[0]
    common = {"workload": DENSE, "target": target, "runtime": "Clang"}
    lines = log_line(1e-6, {}, name="dense.cblas", **common), log_line(2e-6, **common)
    return write_log(tmp_path / "won.log", *lines)


@pytest.mark.parametrize("workload", [DENSE, FUSED, BATCH])
def test_cblas_is_right(blas, workload):
    assert fault(workload, LLVM, f"{workload.op}.cblas") is None


@pytest.mark.slow
@pytest.mark.parametrize("trials", [2, 4])
def test_a_library_is_the_second_trial(blas, trials):
    records = autotune.tune(DENSE, LLVM, trials=trials).records
    assert [record.template == "dense.cblas" for record in records[:2]] == [False, True]
    assert not records[1].error


def test_the_winner_is_built_only_if_the_target_names_its_library(log, cli):
    kernel = autotune.build(FUSED, LLVM, logs=log)
    assert (kernel.template, kernel.origin) == ("dense.cblas", "tuned")
    kernel = autotune.build(FUSED, "llvm", logs=log)
    assert kernel.template != "dense.cblas" and kernel.origin == "tuned"
    flags = "explain", "dense", "--data", "5,7", "--weight", "19,7", "--logs", log, "--target"
    assert "a call of cblas: Gemm(batch=1, m=5, n=19, k=7" in cli(*flags, LLVM)[1]
    assert json.loads(cli(*flags, LLVM, "--json")[1])["launches"][0]["problem"]["n"] == 19
    assert "dense.cblas needs -libs=cblas" in cli(*flags, "llvm")[1]


def test_a_missing_library_is_named_and_left_out(log, monkeypatch):
    monkeypatch.setattr(cblas, "_FILES", ["libm.so.6", "libabsent.so"])
    cblas.load.cache_clear()
    with pytest.warns(match="-libs=cblas is left out: there is no CBLAS: install"):
        kernel = autotune.build(DENSE, LLVM, logs=log)
        with pytest.raises(Error, match=r"dense\.cblas needs a target with -libs=cblas"):
            autotune.build(DENSE, LLVM, template="dense.cblas")
    assert kernel.template != "dense.cblas" and kernel.origin == "tuned"


def test_what_a_library_cannot_compute_is_not_offered_to_it():
    def offered(workload, target):
        return [t.name for t in templates_for(workload, autotune.Target(target)) if t.library]

    half, shapes = ops.dense((5, 7), (19, 7), dtype="float16"), ((1, 2, 5, 5), (2, 2, 3, 3))
    assert offered(half, "cuda -libs=cublas,cudnn") == ["dense.cublas"]
    assert not offered(half, f"{GPU} -libs=clblast")
    assert not offered(ops.conv2d(*shapes, padding=(0, 0, 1, 1)), "cuda -libs=cudnn")


def test_an_export_takes_the_best_generated_kernel(log, tmp_path):
    with pytest.warns(match="generated kernels only"):
        [entry] = export(DENSE, tmp_path / "out", LLVM, logs=log)["entries"]
    assert entry["template"] != "dense.cblas" and entry["origin"] == "tuned"


def test_a_forked_child_can_call_cblas(blas):
    workload = ops.dense((200, 200), (200, 200))  # large enough for the library's threads
    kernel = autotune.build(workload, LLVM, template="dense.cblas")
    arrays = workload.make_inputs(np.random.default_rng(0))
    wanted = kernel(*arrays)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(kernel(*arrays), wanted), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def check_network(target, template, tmp_path):
    proto = networks.convolution_and_product()
    model = autotune.compile(
        proto, target, logs=favouring(tmp_path / "log", proto, template, target=target)
    )
    networks.assert_agrees(model, proto)
    assert template in set(model.profile(**networks.inputs_for(model.inputs))["template"])


def test_a_network_calls_cblas(blas, tmp_path, cli):
    check_network(LLVM, "dense.cblas", tmp_path)
    path = networks.saved(networks.convolution_and_product(), tmp_path / "net.onnx")
    flags = "--target", LLVM, "--logs", tmp_path / "log", "--out", tmp_path / "out"
    status, _, notes = cli("compile", path, *flags)
    assert status == 0 and "generated kernels only" in notes
    assert "cblas" not in (tmp_path / "out/manifest.json").read_text()


@pytest.mark.slow
def test_clblast_is_right_and_timed(blast, tmp_path):
    """One test, as each process compiles CLBlast's kernels anew."""
    for target in CPU, GPU:
        assert fault(FUSED, f"{target} -libs=clblast", "dense.clblast") is None
    assert fault(BATCH, f"{CPU} -libs=clblast", "batch_matmul.clblast") is None
    check_network(f"{CPU} -libs=clblast", "dense.clblast", tmp_path)

    target, info = devices.require_device(GPU)
    as_gpu = opencl.open_device(replace(info, target=target))  # timed by its events
    gemm, start = Gemm(1, 5, 19, 7), time.perf_counter()
    launch, buffers = (
        clblast.launcher(as_gpu, gemm),
        [as_gpu.allocate(t.nbytes) for t in gemm.tensors],
    )
    assert 0 < as_gpu.time(lambda: launch(buffers), 1) < time.perf_counter() - start


@pytest.mark.slow
def test_cublas_cudnn_and_rocblas_on_the_stand_in():
    require(hip.available(), hip.NEEDS)
    require(cuda_standin.available() and libraries.available(), libraries.NEEDS)
    arguments = "-q", "-p", "no:cacheprovider", Path(__file__).with_name("library_cases.py")
    result = cuda_standin.python(
        "-m", "pytest", *arguments, libraries=libraries.headers(), rocm=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
