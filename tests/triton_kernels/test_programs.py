"""Whole programs, each in a process of its own, since the interpreter is chosen at import."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton

import autotune
from autotune import paths
from benchmarks import triton_kernels
from tests.manual import write_examples
from tests.support import ROOT
from tests.triton_kernels.rigs import Rig, listed
from tests.triton_kernels.standin import StandIn

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    def run(*command, status=0):
        environment = os.environ | {
            "TRITON_INTERPRET": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, [os.getenv("PYTHONPATH")])]),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    return run


def test_the_manual_takes_a_matmul_from_its_decorator_to_a_nightly_series(run, tmp_path):
    write_examples("triton.md", tmp_path)
    page = (ROOT / "docs/triton.md").read_text()
    run("bash", "-ec", re.search(r"```sh\n(mkdir.*?)```", page, re.DOTALL)[1])
    assert len(autotune.read_log(tmp_path / "scratch/tuned.log")) == 32
    [shipped] = autotune.read_log(tmp_path / "tuned/gemm.log")
    assert not paths.store().exists()
    [night] = (tmp_path / "history").glob("*.json")
    [result] = json.loads(night.read_text())["results"]
    assert (result["origin"], result["config"]) == ("tuned", shipped.config) and result["samples"]
    assert "gemm M=64" in (tmp_path / "site/index.html").read_text()


INSTALLED = """
import sys, types, torch, torch.utils._triton, autotune.triton
autotune.triton.install(trials=8)
# The module defines its kernels only where it finds a GPU.
torch.utils._triton.has_triton = lambda: True
flags = dict.fromkeys(["HAS_CUDA_AND_TRITON", "HAS_GPU", "HAS_XPU_AND_TRITON"], False)
sys.modules["torch.testing._internal.inductor_utils"] = types.SimpleNamespace(**flags)
from torch.testing._internal.triton_utils import strange_config_matmul_kernel as matmul

# It takes every stride to be 1, so the result has 63 elements.
a, b, c = (torch.full((100,), value).half() for value in (2, 3, 0))
tiles = lambda k: (-(-32 // k["BLOCK_SIZE_M"]) * -(-32 // k["BLOCK_SIZE_N"]),)
matmul[tiles](a, b, c, torch.tensor([32]), 32, 32)
assert c.tolist() == [2 * 3 * 32] * 63 + [0] * 37 and "xgboost" not in sys.modules
"""


def test_pytorchs_own_kernel_runs_unchanged_under_install_without_xgboost(run):
    run(sys.executable, "-c", INSTALLED)
    records = autotune.read_log(paths.store())
    assert len(records) == 2 and not any(record.error for record in records)
    assert records[0].operator_names == ("function", "strange_config_matmul_kernel")


KILLED = """
import os
from tests.triton_kernels.rigs import Rig, listed
Rig(listed(128, 64, 32), cost=lambda config: os._exit(9) if config["BLOCK"] == 128 else 1)()
"""


def test_a_config_that_kills_the_process_is_on_record_and_skipped(run):
    run(sys.executable, "-c", KILLED, status=9)
    rig = Rig(listed(128, 64, 32))
    assert rig() == 64 and {each["BLOCK"] for each in rig.runs} == {32, 64}
    [killer] = (record for record in autotune.read_log(paths.store()) if record.error)
    assert (killer.config["BLOCK"], killer.message) == (128, "it killed the process")


def test_the_acceptance_command_rehearses_both_kernels(run, tmp_path):
    options = "--out out --suite triton --trials 2 --check softmax.cpu --no-peaks --target opencl"
    table = run(sys.executable, ROOT / "benchmarks/gpu_acceptance.py", *options.split())
    assert "| Triton | 2 | 2 | 0 |" in table
    found = json.loads((tmp_path / "out/results.json").read_text())["triton"]
    for name, case in triton_kernels.CASES.items():
        trials = [count for _, count, _ in found[name].values()]
        assert trials == [0, len(case.short_list), 2, 0]


@pytest.mark.parametrize("name", triton_kernels.CASES)
def test_the_acceptance_kernels_compile_for_hoppers_tensor_cores(name, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", StandIn())
    case, compiled = triton_kernels.CASES[name], []

    class Compiler(triton.KernelInterface):
        def run(self, *args, grid, warmup):
            options = case.configs[0].all_kwargs()
            compiled.append(triton.jit(case.function).warmup(*args, grid=grid, **options))

    case.launch(Compiler(), *(torch.empty(shape, dtype=torch.half) for shape in case.shapes))
    [kernel] = compiled
    assert kernel.run and kernel.n_spills == 0 and "wgmma" in kernel.asm["ptx"]


def test_the_acceptance_attention_takes_its_scale_as_inductor_passes_it(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    sizes = dict.fromkeys(["D", "BQ", "BK"], 16)
    signature = dict.fromkeys(["q", "k", "v", "out"], "*fp16") | {"scale": "fp64", "L": "i32"}
    signature |= dict.fromkeys(sizes, "constexpr")
    source = triton.compiler.ASTSource(triton.jit(triton_kernels.attention), signature, sizes)
    assert "mma" in triton.compile(source, StandIn().get_current_target()).asm["ptx"]
