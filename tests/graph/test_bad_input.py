"""What `compile` and a model refuse, and in which words."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import autotune
from autotune import Error, devices
from autotune.runtime.executor import Executor
from tests.graph import networks

pytestmark = pytest.mark.usefixtures("shared_kernels")
X = np.ones((2, 32), np.float32)


@pytest.fixture
def refusal(monkeypatch):
    """The message, which must be one line and come before anything is compiled."""
    monkeypatch.setattr(Executor, "__init__", None)

    def refusal(model, **options):
        with pytest.raises(Error) as raised:
            autotune.compile(model, "llvm", **options)
        assert "\n" not in str(raised.value)
        return str(raised.value)

    return refusal


def test_one_error_lists_every_unsupported_node(refusal):
    graph = """(float[1, 4] x, float[2] s) => (float[] y) {
        first = Hardmax(x)  between = Relu(first)  second = Hardmax(between)
        stretched = Resize(second, , s)  found = NonZero(second)  after = Cast <to = 1> (found)
        own = vendor.Swirl(after)  y = Sum(own, stretched)
    }"""
    proto = networks.model(graph)
    proto.opset_import.append(onnx.helper.make_opsetid("vendor", 1))
    kinds = (
        refusal(proto, fallback=False).removeprefix("these nodes cannot be compiled: ").split("; ")
    )
    assert [kind.partition(":")[0].strip(")") for kind in kinds] == [
        "2 Hardmax ('first', 'second'",
        "1 Resize ('stretched'",
        "1 NonZero ('found'",
        "1 vendor.Swirl ('own'",
    ]


def test_nodes_that_fail_only_for_an_unknown_size_are_not_listed(refusal):
    graph = """(float[4] x, int64 n) => (float[] y) <int64 zero = {0}, int64 one = {1}> {
        places = Range(zero, n, one)  size = Shape(places)  ones = ConstantOfShape(size)
        start = Sub(size, size)  part = Slice(x, start, size)  y = Add(part, ones)
    }"""
    [kind] = refusal(networks.model(graph), fallback=False).split("; ")
    assert "1 Range ('places': the shape of its result is not known until it runs" in kind


@pytest.mark.parametrize(
    ("graph", "words"),
    [
        ("(double[2] x) => (double[2] y) { y = Relu(x) }", ["1 Relu", "float64"]),
        ("(float[2] x, float[3] z) => (float[] y) { y = Add(x, z) }", ["1 Add", "dimensions"]),
        ("(float[2] x, int64[1] s) => (float[] y) { y = Reshape(x, s) }", ["until it runs"]),
        ("(float[2] x) => (float[2] y) { y = Relu(nowhere) }", ["'nowhere'"]),
        ("(float[n, 2] x) => (float[n, 2] y) { y = Det(x) }", ["1 Det ('y')"]),
        ("(float[] x) => (float[] y) { y = Relu(x) }", ["shapes=", "--input-shape x=SIZES"]),
    ],
)
def test_a_graph_that_cannot_be_compiled_is_told_why(refusal, graph, words):
    message = refusal(networks.model(graph), fallback=False)
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ("Relu(x, x)", "cannot have 2 inputs"),
        ('Add(x, "")', "lacks the input B"),
        ("Relu <alpha = 1.0> (x)", "no attribute 'alpha'"),
        ('LeakyRelu <alpha = "steep"> (x)', "alpha must be of the type FLOAT"),
        ("LRN(x)", "lacks the attribute size"),
        ("LRN <size = 0> (x)", "size cannot be 0"),
        ("Swish(x)", "operator set 20 has no such node"),
        ('Gelu <approximate = "sigmoid"> (x)', "not one of none, tanh"),
        ("LpNormalization <axis = 4> (x)", "has no axis 4"),
        ("PRelu(x, row)", "do not broadcast"),
        ("Conv <kernel_shape = [2, 2]> (x, point)", "kernel_shape is not that of its weight"),
        ("LSTM <hidden_size = 1> (cube, cube, cube)", "needs the shape (1, 12, 3)"),
        ('Resize(x, "", negative)', "a positive scale"),
    ],
)
def test_a_malformed_node_is_told_its_fault_on_an_input_and_on_a_constant(refusal, node, words):
    weights = {"row": (5,), "point": (2, 2, 1, 1), "cube": (3, 3, 3)}
    weights |= {"negative": np.float32([1, 1, 1, -2])}
    body = f"(float[] y) {{ y = {node} }}"
    assert words in refusal(networks.model(f"(float[1, 2, 3, 4] x) => {body}", **weights))
    assert words in refusal(networks.model(f"() => {body}", x=(1, 2, 3, 4), **weights))


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ({"z": (2, 32)}, "unknown input 'z'"),
        ({"x": (2, 33)}, "(2, 33) does not fit the input 'x', of shape (rows,32)"),
        ({"x": (-1, 32)}, "at least 0"),
        ((2, 32), "shapes takes a dict"),
        ({"x": (2**31 - 1, 32)}, "elements"),
    ],
)
def test_shapes_must_fit(refusal, shapes, words):
    assert words in refusal(networks.layers("rows"), shapes=shapes, fallback=False)


def test_what_is_no_model(refusal, tmp_path):
    assert "there is no file" in refusal(tmp_path / "absent.onnx")
    assert "not bytes" in refusal(networks.layers().SerializeToString())
    whole = networks.layers().SerializeToString()
    for length in 0, 10, len(whole) // 2, len(whole) - 1:
        (tmp_path / "m.onnx").write_bytes(whole[:length])
        assert "m.onnx cannot be read as an ONNX model" in refusal(tmp_path / "m.onnx")


@pytest.mark.parametrize("fault", ["missing", "short", "above", "absolute", "link"])
def test_external_weights_must_be_whole_and_in_the_models_folder(refusal, tmp_path, fault):
    external = {"save_as_external_data": True, "location": "weights"}
    path = networks.saved(networks.layers(), tmp_path / "model/m.onnx", **external)
    inside = tmp_path / "model/weights"
    outside = inside.rename(tmp_path / "weights")
    if fault == "short":
        inside.write_bytes(outside.read_bytes()[:-4])
    elif fault == "link":
        inside.symlink_to(outside)
    location = {"above": "../weights", "absolute": str(outside)}.get(fault, "weights")
    proto = onnx.load(path, load_external_data=False)
    for entry in (each for tensor in proto.graph.initializer for each in tensor.external_data):
        entry.value = location if entry.key == "location" else entry.value
    path.write_bytes(proto.SerializeToString())
    assert f"from the weights file {location}: " in refusal(path)
    assert "give the model's path" in refusal(proto)


def test_a_model_too_large_for_the_device(refusal, monkeypatch):
    device = devices.open_device(devices.require_device("llvm")[1])
    monkeypatch.setattr(device, "info", replace(device.info, memory_bytes=2**30))
    message = refusal(networks.layers("rows"), shapes={"x": (2**22, 32)})
    assert "the model is too big for llvm:0: it needs 1.4 GiB where 1.0 fit" in message


@pytest.mark.parametrize(
    ("inputs", "named", "words"),
    [
        ([X[:1]], {}, r"x must have the shape \(2, 32\), not \(1, 32\)"),
        ([X.astype(float)], {}, "x must have the dtype float32, not float64"),
        ([X.astype(">f4")], {}, "x must have the dtype float32, not >f4"),
        ([X.tolist()], {}, "x must be an array, not list"),
        ([], {"z": X}, "unknown input 'z'"),
        ([], {}, r"takes \(x\), each once, but was given 0"),
        ([X], {"x": X}, "each once, but was given 2"),
    ],
)
def test_a_call_is_checked(inputs, named, words):
    with pytest.raises(Error, match=words):
        autotune.compile(networks.layers(), "llvm")(*inputs, **named)


def test_only_dynamic_shapes_may_change_and_only_while_the_file_has_not(tmp_path):
    path = networks.saved(networks.padded_layers(), tmp_path / "m.onnx")
    model = autotune.compile(path, "llvm", shapes={"x": X.shape})
    before = model(X)
    with pytest.raises(Error, match=r"\(2, 31\) does not fit the input 'x'"):
        model(X[:, :31])
    networks.saved(networks.layers(), path)
    with pytest.raises(Error, match="has changed since it was compiled"):
        model(X[:1])
    assert np.array_equal(model(X), before)
