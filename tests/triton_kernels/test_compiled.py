"""Triton's compiler, launcher and `torch.compile`, with a stand-in for the GPU."""

import threading

import pytest
import torch
import triton
import triton.language as tl
from torch.fx.experimental.proxy_tensor import make_fx
from triton.runtime import driver

import autotune.triton
from autotune import paths
from autotune.triton import trials
from tests.triton_kernels.rigs import Rig, add_one, listed, near_128
from tests.triton_kernels.standin import StandIn

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(driver, "_active", StandIn())
    return driver.active


def tuned(configs=None, function=add_one, wrap=lambda kernel: kernel, **options):
    def do_bench(call, quantiles):
        call()
        return near_128(driver.active.launches[-1])

    configs = configs or listed(32, 64, 128)
    decorate = autotune.triton.autotune(configs, ["n"], do_bench=do_bench, **options)
    return decorate(wrap(triton.jit(function)))


def caller(kernel):
    def plus_one(x):
        out, n = torch.zeros_like(x), x.numel()
        kernel[lambda config: ((n + config["BLOCK"] - 1) // config["BLOCK"],)](x, out, n)
        return out

    return plus_one


def blocks(function, n=64):
    """Return the block of each launch that a call makes."""
    driver.active.launches.clear()
    assert torch.equal(function(x := torch.arange(float(n))), x + 1)
    return [each["BLOCK"] for each in driver.active.launches]


def test_configs_compile_side_by_side_and_those_that_cannot_run_are_left_out(gpu, monkeypatch):
    monkeypatch.setattr(trials, "usable_cores", lambda: 2)
    both, compile_ = threading.Barrier(2, timeout=60), triton.compiler.compile

    def compile_in_pairs(*args, **kwargs):
        if threading.current_thread() is not threading.main_thread():
            both.wait()
            paired.append(True)
        return compile_(*args, **kwargs)

    paired = []
    monkeypatch.setattr(triton.compiler, "compile", compile_in_pairs)
    configs = listed(32, 64, 100) + listed(128, num_warps=64)
    assert blocks(caller(tuned(configs)))[-1] == 64 and len(paired) == 4
    records = {record.config["BLOCK"]: record for record in autotune.read_log(paths.store())}
    assert records[100].error.label == "device compile" and "power of 2" in records[100].message
    assert records[128].error.label == "invalid config" and "threads" in records[128].message
    assert records[64].device_key[:5] == ("cuda", False, "h100-80gb-hbm3", "CUDA", 132)


def test_another_gpus_record_serves_but_the_interpreters_does_not(gpu, monkeypatch):
    Rig(listed(32, 64, 128))()
    assert blocks(caller(tuned(measure=False))) == [32]
    blocks(caller(tuned()))
    monkeypatch.setattr(driver, "_active", StandIn("NVIDIA A100-SXM4-40GB", 108))
    assert blocks(caller(tuned(measure=False)), 256) == [128]
    assert set(blocks(caller(tuned()))) == {32, 64, 128}


def test_what_tritons_own_tuner_has_cached_is_read(gpu):
    theirs = triton.autotune(listed(32, 64), ["n"], do_bench=tuned().do_bench, cache_results=True)
    blocks(caller(theirs(triton.jit(add_one))))
    assert blocks(caller(tuned(cache_results=True, measure=False))) == [64]


def test_a_rank_waits_for_its_gpu_before_it_keeps_the_others_waiting(gpu):
    journals = []
    gpu.synchronize = lambda: journals.append(list(paths.store().parent.glob(".*.trial")))
    blocks(caller(tuned()))
    assert journals[0] == [] and journals[-1]


def test_pinned_memory_is_compared_only_once_the_kernel_has_ended(gpu):
    queue, launcher = [], gpu.launcher_cls
    gpu.launcher_cls = lambda *kernel: lambda *given: queue.append((launcher(*kernel), given))

    def synchronize():
        while queue:
            launch, given = queue.pop(0)
            launch(*given)

    gpu.synchronize = synchronize
    decorate = autotune.triton.autotune(
        listed(32, 64, (128, 1)), ["n"], do_bench=lambda *_, **__: 1
    )
    with pytest.warns(UserWarning, match="1 of 3 configs"):
        caller(decorate(triton.jit(add_one)))(torch.ones(64))


def test_nothing_is_timed_or_settled_while_a_graph_is_captured(gpu):
    gpu.is_capturing, function = True, caller(tuned())
    assert blocks(function) == [32]
    gpu.is_capturing = False
    assert blocks(function)[-1] == 128


@pytest.fixture
def compiled(gpu, monkeypatch):
    """Dynamo traces the call, and Triton's own tuner then stands in for Inductor's."""
    monkeypatch.setattr("torch._dynamo.variables.builder.has_triton", lambda: True, raising=False)
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
    gpu.get_benchmarker = lambda: lambda call, quantiles: (call(), [1.0] * 3)[1]
    torch._dynamo.reset()
    yield lambda kernel, **options: torch.compile(
        caller(kernel), **{"backend": "eager", "fullgraph": True, "dynamic": False} | options
    )
    torch._dynamo.reset()


def test_torch_compile_gets_the_recorded_config_alone(compiled):
    assert set(blocks(compiled(tuned()))) == {32, 64, 128}
    assert len(set(blocks(compiled(tuned(trials=2))))) == 2
    with pytest.warns(UserWarning, match="wrong answer"):
        blocks(caller(tuned(listed(32, 64, 128, (256, 1)))))
    function = compiled(tuned(listed(32, 64, 128, (256, 1))))
    assert blocks(function) == blocks(function, 70) == [128]
    assert set(blocks(function, 512)) == {32, 64, 128}


@pytest.mark.parametrize("hook", ["reset_to_zero", "restore_value"])
def test_a_kernel_that_needs_resetting_runs_once_since_dynamo_drops_its_hooks(compiled, hook):
    assert blocks(compiled(tuned(**{hook: ["out"]}))) == [32]


def test_a_dynamic_size_is_not_compiled_again(compiled):
    blocks(caller(tuned()))
    function = compiled(tuned(measure=False), dynamic=True)
    assert blocks(function, 48) == [128]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert blocks(function, 512) == [128]


def test_torch_compile_keeps_pruning_and_heuristics(compiled):
    def plus(x, out, n, BLOCK: tl.constexpr, BUG: tl.constexpr, HALF: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at, at < n) + 2 * HALF // BLOCK, at < n)

    def early(configs, named_args, **kwargs):
        return [each for each in configs if each.kwargs["BLOCK"] <= named_args["n"]]

    pruning = {"early_config_prune": early, "perf_model": lambda BLOCK, **_: -BLOCK, "top_k": 2}
    kernel = tuned(listed(16, 32, 64, 128), prune_configs_by=pruning)
    assert set(blocks(compiled(kernel))) == {32, 64}
    blocks(caller(kernel))
    torch._dynamo.reset()
    assert blocks(compiled(kernel)) == [64]

    kernel = tuned(None, plus, triton.heuristics({"HALF": lambda given: given["BLOCK"] // 2}))
    blocks(caller(kernel))
    assert blocks(compiled(kernel)) == [128]


def test_other_ways_to_launch_get_the_record_too(compiled):
    blocks(caller(kernel := tuned()))
    assert blocks(compiled(triton.heuristics({})(kernel))) == [128]

    def wrapped(x):
        torch.library.wrap_triton(kernel)[(1,)](x, out := torch.zeros_like(x), 64)
        return out

    assert blocks(torch.compile(wrapped, backend="eager", fullgraph=True)) == [128]
    assert blocks(make_fx(wrapped, tracing_mode="fake")(torch.ones(64))) == [128]


def test_a_kernel_with_hooks_is_tuned_after_a_graph_break(compiled):
    function = compiled(tuned(listed(32, 64, 128, pre_hook=lambda _: None)), fullgraph=False)
    assert blocks(function)[-1] == 128 and blocks(function) == [128]
    assert len(autotune.read_log(paths.store())) == 3
