"""A wrong config never wins, and the caller's tensors see one run."""

import gc
import math
import weakref
from collections import namedtuple

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import autotune.triton
from autotune import paths
from autotune.measure.effects import Effects
from autotune.triton.clones import Clones
from tests.triton_kernels.rigs import Rig, listed

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def errors():
    records = autotune.read_log(paths.store())
    return {r.config["BLOCK"]: r.error.label for r in records if r.error}


def accumulate(x, out, stride, n, BLOCK: tl.constexpr, BUG: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(out + at * stride, at < n) + tl.load(x + at * stride, at < n)
    tl.store(out + at * stride, total + BUG, at < n)


def test_a_wrong_config_is_left_out_and_put_on_record():
    with pytest.warns(UserWarning, match=r"1 of 3 configs .* out\[0\] is 2, not 1"):
        assert Rig(listed(32, 64, (128, 1)))() == 64
    assert errors() == {128: "wrong answer"}
    assert Rig(listed(32, 64, (128, 1)))() == 64


def test_a_first_config_that_most_disagree_with_is_not_trusted():
    with pytest.warns(UserWarning, match=r"most configs .* \(3 of 4\) disagree with the first"):
        assert Rig(listed((16, 1), 32, 64, 128))() == 128
    assert errors() == {16: "wrong answer"}
    with pytest.warns(UserWarning, match="the first config .* is left out"):
        assert Rig(listed((16, 1), 32, 64, 128))() == 128
    assert Rig(listed((16, 1), 32, 64, 128), measure=False)(4000) == 128


def test_with_no_majority_nothing_is_logged_unless_the_argument_may_differ():
    configs = listed(32, (64, 1), (128, 2))
    with pytest.warns(UserWarning, match="2 of 3 .* none can be trusted"):
        assert Rig(configs)() == 32
    assert autotune.read_log(paths.store()) == []
    rig = Rig(configs, tolerance={"out": math.inf})
    assert rig.launch(torch.ones(64), torch.ones(64), n=64) == 64 and len(rig.timed) == 3


def test_added_configs_cannot_outvote_those_on_record():
    Rig(listed(16, 32, 64))()
    with pytest.warns(UserWarning, match="2 of 5 configs"):
        assert Rig(listed((128, 1), (256, 1), 16, 32, 64))() == 64


@pytest.mark.parametrize(
    ("stale", "padding"), [("the answer", 1e30), ("the answer", 7), ("garbage", 1e30)]
)
def test_what_an_empty_output_holds_hides_no_fault(stale, padding):
    out = torch.full((80,), padding)
    x = torch.arange(64, dtype=out.dtype)
    out[:64] = x + 1 if stale == "the answer" else math.nan
    with pytest.warns(UserWarning, match="2 of 5 configs"):
        assert Rig(listed(16, 32, 64, (128, -1), (256, 1))).launch(x, out, n=64) == 64


@pytest.mark.parametrize(
    ("dtype", "tolerance", "agrees"),
    [
        ("float32", None, False),
        ("float16", None, True),
        ("float32", 0.02, True),
        ("int32", None, False),
    ],
)
def test_the_tolerance_follows_the_dtype(dtype, tolerance, agrees, recwarn):
    x = torch.full((64,), 99, dtype=getattr(torch, dtype))
    rig = Rig(listed(32, 64, (128, 1)), tolerance=tolerance)
    assert rig.launch(x, torch.zeros_like(x), n=64) == (128 if agrees else 64)


def test_aliased_and_strided_tensors_see_one_run():
    whole = torch.arange(200.0)
    view, expected = whole[7::3], whole.clone()
    expected[7::3] *= 2
    rig = Rig(listed(32, 64, 128), accumulate)
    assert rig.launch(view, view, 3, n=len(view)) == 128
    assert torch.equal(whole, expected)


def test_a_kernel_may_reach_past_its_view_and_is_checked_there():
    x, out = torch.arange(64.0), torch.zeros(64)

    def past_the_first(x, out, n, BLOCK: tl.constexpr, BUG: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at, at < n) + BUG * at, at < n)

    with pytest.warns(UserWarning, match="the storage of out"):
        Rig(listed(32, 64, (128, 1)), past_the_first).launch(x[:1], out[:1], n=64)
    assert torch.equal(out, x)


def test_clones_keep_what_their_originals_share():
    memory, pair = np.arange(64, dtype=np.float32), namedtuple("pair", "tensor number")
    low, high = torch.from_numpy(memory[:40]), torch.from_numpy(memory[24:])
    given = {
        "descriptor": TensorDescriptor.from_tensor(low, [8]),
        "pair": pair(high[2::2], 3),
        "bits": triton.reinterpret(high, tl.int32),
        "broadcast": low[30:31].expand(1 << 40),
        "empty": torch.zeros(0),
    }
    clones = Clones(given)
    ours = clones.arguments
    ours["descriptor"].base[26], ours["descriptor"].block_shape[0] = -1, 16
    assert ours["pair"].tensor[:2].tolist() == [-1, 28] and ours["pair"].number == 3
    assert ours["bits"].base[2] == -1 and ours["broadcast"][5] == 30
    assert memory.tolist() == list(range(64)) and given["descriptor"].block_shape == [8]
    assert clones.changes()
    clones.reset()
    assert not clones.changes()


