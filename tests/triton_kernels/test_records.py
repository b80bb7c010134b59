"""What a log saves a later process."""

import json
import math
import runpy
import threading
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

import autotune
from autotune import Error, paths
from autotune.triton import journal, source
from autotune.triton.trials import Trials
from tests.triton_kernels.rigs import Rig, listed, near_128

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SEVEN = 8, 16, 32, 64, 128, 256, 1024
MANY = {
    "BLOCK": [32, 64, 128, 256, 512, 1024],
    "num_warps": [1, 2, 4, 8, 16],
    "num_stages": [1, 2, 3, 4, 5],
}


def bowl(config):
    return (
        near_128(config) + abs(math.log2(config["num_warps"] / 8)) + abs(config["num_stages"] - 4)
    )


def test_a_record_is_taken_with_one_run_even_from_a_log_of_winners(cli, tmp_path):
    first = Rig(listed(32, 64, 128), log=tmp_path / "all.log")
    assert first() == 128 and first.blocks == [32, 64, 128]
    assert cli("logs", "best", tmp_path / "all.log", "--out", tmp_path / "best.log")[0] == 0
    assert len(autotune.read_log(tmp_path / "best.log")) == 1
    for options in {"log": tmp_path / "all.log"}, {"logs": tmp_path / "best.log"}:
        later = Rig(listed(32, 64, 128), **options)
        assert later() == 128 and len(later.runs) == 1
    assert not paths.store().exists()


def test_sizes_that_differ_little_share_a_record():
    rig = Rig(listed(128, 256, 512))
    for n in 1000, 1024, 1030, 900:
        assert rig(n) == 128
    assert len(rig.timed) == 3
    rig(2000), rig(1000, torch.float16)
    assert len(rig.timed) == 9


def test_only_an_added_config_is_timed_and_a_removed_one_is_not_used():
    Rig(listed(16, 32))()
    grown = listed(16, 32) + listed(128, maxnreg=64)
    for configs, best, timed in (grown, 128, [128]), (grown, 128, []), (listed(32, 16), 32, []):
        rig = Rig(configs)
        assert (rig(), rig.blocks) == (best, timed)


def test_after_a_new_triton_the_best_few_are_timed_again(monkeypatch):
    Rig(listed(*SEVEN))()
    monkeypatch.setattr(triton, "__version__", "99.0")
    assert Rig(listed(*SEVEN), measure=False)() == 128
    rig = Rig(listed(*SEVEN), cost=lambda config: 9 + (config["BLOCK"] != 64))
    assert rig() == 64 and rig.blocks == [8, 32, 64, 128, 256]
    rig = Rig(listed(*SEVEN))
    assert rig() == 64 and not rig.timed


def test_an_edit_gives_a_wrong_config_another_chance():
    def add_one(x, out, n, BLOCK: tl.constexpr, BUG: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at, at < n) + 1, at < n)

    with pytest.warns(UserWarning, match="wrong answer"):
        assert Rig(listed(32, 64, (128, 1)))() == 64
    assert Rig(listed(32, 64, (128, 1)), add_one)() == 128


def test_the_hash_follows_called_functions_and_constants_but_not_comments(tmp_path):
    text = (
        "import triton, triton.language as tl\nSTEP = tl.constexpr(1)\n"
        "@triton.jit\ndef inner(x):\n    return x + STEP\n"
        "@triton.jit\ndef outer(x):\n    return inner(x)\n"
    )

    def digest(old, new):
        (path := tmp_path / f"{len(list(tmp_path.iterdir()))}.py").write_text(
            text.replace(old, new)
        )
        return source.digest(runpy.run_path(str(path))["outer"])

    assert digest("", "") == digest("(x):\n", "(x):\n    'Words.'\n\n    # More words.\n")
    assert len({digest("", ""), digest("x + S", "x - S"), digest("(1)", "(2)")}) == 3


def test_without_measuring_it_takes_the_nearest_record_or_else_the_first():
    configs = listed(32, 64, 512)
    assert Rig(configs, measure=False)() == 32 and not paths.store().exists()
    Rig(configs)(64), Rig(configs, cost=lambda config: 1 / config["BLOCK"])(1024)
    before, rig = paths.store().read_text(), Rig(configs, measure=False)
    assert (rig(100), rig(3000), rig(100, torch.float16)) == (64, 512, 64)
    assert len(rig.runs) == 3 and paths.store().read_text() == before
    assert Rig(listed(16, 128, 1024), measure=False)(3000) == 1024


@pytest.mark.slow
def test_a_long_list_is_searched_once_and_the_next_size_starts_from_it():
    rig = Rig(knobs=MANY, cost=bowl, trials=24)
    rig()
    best = rig.kernel.best_config
    assert len(rig.timed) == 24 and bowl(best.all_kwargs()) <= 2
    later = Rig(knobs=MANY, cost=bowl, trials=32)
    assert later() and later.kernel.best_config == best and not later.timed
    later = Rig(knobs=MANY, cost=bowl, trials=2)
    assert later(256) and later.kernel.best_config == best and len(later.timed) == 2


class Compiling(Rig):
    """Its compiler finds that 1024 does not fit, and that 256 and 512 spill."""

    def run(self, *args, **kwargs):
        if kwargs["BLOCK"] == 1024:
            raise triton.OutOfResources(300_000, 232_448, "shared memory")
        if kwargs["warmup"]:
            return SimpleNamespace(
                _init_handles=bool, n_spills=kwargs["BLOCK"] * (kwargs["BLOCK"] > 128)
            )
        return super().run(*args, **kwargs)


