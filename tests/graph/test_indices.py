"""An index that is out of range is an error, and the next call is right."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import autotune
from autotune import Error
from tests.graph import networks
from tests.support import CPU, GPU

pytestmark = pytest.mark.usefixtures("shared_kernels")
TARGETS = ["llvm", *(pytest.param(each, marks=pytest.mark.slow) for each in (CPU, GPU))]
TABLE = np.arange(40, dtype=np.float32).reshape(5, 8)
LOOKUP = networks.model("(int64[2] ids) => (float[2, 8] y) { y = Gather(table, ids) }", table=TABLE)
GOOD, BAD = np.array([4, -5]), np.array([0, 5])


@pytest.fixture(params=TARGETS)
def lookup(request):
    return autotune.compile(LOOKUP, request.param)


def test_each_way_to_run_raises_once(lookup):
    for run in lookup, lookup.trace, lookup.profile:
        for index in 5, -6, 2**32 + 1, -(2**63):
            with pytest.raises(Error, match="out of range in the node 'y', which chooses among 5"):
                run(np.array([0, index]))
            assert np.array_equal(lookup(GOOD), TABLE[GOOD])


def test_device_arrays_raise_by_the_next_wait(lookup):
    device = lookup.device
    good, bad = map(device.to_device, (GOOD, BAD))
    for wait in lambda y: y.get(), lambda _: device.synchronize(), lambda _: lookup(GOOD):
        with pytest.raises(Error, match="out of range"):
            wait(lookup(bad))
        assert np.array_equal(lookup(good).get(), TABLE[GOOD])


@pytest.mark.slow
def test_a_call_on_device_arrays_does_not_wait_and_its_error_outlives_the_model(monkeypatch):
    model = autotune.compile(LOOKUP, GPU)
    device = model.device
    good, bad = map(device.to_device, (GOOD, BAD))
    with monkeypatch.context() as patched:
        for wait in "read", "write", "synchronize":
            patched.setattr(device, wait, None)
        model(bad)
        result = model(good)
    del model
    gc.collect()
    with pytest.raises(Error, match="in an earlier call, an index is out of range"):
        device.synchronize()
    assert np.array_equal(result.get(), TABLE[GOOD])


def test_each_thread_gets_its_own_error(lookup):
    def raises(ids):
        try:
            lookup(ids)
        except Error:
            return True
        return False

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(raises, [GOOD, BAD] * 50)) == [False, True] * 50


@pytest.mark.parametrize(
    ("node", "good", "bad"),
    [
        ("Gather <axis = 1>", [7, -8], [8, 0]),
        ("GatherElements <axis = 1>", [[7], [-8]], [[8], [0]]),
        ("GatherND", [[4, 7], [0, -8]], [[0, 8], [0, 0]]),
    ],
)
def test_each_gather_checks_each_axis_of_given_or_constant_indices(node, good, bad):
    good, bad = np.array(good), np.array(bad)
    body = f"=> (y) {{ y = {node} (x, ids) }}"
    proto = networks.model(f"(float[5, 8] x, int64{list(good.shape)} ids) {body}")
    model = autotune.compile(proto, "llvm")
    with pytest.raises(Error, match="out of range"):
        model(TABLE, bad)
    networks.assert_agrees(model, proto, {"x": TABLE, "ids": good})
    with pytest.raises(Error, match="out of range"):
        autotune.compile(networks.model(f"(float[5, 8] x) {body}", ids=bad), "llvm")


def test_a_cached_model_checks_too(tmp_path):
    path = networks.saved(LOOKUP, tmp_path / "m.onnx")
    for _ in range(2):
        with pytest.raises(Error, match="out of range"):
            autotune.compile(path, "llvm")(BAD)


def test_constant_indices_are_not_checked_again():
    graph = "(float[5, 8] x) => (float[2, 8] y) { y = Gather(x, ids) }"
    schedule, _ = networks.compiler(networks.model(graph, ids=GOOD)).schedule({})
    assert [step.launches[0].arguments for step in schedule.steps] == [("data", "indices", "out")]
    assert not schedule.gathers


def test_the_check_leaves_a_take_its_records():
    compiler = networks.compiler(LOOKUP)
    [call], [step] = compiler.network({}).calls, compiler.schedule({})[0].steps
    assert step.workload.checked and step.workload.key == call.workload.key


def test_random_inputs_fit_a_table_of_one_row():
    graph = """(int32[64] kinds, int64[64] ids) => (float[64, 8] y)
        { a = Gather(one, kinds)  b = Gather(table, ids)  y = Add(a, b) }"""
    proto = networks.model(graph, one=TABLE[:1], table=TABLE)
    inputs = networks.compiler(proto).schedule({})[0].random_inputs()
    assert set(inputs["kinds"]) == {0} and set(inputs["ids"]) == {0, 1}
