"""`python -m tests.graph.random_graphs --help` says how to look into a seed that fails."""

import pytest

from tests import support
from tests.graph.networks import compiler
from tests.graph.random_graphs import (
    CPU,
    GPU,
    fault_in_calls,
    fault_in_kernels,
    outcomes_with_symbols,
    random_graph,
)


def faults(judge, seeds, target):
    return {seed: fault for seed in seeds if (fault := judge(seed, target))}


@pytest.mark.parametrize(
    ("seeds", "target"),
    [
        (range(250, 400), CPU),  # 270, 367 and 385 crop between a depthwise and a 1×1 layer
        pytest.param(range(400, 1700), CPU, marks=pytest.mark.slow),
        pytest.param(range(500), GPU, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_calls_give_what_onnx_runtime_gives(seeds, target):
    assert faults(fault_in_calls, seeds, target) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seeds", "target"), [(range(30), "llvm"), (range(30, 36), support.GPU)], ids=str
)
def test_the_kernels_give_what_onnx_runtime_gives(seeds, target):
    assert faults(fault_in_kernels, seeds, target) == {}


@pytest.mark.parametrize(
    ("seeds", "target", "with_kernels"),
    [
        (range(80), CPU, False),
        pytest.param(range(80, 900), CPU, False, marks=pytest.mark.slow),
        pytest.param(range(200), GPU, False, marks=pytest.mark.slow),
        pytest.param(range(20), "llvm", True, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_with_symbols_every_size_that_is_served_is_right(seeds, target, with_kernels):
    found = [
        (s, o) for s in seeds for o in outcomes_with_symbols(s, target, with_kernels=with_kernels)
    ]
    assert [each for each in found if each[1] not in ("right", "not served")] == []
    assert sum(outcome == "right" for _, outcome in found) > 0.6 * len(found)


@pytest.mark.slow
def test_the_graphs_reach_each_fusion():
    """A generator whose patterns were all too disturbed to be fused would find nothing."""
    protos = (random_graph(seed)[0] for seed in range(150))
    recent = (each for each in protos if each.opset_import[0].version >= 11)
    calls = [call for each in recent for call in compiler(each, CPU).network({}).calls]
    seen = {call.workload.op for call in calls}
    seen |= {step.function for call in calls for step in getattr(call.workload, "steps", ())}
    seen |= {"batch norm" for c in calls if "conv" in c.nodes[0] and "batch" in " ".join(c.nodes)}
    seen |= {"int8" for call in calls if call.workload.accumulator == "int32"}
    assert {"separable_conv2d", "layer_norm", "batch norm", "int8", "quantize"} <= seen
    assert {"gelu", "gelu_tanh", "silu", "hardswish"} <= seen
    assert any("attention" in each for each in seen)