@pytest.mark.slow
def test_what_cannot_launch_costs_no_trial_and_what_spills_comes_last():
    rig = Compiling(knobs=MANY, cost=lambda config: 1 / config["BLOCK"], trials=24)
    assert rig() == 256
    assert [each["BLOCK"] > 128 for each in rig.timed] == [False] * 23 + [True]
    refused = [record for record in autotune.read_log(paths.store()) if record.error]
    assert {(r.config["BLOCK"], r.error.label) for r in refused} == {(1024, "invalid config")}


def test_a_record_that_cannot_launch_here_gives_way_to_the_next():
    Rig(listed(32, 64, 1024), cost=lambda config: 1 / config["BLOCK"])()
    assert Compiling(listed(32, 64, 1024), measure=False)() == 64


def test_ranks_that_share_a_log_tune_once_between_them():
    class Idle(Rig):
        def run(self, *args, **kwargs):  # The interpreter is not for threads.
            self.runs.append(kwargs)

    ranks, barrier, chosen = [Idle(listed(*SEVEN)) for _ in range(3)], threading.Barrier(3), []

    def work(rank):
        barrier.wait()
        chosen.append(rank.launch(torch.ones(8), torch.ones(8), n=8))

    threads = [threading.Thread(target=work, args=[rank]) for rank in ranks]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    assert chosen == [128] * 3 and sorted(len(rank.timed) for rank in ranks) == [0, 0, 7]
    assert not list(paths.store().parent.glob(".*"))


def test_a_config_that_breaks_the_gpu_is_skipped_at_every_size(monkeypatch):
    rig = Rig(listed(32, 64, 128))

    def wait(trials):
        if any(each["BLOCK"] == 128 for each in rig.runs):
            raise RuntimeError("an illegal memory access was encountered")

    with monkeypatch.context() as patch, pytest.raises(Error, match=r"illegal .* next run skips"):
        patch.setattr(Trials, "_wait", wait)
        rig()
    later = Rig(listed(32, 64, 128))
    assert later(500) == later(64) == 64 and all(each["BLOCK"] < 128 for each in later.runs)


def test_a_faulty_call_that_breaks_the_gpu_does_not_ban_every_config(monkeypatch):
    def wait(trials):
        if rig.runs:
            raise RuntimeError("an illegal memory access was encountered")

    for _ in range(2):
        rig = Rig(listed(32, 64))
        with monkeypatch.context() as patch, pytest.raises(Error, match="illegal"):
            patch.setattr(Trials, "_wait", wait)
            rig()
    assert Rig(listed(32, 64))() == 64


def test_an_interruption_blames_no_config():
    def interrupt(config):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Rig(listed(128, 64), cost=interrupt)()
    assert Rig(listed(128, 64))() == 128


def test_a_death_among_several_compilations_blames_none_and_separates_them(tmp_path):
    log = tmp_path / "my.log"
    with journal.held(log, "kernel") as held:
        held.note(["one", "another"])
        [path] = tmp_path.glob(".my.log.*")
        left = path.read_bytes()
    path.write_bytes(left)
    for is_wary in True, False:
        with journal.held(log, "kernel") as held:
            assert held.is_wary == is_wary and log.read_text() == ""


def tritons_file(folder, n, times):
    """Write a file as `Autotuner.check_disk_cache` does."""
    timings = [(vars(c), [t] * 3) for c, t in zip(listed(*times), times.values(), strict=True)]
    (path := folder / f"HASH{n}/add_one.autotune.json").parent.mkdir(parents=True)
    path.write_text(json.dumps({"key": [n, *["torch.float32"] * 2], "configs_timings": timings}))
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_tritons_own_timings_are_history(tmp_path, encoding):
    small = tritons_file(tmp_path / "cache", 64, {32: 2, 64: 1, 256: math.inf})
    tritons_file(tmp_path / "cache", 4096, {32: 2, 64: 3, 256: 1})
    text = small.read_text().replace('"BLOCK": 64', '"BLOCK": "64"').replace("[64,", "[64.0,")
    small.write_text(text, encoding)
    rig = Rig(listed(32, 64, 256), logs=tmp_path / "cache", measure=False)
    assert (rig(100), rig(3000)) == (64, 256)
    assert Rig(listed(32, 64, 256), logs=small, measure=False)(3000) == 64


@pytest.mark.slow
def test_cache_results_starts_a_search_from_tritons_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    tritons_file(tmp_path / "cache", 64, {32: 2, 256: 1})
    rig = Rig(listed(*SEVEN), cache_results=True, trials=2)
    assert rig() == 256 and rig.blocks == [8, 256]


def test_a_damaged_file_of_tritons_is_named(tmp_path):
    (path := tritons_file(tmp_path / "cache", 64, {32: 1})).write_text('{"key": [64]}')
    with pytest.raises(Error, match=r"autotune\.json is not from .* lacks 'configs_timings'"):
        Rig(listed(32, 64), logs=path)()
    with pytest.warns(UserWarning, match="so it is skipped"):
        assert Rig(listed(32, 64), logs=tmp_path / "cache")() == 64
