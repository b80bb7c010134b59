"""Triton's arguments mean what they do there, and ours are checked."""

import fcntl
import inspect

import pytest
import torch
import triton
import triton.language as tl

import autotune.triton
from autotune import Error, paths
from tests.triton_kernels.rigs import Rig, add_one, listed


def test_it_takes_every_argument_of_tritons_in_the_same_order():
    theirs = inspect.signature(triton.runtime.autotuner.autotune).parameters
    ours = inspect.signature(autotune.triton.autotune).parameters
    assert list(ours)[: len(theirs)] == list(theirs)
    assert all(ours[name].default == theirs[name].default for name in list(theirs)[2:])
    assert isinstance(Rig(listed(32, 64)).kernel, triton.runtime.Autotuner)


def test_a_known_key_runs_once_and_is_cached_as_triton_does(monkeypatch):
    ours, theirs = Rig(listed(32, 128)), Rig(listed(32, 128))
    theirs.kernel = triton.autotune(listed(32, 128), ["n"], do_bench=theirs.do_bench)(theirs)
    assert ours() == theirs() == 128
    assert ours.kernel.cache == theirs.kernel.cache
    assert ours.kernel.configs_timings == theirs.kernel.configs_timings
    ours.runs.clear()
    monkeypatch.setattr(ours.kernel, "logbook", None)
    assert ours() == 128 and len(ours.runs) == 1


def test_pruning_is_tritons():
    def early(configs, named_args, **kwargs):
        assert "grid" in kwargs
        return [each for each in configs if each.kwargs["BLOCK"] <= named_args["n"]]

    pruning = {"early_config_prune": early, "perf_model": lambda BLOCK, **_: -BLOCK, "top_k": 2}
    rig = Rig(listed(8, 16, 32, 64, 128), prune_configs_by=pruning)
    assert rig(64) == 64 and rig.blocks == [32, 64]
    assert rig(8) == 8 and rig.blocks == [32, 64]


def test_hooks_are_paired_and_the_callers_tensors_get_only_the_last_ones():
    x, events = torch.zeros(64), []

    def note(name):
        return lambda given, **how: events.append((name, given["x"] is x, *how.values()))

    configs = listed(32, 64, pre_hook=note("config"))
    Rig(configs, pre_hook=note("pre"), post_hook=note("post")).launch(x, x.clone(), n=64)
    assert [each for each in events if each[1]] == [("pre", True, True), ("config", True)]
    assert events.count(("pre", False)) == events.count(("post", False, None)) == 4


def test_heuristics_work_on_either_side():
    def scaled(x, out, n, BLOCK: tl.constexpr, BUG: tl.constexpr, A: tl.constexpr, B: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at, at < n) + A + B - BLOCK, at < n)

    rig = Rig(listed(32, 128), scaled)
    inner = triton.heuristics({"B": lambda given: given["BLOCK"]})(rig)
    tuned = autotune.triton.autotune(listed(32, 128), ["n", "A"], do_bench=rig.do_bench)(inner)
    kernel = triton.heuristics({"A": lambda given: given["n"]})(tuned)
    kernel[lambda config: (64 // config["BLOCK"] + 1,)](torch.ones(64), out := torch.ones(64), 64)
    assert out.tolist() == [65] * 64 and rig.blocks == [32, 128]


def test_one_tuner_may_go_above_another(monkeypatch):
    flock = fcntl.flock
    monkeypatch.setattr(fcntl, "flock", lambda file, how: flock(file, how | fcntl.LOCK_NB))
    rig = Rig(listed(32, 128, num_warps=None, num_stages=None, num_ctas=None))
    warps = [triton.Config({}, num_warps=count) for count in (4, 8)]
    rig.kernel = autotune.triton.autotune(warps, ["n"], do_bench=rig.do_bench)(inner := rig.kernel)
    rig.kernel[(2,)](torch.ones(64), out := torch.ones(64), 64)
    assert out.tolist() == [2] * 64 and inner.best_config.kwargs["BLOCK"] == 128


def test_knobs_are_every_combination_that_restrict_allows():
    knobs = {"BLOCK": [32, 128], "num_warps": [2, 8], "maxnreg": [None, 64]}
    rig = Rig(knobs=knobs, restrict=lambda k: k["BLOCK"] >= 16 * k["num_warps"])
    found = [(c.kwargs, c.num_warps, c.maxnreg) for c in rig.kernel.configs]
    assert found == [
        ({"BLOCK": b}, w, r) for b, w in [(32, 2), (128, 2), (128, 8)] for r in (None, 64)
    ]
    assert rig() == 128 and len(rig.timed) == 6
    assert Rig(knobs=knobs, measure=False)() == 128


def test_one_config_is_neither_timed_nor_logged():
    rig = Rig(listed(32))
    assert rig() == 32 and len(rig.runs) == 1 and not paths.store().exists()


def test_warming_up_times_nothing_and_settles_nothing():
    rig = Rig(listed(32, 64, 128), trials=2)
    assert len(rig.kernel.warmup(torch.float32, torch.float32, 64, grid=(1,))) == 2
    rig.kernel.run(torch.ones(1), torch.ones(1), 64, grid=(1,), warmup=True)
    assert not rig.runs and not rig.kernel.cache


def test_a_faulty_call_raises_its_own_error_and_blames_no_config():
    rig = Rig(listed(32, 64))
    with pytest.raises(TypeError, match="missing 1 required"):
        rig.kernel[(1,)](torch.ones(1), n=1)
    with pytest.raises(ValueError, match="the call gives BLOCK"):
        rig.kernel[(1,)](torch.ones(1), torch.ones(1), 1, BLOCK=32)
    assert autotune.read_log(paths.store()) == [] and rig(1) == 64


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": 0}, "trials takes"),
        ({"tolerance": {"out": -1}}, "tolerance takes"),
        ({"measure": "no"}, "measure takes"),
        ({"logs": [3]}, "take paths"),
        ({"logs": "absent.log"}, "there is no log absent.log"),
        ({"log": __file__}, "not a tuning log"),
        ({"key": "n"}, "key takes a list"),
        ({"knobs": {"BLOCK": [32]}}, "not both"),
        ({"restrict": bool}, "goes with knobs"),
        ({"configs": None, "knobs": {"BLOCK": 32}}, "needs a list"),
        ({"configs": None, "knobs": {"BLOCK": [32]}, "restrict": lambda k: False}, "allows no"),
        ({"configs": None, "knobs": dict.fromkeys("abcdefg", range(9))}, "4,782,969 combinations"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(Error, match=message):
        Rig(**{"configs": listed(32, 64)} | options)()


def test_it_goes_above_jit():
    with pytest.raises(Error, match="goes above"):
        autotune.triton.autotune(listed(32), ["n"])(add_one)
