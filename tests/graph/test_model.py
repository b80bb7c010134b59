"""`autotune.compile` and the model that it returns."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest

import autotune
from autotune import Error
from autotune.graph.source import Source
from autotune.runtime import executor
from tests import cuda_standin
from tests.graph import networks
from tests.graph.networks import assert_agrees, expected, inputs_for
from tests.support import CPU, GPU, require

pytestmark = pytest.mark.usefixtures("shared_kernels")
TARGETS = [
    "llvm",
    pytest.param(CPU, marks=pytest.mark.slow),
    pytest.param(GPU, marks=pytest.mark.slow),
]
LAYERS, OPEN_LAYERS = networks.layers(), networks.layers("rows")
X = np.random.default_rng(1).standard_normal((2, 32), np.float32)


@pytest.fixture(params=TARGETS)
def layers(request):
    return autotune.compile(LAYERS, request.param)


def close(result, wanted):
    return np.allclose(result, wanted, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["llvm", GPU])
@pytest.mark.parametrize("name", networks.STRUCTURES)
def test_small_networks_of_the_suites_structures_agree(name, target):
    proto = networks.STRUCTURES[name]()
    assert_agrees(autotune.compile(proto, target), proto)


@pytest.mark.slow
def test_on_cuda():
    cases = Path(__file__).with_name("cuda_cases.py")
    result = cuda_standin.python("-m", "pytest", "-q", "-p", "no:cacheprovider", cases)
    assert result.returncode == 0, result.stdout + result.stderr


def test_it_describes_itself(layers):
    assert (layers.inputs, layers.outputs) == (
        {"x": ((2, 32), "float32")},
        {"y": ((2, 8), "float32")},
    )
    assert [each.output.shape for each in layers.workloads] == [(2, 48), (2, 8)]
    assert (layers.launches, layers.memory) == (2, 4096)
    profile = layers.profile(X)
    assert list(profile) == ["nodes", "workload", "template", "origin", "seconds"]
    assert list(profile.nodes) == [["product", "hidden"], ["y"]]
    assert list(profile.workload) == layers.workloads and (profile.seconds > 0).all()


def test_inputs_go_in_order_or_by_name_and_outputs_come_as_a_tuple():
    graph = """(float[3] a, float[3] self, float[3] unused) => (float[3] y, float[3] a, float[3] z)
        { y = Sub(a, self)  z = Identity(y) }"""
    compiled = autotune.compile(networks.model(graph), "llvm")
    a, b, c = X[:, :9].reshape(6, 3)[:3]
    for y, same, z in compiled(a, b, c), compiled(a, unused=c, self=b):
        assert np.array_equal([y, same, z], [a - b, a, a - b])
        assert not np.shares_memory(same, a) and not np.shares_memory(y, z)


@pytest.mark.parametrize("target", TARGETS)
def test_outputs_that_are_an_input_a_constant_a_view_or_a_repeat_are_arrays_of_their_own(target):
    graph = """(float[2, 32] x) => (float[2, 32] x, c, y, t, y, twin, y, n) {
        y = Relu(x)  t = Transpose(y)  twin = Relu(x)  n = Neg(x)
    }"""
    model, y = autotune.compile(networks.model(graph, c=2 * X), target), np.maximum(X, 0)
    wanted = [X, 2 * X, y, y.T, y, y, y, -X]
    on_host, on_device = model(X), model(x := model.device.to_device(X))
    for number, (here, there) in enumerate(zip(on_host, on_device, strict=True)):
        assert np.array_equal([here, there.get()], [wanted[number]] * 2)
        here[...] = 7
        there.set(here)
    assert all(map(np.array_equal, model(x.get()), wanted)) and len(model.outputs) == len(wanted)


PAIR = networks.model("""(float[2, 32] x, float[2, 32] out) => (float[2, 32] y, float[2, 32] z) {
    y = Sub(x, out)  z = Neg(y)
}""")


def test_out_takes_host_and_device_arrays_and_allocates_none(layers, monkeypatch):
    device, wanted = layers.device, layers(X)
    here, strided = np.zeros((2, 8), np.float32), np.zeros((2, 16), np.float32)[:, ::2]
    x, there, mixed = map(device.to_device, (X, here, here))
    for name in "allocate", "empty":
        monkeypatch.setattr(device, name, None)
    for given, out in (X, here), (x, strided), (x, there), (X, mixed):
        assert layers(given, out=out) is out
    assert np.array_equal([here, strided, there.get(), mixed.get()], [wanted] * 4)


def test_out_takes_several_outputs_unless_it_names_an_input():
    model, (y, z) = autotune.compile(PAIR, "llvm"), np.zeros((2, 2, 32), np.float32)
    assert np.array_equal(model(X, out=-X), [2 * X, -2 * X])
    assert np.array_equal(model(out=-X, x=X), [2 * X, -2 * X])
    first, second = model(X, -X, out=[y, z])
    assert first is y and second is z and np.array_equal([y, z], [2 * X, -2 * X])
    rows = np.concatenate([X, X[:1]])
    model(rows[:2], -X, out=(rows[1:], z))  # The output overlaps the input.
    assert np.array_equal([rows[1:], z], [2 * X, -2 * X])


def test_out_has_the_size_of_the_call():
    model, out = autotune.compile(OPEN_LAYERS, "llvm", shapes={"x": (2, 32)}), np.zeros((1, 8), "f")
    assert close(model(X[:1], out=out), expected(OPEN_LAYERS, {"x": X[:1]})["y"]) and out.any()


def test_an_unusable_out_is_named_and_nothing_is_written():
    model, (x, y, z) = autotune.compile(PAIR, "llvm"), np.ones((3, 2, 32), np.float32)
    there = model.device.to_device(x)
    for given, out, cause in [
        (x, y, r"out takes the outputs: \(y, z\)"),
        (x, (y, z[0]), r"z must have the shape \(2, 32\)"),
        (x, (y, z.astype(float)), "z must have the dtype float32"),
        (x, (y, np.broadcast_to(z, z.shape)), "z is read-only"),
        (x, (y, y[::-1]), "y must not share its memory with z"),
        (x, (y, x), "z must not share its memory with x"),
        (there, (y, there), "z must not share its memory with x"),
    ]:
        with pytest.raises(Error, match=cause):
            model(given, X, out=out)
    assert (np.array([x, y, z, there.get()]) == 1).all()


def test_any_host_array_will_do(layers):
    class Foreign:
        __dlpack__, __dlpack_device__ = X.__dlpack__, X.__dlpack_device__

    misaligned = np.frombuffer(b"." + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    for given in np.asfortranarray(X), misaligned, Foreign():
        assert close(layers(given), expected(LAYERS, {"x": X})["y"])


def test_a_result_outlives_the_next_call(layers):
    on_device = [layers(layers.device.to_device(x)) for x in (X, -X)]
    on_host = [layers(x) for x in (X, -X)]
    for x, there, here in zip((X, -X), on_device, on_host, strict=True):
        assert close([there.get(), here], expected(LAYERS, {"x": x})["y"])


def test_a_run_allocates_nothing_and_copies_no_device_array(layers, monkeypatch):
    x = layers.device.to_device(X)
    layers(X)
    allocated, allocate = [], layers.device.allocate
    monkeypatch.setattr(layers.device, "allocate", lambda n: allocated.append(n) or allocate(n))
    wanted = layers(X)
    assert not allocated
    for copy in "read", "write", "mirror", "synchronize":
        monkeypatch.setattr(layers.device, copy, None)
    result = layers(x)
    assert allocated in ([], [wanted.nbytes])  # what it returns
    monkeypatch.undo()
    assert np.array_equal(result.get(), wanted)


def test_threads_get_their_own_results(layers):
    inputs = [X * n for n in range(200)]
    wanted = [layers(x) for x in inputs]
    with ThreadPoolExecutor(4) as threads:
        assert np.array_equal(list(threads.map(layers, inputs)), wanted)


def test_a_trace_has_onnxs_names_and_layout():
    graph = """(float[1, 2, 3, 4] x) => (float[1, 5] y) {
        c = Conv(x, w)  r = Relu(c)  m = GlobalMaxPool(r)  y = Flatten(m)
    }"""
    proto = networks.model(graph, w=(5, 2, 1, 1))
    compiled = autotune.compile(proto, "llvm")
    inputs = inputs_for(compiled.inputs)
    trace = compiled.trace(**inputs)
    assert trace.keys() == {"r", "m", "y"}
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, "rm"))
    for name, wanted in expected(proto, inputs).items():
        assert trace[name].shape == wanted.shape and close(trace[name], wanted)


def test_the_weights_as_the_file_has_them_are_released(monkeypatch):
    held, make = [], executor.Executor._make_constants

    def noting(self, constants, weights):
        held.extend(map(weakref.ref, weights.values()))
        make(self, constants, weights)

    monkeypatch.setattr(executor.Executor, "_make_constants", noting)
    proto = networks.model(
        "(float[40, 32] x) => (float[40, 48] y) { y = MatMul(x, w) }", w=(32, 48)
    )
    compiled = autotune.compile(proto, "llvm")
    gc.collect()
    assert [each() for each in held] == [None]
    [step] = compiled._schedule.steps
    assert step.packing and step.buffers["weight"] not in compiled._executor._buffers
    assert_agrees(compiled, proto)


def test_a_second_compile_reads_no_onnx_until_a_file_changes(tmp_path, monkeypatch):
    external = {"save_as_external_data": True, "location": "weights"}
    path = networks.saved(networks.layers(), tmp_path / "m.onnx", **external)
    first = autotune.compile(path, "llvm")(X)
    with monkeypatch.context() as patched:
        patched.setattr(Source, "read", None)
        assert np.array_equal(autotune.compile(path, "llvm")(X), first)
    weights = tmp_path / "weights"
    (np.fromfile(weights, np.float32) * 2).tofile(weights)
    assert_agrees(autotune.compile(path, "llvm"), onnx.load(path))


@pytest.mark.parametrize("damage", ["cut", "lost"])
def test_a_damaged_cache_only_costs_time(home, tmp_path, damage):
    autotune.compile(path := networks.saved(LAYERS, tmp_path / "m.onnx"), "llvm")
    files = sorted((home / "cache/models").iterdir(), key=lambda file: file.stat().st_size)
    for file in files:
        file.unlink() if damage == "lost" else file.write_bytes(file.read_bytes()[:-1])
        assert_agrees(autotune.compile(path, "llvm"), LAYERS)
    assert len(files) == 5


@pytest.mark.slow
def test_a_second_process_imports_no_onnx(tmp_path):
    path = networks.saved(LAYERS, tmp_path / "m.onnx")
    total = autotune.compile(path, "llvm")(np.ones((2, 32), np.float32)).sum()
    script = """if True:
        import sys, autotune, numpy as np
        print(autotune.compile(sys.argv[1], "llvm")(np.ones((2, 32), np.float32)).sum())
        print(*{"onnx", "pandas", "xgboost"} & sys.modules.keys())"""
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True).split() == [
        str(total)
    ]


@pytest.mark.slow
def test_its_workloads_can_be_tuned_and_the_next_compile_uses_that(no_reference_logs):
    with pytest.raises(Error, match=r"no tuned record.*autotune tune --model"):
        autotune.compile(LAYERS, "llvm", require="tuned")
    autotune.tune(autotune.compile(LAYERS, "llvm").workloads, "llvm", trials=2)
    compiled = autotune.compile(LAYERS, "llvm")
    assert set(compiled.profile(X).origin) == {"tuned"}
    assert_agrees(compiled, LAYERS)
    other = autotune.compile(OPEN_LAYERS, "llvm", shapes={"x": (2, 32)})
    assert set(other.profile(X[:1]).origin) == {"tuned"}  # It takes the nearest tuned size.


@pytest.mark.slow
def test_an_exported_program_keeps_its_names_and_its_dynamic_shapes():
    require(find_spec("torch") and find_spec("onnxscript"), "torch and onnxscript")
    import torch

    module = torch.nn.Sequential(torch.nn.Linear(32, 8), torch.nn.GELU()).eval()
    x = torch.from_numpy(X)
    program = torch.export.export(module, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    compiled = autotune.compile(program, "llvm", shapes={"input": (2, 32)})
    for given in x, x.repeat(3, 1):
        assert close(compiled(input=given), module(given).detach().numpy())
