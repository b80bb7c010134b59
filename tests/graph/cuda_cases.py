"""Models on the stand-in CUDA driver. test_model.py runs these under it."""

import numpy as np
import pytest

import autotune
from tests.cuda_standin.driver import gpu
from tests.graph import networks

STREAM = 0x5150


@pytest.mark.parametrize("name", networks.STRUCTURES)
def test_small_networks_of_the_suites_structures_agree(name):
    proto = networks.STRUCTURES[name]()
    networks.assert_agrees(autotune.compile(proto, "cuda"), proto)


def test_a_run_is_one_graph_launch_on_the_callers_arrays():
    proto = networks.layers()
    model = autotune.compile(proto, "cuda")
    inputs = [networks.inputs_for(model.inputs, seed) for seed in (0, 1)]
    wanted = [networks.expected(proto, each)["y"] for each in inputs]
    assert np.allclose(model(**inputs[0]), wanted[0], atol=1e-4)
    allocations = set(gpu.memory)
    assert np.allclose(model(**inputs[1]), wanted[1], atol=1e-4)
    assert set(gpu.memory) == allocations

    arrays = [model.device.to_device(each["x"]) for each in inputs]
    with model.device.on_stream(STREAM):
        results = [model(x) for x in arrays]
    assert model.launches > 1 and [stream for stream, _ in gpu.queue] == [STREAM] * 2
    assert np.allclose([each.get() for each in results], wanted, atol=1e-4)


def test_an_index_out_of_range_raises_after_a_replay_and_after_each_of_a_callers_graph():
    table = np.arange(6, dtype=np.float32).reshape(3, 2)
    proto = networks.model("(int64[2] ids) => (float[2, 2] y) { y = Gather(t, ids) }", t=table)
    model = autotune.compile(proto, "cuda")
    device, good, bad = model.device, np.array([2, -3]), np.array([0, 3])
    with pytest.raises(autotune.Error, match="out of range"):
        model(bad)
    ids = device.to_device(bad)
    out = model(ids)
    assert len(gpu.queue) == 1
    with pytest.raises(autotune.Error, match="out of range"):
        out.get()

    gpu.capturing, gpu.captured = STREAM, []
    with device.on_stream(STREAM):
        model(ids, out=out)
    gpu.capturing = None
    for _ in range(2):
        ids.set(bad)
        gpu.queue += gpu.captured
        with pytest.raises(autotune.Error, match="out of range"):
            device.synchronize()
        ids.set(good)
        gpu.queue += gpu.captured
        assert np.array_equal(out.get(), table[good])
