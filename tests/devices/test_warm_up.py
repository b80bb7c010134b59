"""When a GPU is kept busy before it is timed."""

from types import SimpleNamespace

import pytest

from autotune.devices import warm_up


@pytest.mark.parametrize(("idle_slowness", "runs"), [(1, 1), (1.01, 1), (1.1, 5), (6, 5)])
def test_it_is_warmed_again_only_if_its_clocks_have_dropped(monkeypatch, idle_slowness, runs):
    gpu = SimpleNamespace(now=0.0, slowness=1, runs=0)
    monkeypatch.setattr(warm_up, "time", SimpleNamespace(monotonic=lambda: gpu.now))

    def measure():
        gpu.now, gpu.runs, gpu.slowness = gpu.now + 2**-4, gpu.runs + 1, 1
        return 2**-4

    timer = warm_up.WarmUp(lambda: gpu.slowness)
    timer.timed(measure)
    assert gpu.runs == 5  # Nothing is known of its speed at first.
    gpu.now, gpu.runs, gpu.slowness = gpu.now + 1, 0, idle_slowness
    timer.timed(measure)
    assert gpu.runs == runs
