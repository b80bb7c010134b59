"""A schedule whose steps do not fit their buffers is refused, and the tests' guards see one run."""

from dataclasses import replace

import numpy as np
import pytest

import autotune
from autotune.graph.fusion import separable
from autotune.graph.linking import Linker
from autotune.runtime.validation import InvalidSchedule
from autotune.tensor import Tensor
from tests.graph import networks

pytestmark = pytest.mark.usefixtures("shared_kernels")
TWO_CORES = f"{networks.ANY_CPU} -compute_units=2"
CHAIN = networks.model("""(float[4, 8] x) => (float[4, 8] y) {
    a = Softmax(x)  b = Softmax(a)  c = Softmax(b)  y = Add(a, c)
}""")


def cropped(batch, axis, end):
    graph = f"""(float[{batch}, 16, 12, 4] x) => (y) {{
        mixed = Conv <group = 16, pads = [1, 1, 1, 1]> (x, taps)
        kept = Slice(mixed, start, end, axis)
        y = Conv(kept, weight)
    }}"""
    weights = {"taps": (16, 1, 3, 3), "weight": (8, 16, 1, 1)}
    return networks.model(graph, **weights, start=[0], end=[end], axis=[axis])


@pytest.mark.parametrize(
    ("batch", "axis", "end", "is_fused"), [(1, 2, 12, True), (1, 2, 9, False), (3, 0, 2, False)]
)
def test_a_depthwise_layer_is_not_fused_across_a_crop(batch, axis, end, is_fused):
    calls = networks.lowered(cropped(batch, axis, end), TWO_CORES)
    assert ("separable_conv2d" in [call.workload.op for call in calls]) == is_fused


def test_a_fusion_that_does_not_fit_is_refused(monkeypatch):
    monkeypatch.setattr(separable, "_is_pair", lambda first, second: second.workload.op == "dense")
    with pytest.raises(InvalidSchedule, match="takes its out as"):
        networks.compiler(cropped(1, 2, 9), TWO_CORES).schedule({})


def changed_step(schedule, number, **buffers):
    steps = list(schedule.steps)
    steps[number] = replace(steps[number], buffers=steps[number].buffers | buffers)
    return {"steps": steps}


def test_each_kind_of_invalid_schedule_is_refused():
    good = networks.compiler(CHAIN).schedule({})[0]
    x, a, c, y = good.inputs["x"], *(good.values[name] for name in "acy")
    for message, changes in [
        ("overlap", {"offsets": good.offsets | {c.buffer: good.offsets[a.buffer]}}),
        ("outside the arena", {"arena_bytes": max(good.offsets.values())}),
        ("misaligned", {"offsets": good.offsets | {a.buffer: 4}}),
        ("takes its data", {"buffers": good.buffers | {x.buffer: Tensor((31,), "float32")}}),
        ("takes its data", {"buffers": good.buffers | {x.buffer: Tensor((32,), "float16")}}),
        ("takes its out", {"buffers": good.buffers | {a.buffer: Tensor((33,), "float32")}}),
        ("before anything writes", changed_step(good, 1, data=c.buffer)),
        ("overwrites", changed_step(good, 2, out=x.buffer)),
        ("no step writes", {"steps": good.steps[:-1]}),
        ("share a buffer", {"outputs": {"y": y, "x": x}}),
        ("not the whole", {"outputs": {"y": y.sliced(0, range(3))}}),
        ("reaches outside", {"values": {"a": a._replace(offset=1)}}),
    ]:
        with pytest.raises(InvalidSchedule, match=message):
            replace(good, **changes)


@pytest.mark.parametrize("fault", ["wrote at byte 124", "depends on the memory"])
def test_the_guards_see_what_validation_would_have_refused(monkeypatch, fault):
    started = Linker.started

    def spoiled(self, schedule, weights):
        a, c = (schedule.values[name].buffer for name in "ac")
        if "wrote" in fault:
            schedule.buffers[a] = Tensor((31,), "float32")
        else:
            schedule.offsets[c] = schedule.offsets[a]
        return started(self, schedule, weights)

    monkeypatch.setattr(Linker, "started", spoiled)
    monkeypatch.setattr("autotune.runtime.schedule.validate", lambda _: None)
    with pytest.raises(AssertionError, match=fault):
        autotune.compile(CHAIN, "llvm")(np.arange(32, dtype=np.float32).reshape(4, 8))
