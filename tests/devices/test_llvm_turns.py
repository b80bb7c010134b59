"""Runs overlap if the cores suffice for all of them, and otherwise take turns."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from autotune.devices.llvm.turns import Turns
from tests.devices.test_llvm import on_two_cores, python
from tests.support import wait_until

# Each kernel fills its stack, and then waits until it has seen the other one start.
MEETING = """
from concurrent.futures import ThreadPoolExecutor
def kernel(own):
    source = f'''kernel void meet(global volatile int *flags, global int *out) {{
        volatile int kept[256];
        for (int i = 0; i < 256; i++) kept[i] = {own} + 1;
        flags[{own}] = 1;
        for (long i = 0; !flags[1 - {own}] && i < 1L << 34; i++);
        out[get_group_id(0)] = flags[1 - {own}] * kept[get_group_id(0)];
    }}'''
    workload = autotune.ops.custom(
        name="meet", source=source, inputs={"flags": ((2,), "int32")}, output=((2,), "int32"),
        knobs={"UNUSED": [0]}, reference=lambda flags: flags, launch=lambda knobs: ((2,), (1,)),
    )
    return autotune.build(workload, "llvm -compute_units=1")
def meet(kernels):
    flags = np.zeros(2, np.int32)
    with ThreadPoolExecutor(1) as other:
        second = other.submit(kernels[1], flags)
        print(*kernels[0](flags), *second.result(), flush=True)
kernels = [kernel(0), kernel(1)]
meet(kernels)
if not os.fork():
    meet(kernels)
    os._exit(0)
os.wait()
"""


@pytest.mark.slow
@on_two_cores
def test_kernels_with_a_core_each_overlap_and_have_their_own_stacks_even_after_a_fork():
    assert python(MEETING) == ["1", "1", "2", "2"] * 2


def test_runs_start_in_order_as_soon_as_they_fit():
    turns, started, shares = Turns(4), [], {"a": 2, "b": 1, "all": 4, "c": 1, "d": 3}
    endings = {name: threading.Event() for name in shares}

    def run(name):
        started.append(name)
        assert endings[name].wait(60)

    with ThreadPoolExecutor(len(shares)) as threads:
        for count, (name, cores) in enumerate(shares.items(), 1):
            threads.submit(turns.take, cores, run, name)
            wait_until(lambda count=count: len(turns._queue) == count)
        for ended, running in (None, "a b"), ("a", "b"), ("b", "all"), ("all", "c d"):
            if ended:
                started.remove(ended)
                endings[ended].set()
                shares.pop(ended)
            wait_until(lambda: len(turns._queue) == len(shares))
            fitting = [turns._fits(ticket) for ticket in turns._queue]
            assert [
                name for name, fits in zip(shares, fitting, strict=True) if fits
            ] == running.split()
            wait_until(lambda running=running: sorted(started) == running.split())
        for ending in endings.values():
            ending.set()


def test_a_run_that_raises_gives_its_cores_back():
    def interrupted():
        raise KeyboardInterrupt

    turns = Turns(2)
    with pytest.raises(KeyboardInterrupt):
        turns.take(2, interrupted)
    assert not turns._queue
