import time

import numpy as np
import pytest

from autotune import devices, ops
from autotune.bench import peers, requantized, timing
from autotune.bench.compare import unmeasured
from autotune.bench.comparison import Comparison
from autotune.bench.suite import Benchmark
from autotune.measure.case import Case
from autotune.measure.mismatch import mismatch
from tests.support import CPU, require

TORCH, LAST, ORT, NUMPY = "PyTorch", "PyTorch channels-last", "ONNX Runtime", "NumPy"
FUSED = {"bias": True, "activation": "relu"}


@pytest.mark.parametrize(
    ("workload", "expected"),
    [
        (
            ops.conv2d((2, 6, 9, 8), (4, 3, 3, 2), stride=(2, 1), padding=1, groups=2),
            {TORCH, LAST, ORT},
        ),
        (
            ops.conv2d(
                (1, 9, 8, 3), (3, 2, 3, 5), padding=(0, 1, 2, 3), dilation=2, layout="NHWC", **FUSED
            ),
            {TORCH, LAST, ORT},
        ),
        (ops.dense((5, 7), (3, 7)), {TORCH, ORT, NUMPY}),
        (ops.dense((5, 7), (3, 7), **FUSED), {TORCH, ORT, NUMPY}),
        (ops.batch_matmul((2, 5, 7), (2, 3, 7)), {TORCH, ORT, NUMPY}),
        (ops.softmax((5, 7), axis=0), {TORCH, ORT, NUMPY}),
        (ops.softmax((5, 7), log=True), {TORCH, ORT, NUMPY}),
        (ops.reduce((5, 7)), {TORCH, ORT, NUMPY}),
        (ops.reduce((5, 7), op="max", axis=0, keepdims=True), {TORCH, ORT, NUMPY}),
        (ops.reduce((5, 7), op="argmin", axis=1), {TORCH, ORT, NUMPY}),
        (ops.reduce((5, 7), op="argmax"), {TORCH, NUMPY}),
        (ops.reduce((5, 7, 3), op="prod", axis=(0, 2)), {ORT, NUMPY}),
        (ops.reduce((5, 7), op="mean", axis=1, dtype="int32"), {NUMPY}),
    ],
    ids=lambda value: "peers" if isinstance(value, set) else repr(value),
)
def test_each_peer_computes_the_same_workload(workload, expected):
    device = devices.open_device(devices.require_device(CPU)[1])
    case, installed = Case.of(workload), peers.installed(device.info)
    require({TORCH, ORT} <= installed.keys(), "torch, onnx and onnxruntime")
    found = {}
    for module in installed.values():
        found |= module.contenders(workload, list(case.inputs.values()), device)
    assert found.keys() - {"CLBlast"} == expected
    for name, peer in found.items():
        expected, output, tolerance = case.outputs["out"]
        result = np.reshape(peer.result(), output.shape)
        assert mismatch(result, expected, tolerance) is None, name
        assert peer.time(2) > 0


@pytest.mark.parametrize(
    "workload",
    [
        ops.conv2d((1, 32, 9, 8), (6, 16, 3, 2), padding=(0, 1, 2, 1), groups=2, dtype="int8"),
        ops.conv2d((1, 9, 8, 32), (3, 3, 32, 16), stride=(2, 1), layout="NHWC", dtype="int8"),
    ],
    ids=repr,
)
def test_an_int8_convolution_meets_the_peers_quick_paths(workload, monkeypatch):
    device = devices.open_device(devices.require_device(CPU)[1])
    installed = peers.installed(device.info)
    require({ORT, "OpenVINO"} <= installed.keys(), "onnxruntime and openvino")
    models, compiled = [], installed["OpenVINO"]._compiled
    monkeypatch.setattr(
        installed["OpenVINO"], "_compiled", lambda *a: models.append(compiled(*a)) or models[-1]
    )
    workload, arrays, fault = requantized.for_peers(workload, [*Case.of(workload).inputs.values()])
    found = {}
    for module in installed.values():
        found |= module.contenders(workload, arrays, device)
    assert found.keys() == {ORT, "OpenVINO"}
    for peer in found.values():
        assert fault(peer.result()) is None and fault(peer.result() // 2)
    layers = [x.rt_info for x in models[0].get_runtime_model().get_ops()]
    [convolution] = [each for each in layers if each["layerType"].astype(str) == "Convolution"]
    assert convolution["runtimePrecision"].astype(str) == "u8"


def test_contenders_take_turns_and_each_warms_up_in_its_own():
    turns = []

    def contender(name):
        def timer(calls):
            is_cold = turns[-1:] != [name]
            turns.extend([name] * is_cold)
            time.sleep(0.02)
            return 9.0 if is_cold else 1.0

        return timing.Contender("", lambda: None, timer)

    result = unmeasured(Benchmark("softmax", "", ops.softmax((2, 2))))
    comparison = Comparison(result, contender("a"), lambda output: None)
    comparison.add_peers("library", lambda: {name: contender(name) for name in "bc"})
    for _ in range(3):
        comparison.run_round()
    assert [each.samples for each in (result, *result.peers.values())] == [[1.0] * 3] * 3
    assert "".join(turns) == "abc" + "bca" + "cab"


def test_the_next_turn_waits_for_spinning_threads(monkeypatch):
    used = iter([0.0, 0.012, 0.012, 0.02, 0.02, 0.02, "one window too many"])
    monkeypatch.setattr(timing.time, "process_time", lambda: next(used))
    monkeypatch.setattr(timing, "_IDLE_TIMEOUT_SECONDS", 60)
    timing.wait_until_idle()
    assert list(used) == ["one window too many"]