@pytest.mark.parametrize("hook", ["reset_to_zero", "restore_value"])
def test_a_kernel_with_tritons_hooks_is_checked_and_ends_as_with_tritons_tuner(hook):
    theirs = Rig(listed(32, 64), accumulate)
    options = {"do_bench": theirs.do_bench, hook: ["out"]}
    theirs.kernel = triton.autotune(listed(32, 64), ["n"], **options)(theirs)
    theirs.launch(torch.ones(64), expected := torch.full((64,), 5.0), 1, n=64)

    def ours():
        rig = Rig(listed(32, 64, (128, 1)), accumulate, **{hook: ["out"]})
        rig.launch(torch.ones(64), out := torch.full((64,), 5.0), 1, n=64)
        return out

    with pytest.warns(UserWarning, match="wrong answer"):
        assert torch.equal(ours(), expected)
    assert torch.equal(ours(), expected)  # This one takes the record.


def test_a_shared_record_is_checked_at_each_new_size():
    def one_block(x, out, n, BLOCK: tl.constexpr, BUG: tl.constexpr):
        at = tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at, at < n) + 1, at < n)

    assert Rig(listed(512, 256, 128), one_block)(120) == 128
    with pytest.warns(UserWarning, match="wrong answer"):
        assert Rig(listed(512, 256, 128), one_block)(130) == 256


def test_a_shared_record_is_checked_against_a_config_that_can_launch():
    def one_block(x, out, n, BLOCK: tl.constexpr, BUG: tl.constexpr):
        at = tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at, at < n) + 1, at < n)

    class Refusing(Rig):
        def run(self, *args, **kwargs):
            if kwargs["BLOCK"] == 300:
                raise triton.OutOfResources(300_000, 232_448, "shared memory")
            return super().run(*args, **kwargs)

    assert Refusing(listed(300, 512, 256, 128), one_block)(120) == 128
    with pytest.warns(UserWarning, match="wrong answer"):
        assert Refusing(listed(300, 512, 256, 128), one_block)(130) == 256


def test_a_config_cannot_skip_an_update_that_is_within_the_tolerance():
    def descend(x, out, n, BLOCK: tl.constexpr, BUG: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        step = 1e-4 * tl.load(x + at, at < n)
        tl.store(out + at, tl.load(out + at, at < n) - step, at < n - BUG)

    with pytest.warns(UserWarning, match="1 of 3 configs"):
        Rig(listed(32, 64, (128, 8)), descend).launch(torch.ones(64), out := torch.ones(64), n=64)
    assert torch.equal(out, torch.ones(64) - 1e-4)


def test_another_tolerance_has_the_configs_judged_again():
    def best(**options):
        rig = Rig(listed(32, 64, (128, 1)), **options)
        return rig.launch(torch.ones(64), torch.ones(64), n=64)

    with pytest.warns(UserWarning, match="1 of 3 configs"):
        assert best() == 64
    assert best(tolerance={"out": math.inf}) == 128
    with pytest.warns(UserWarning, match="1 of 3 configs"):
        assert best(tolerance=0.1) == 64


def test_an_exempt_argument_exempts_no_other_in_a_workload():
    rig = Rig(listed(32, 64), tolerance={"x": math.inf})
    [workload] = autotune.triton.workloads(rig)

    def effects(x, out):
        return Effects.of(None, {"x": np.float32([x]), "out": np.float32([out])}, {})

    right, tolerance = effects(1, 1), workload.call.tolerance
    assert effects(math.nan, 1.001).fault(right, tolerance, False) is None
    assert "out" in effects(1, 2).fault(right, tolerance, False)


def test_clones_are_freed_at_once():
    storages = []

    def note(given, reset_only=False):
        if not reset_only:
            storages.append(weakref.ref(given["out"].untyped_storage()))
            assert given["BLOCK"] != 128

    rig = Rig(listed(32, 64, 128), pre_hook=note)
    rig.run = lambda *args, **kwargs: rig.runs.append({"BLOCK": 32})  # The interpreter has cycles.
    gc.disable()
    try:
        rig.launch(torch.ones(64), torch.ones(64), n=64)
        assert storages and all(each() is None for each in storages)
    finally:
        gc.enable()


def test_without_memory_for_clones_the_kernel_still_runs(monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Clones, "changes", refuse)
    with pytest.warns(UserWarning, match="no memory for clones"):
        assert Rig(listed(32, 64))() == 32
    assert autotune.read_log(paths.store()) == []
