import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from autotune import Error, Target, ops
from autotune.graph.workloads import layers_of

node = helper.make_node


@pytest.fixture
def save(tmp_path):
    def saved(nodes, inputs, constants=None, opset=18, element=TensorProto.FLOAT, **options):
        graph = helper.make_graph(
            nodes,
            "model",
            [helper.make_tensor_value_info(name, element, shape) for name, shape in inputs.items()],
            [helper.make_empty_tensor_value_info(nodes[-1].output[0])],
            [numpy_helper.from_array(np.asarray(v), k) for k, v in (constants or {}).items()],
        )
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("vendor", 1)]
        onnx.save(helper.make_model(graph, opset_imports=opsets), tmp_path / "m.onnx", **options)
        return str(tmp_path / "m.onnx")

    return saved


def found(path, shapes=None):
    notes = []
    sizes = [{name: tuple(shape) for name, shape in (shapes or {}).items()}]
    return layers_of(path, sizes, Target("cuda"), notes.append), "\n".join(notes)


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    ("data", "weight", "attributes"),
    [
        ((1, 2, 7, 8), (3, 2, 2, 3), {"auto_pad": "SAME_UPPER", "strides": [1, 2]}),
        ((1, 2, 7, 8), (3, 2, 2, 3), {"auto_pad": "SAME_LOWER", "strides": [1, 2]}),
        ((1, 2, 7, 8), (3, 2, 3, 3), {"auto_pad": "VALID", "dilations": [2, 1]}),
        ((2, 4, 7, 8), (6, 2, 3, 3), {"pads": [0, 1, 2, 3], "group": 2}),
        ((1, 2, 9), (3, 2, 3), {"pads": [1, 2], "strides": [2]}),
    ],
)
def test_a_convolution_computes_what_onnx_does(save, data, weight, attributes):
    shapes = {"x": data, "w": weight, "b": weight[:1]}
    path = save([node("Conv", list(shapes), ["y"], **attributes)], shapes)
    [workload], _ = found(path)
    arrays = workload.make_inputs(np.random.default_rng(0))
    feeds = {name: a.reshape(shapes[name]) for name, a in zip(shapes, arrays, strict=True)}
    [expected] = ReferenceEvaluator(path).run(None, feeds)
    result = workload.reference(*arrays)
    np.testing.assert_allclose(result if len(data) == 4 else result[:, :, 0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "shapes", "attributes", "expected"),
    [
        ("Gemm", [(2, 3), (3, 4)], {}, ops.dense((2, 3), (4, 3))),
        ("Gemm", [(3, 2), (4, 3)], {"transA": 1, "transB": 1}, ops.dense((2, 3), (4, 3))),
        ("Gemm", [(2, 3), (3, 4), (4,)], {}, ops.dense((2, 3), (4, 3), bias=True)),
        ("Gemm", [(2, 3), (3, 4), (2, 4)], {}, ops.dense((2, 3), (4, 3))),
        ("MatMul", [(5, 2, 3), (3, 4)], {}, ops.dense((10, 3), (4, 3))),
        ("MatMul", [(3,), (3,)], {}, ops.dense((1, 3), (1, 3))),
        ("MatMul", [(5, 1, 2, 3), (6, 3, 4)], {}, ops.batch_matmul((30, 2, 3), (30, 4, 3))),
        ("LogSoftmax", [(2, 3, 4)], {"axis": 1}, ops.softmax((2, 3, 4), axis=1, log=True)),
        ("ReduceMax", [(2, 3)], {}, ops.reduce((2, 3), op="max", keepdims=True)),
        ("ArgMin", [(2, 3)], {"keepdims": 0}, ops.reduce((2, 3), op="argmin", axis=0)),
    ],
)
def test_a_node_becomes_its_workload(save, kind, shapes, attributes, expected):
    inputs = dict(zip("abc", shapes, strict=False))
    assert found(save([node(kind, list(inputs), ["y"], **attributes)], inputs)) == ([expected], "")


def test_older_operator_sets_keep_their_meaning(save):
    nodes = [node("Softmax", ["x"], ["s"]), node("ReduceMean", ["s"], ["y"], axes=[-1], keepdims=0)]
    workloads, _ = found(save(nodes, {"x": (2, 3, 4)}, opset=11))
    assert workloads == [ops.softmax((2, 12)), ops.reduce((2, 3, 4), op="mean", axis=2)]


def test_external_weights_need_not_be_present(save, tmp_path):
    nodes = [node("MatMul", ["x", "w"], ["p"]), node("ReduceSum", ["p", "axes"], ["y"])]
    external = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    path = save(nodes, {"x": (2, 64)}, {"w": zeros(64, 32), "axes": [1]}, **external)
    product = ops.dense((2, 64), (32, 64))
    assert found(path) == ([product, ops.reduce((2, 32), axis=1, keepdims=True)], "")
    (tmp_path / "weights").unlink()
    workloads, notes = found(path)
    assert workloads == [product] and "'axes'" in notes


def test_shapes_computed_at_run_time_are_followed(save):
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Equal", ["shape", "seven"], ["is_seven"]),
        node("Where", ["is_seven", "one", "shape"], ["wanted"]),
        node("Constant", [], ["unit"], value=numpy_helper.from_array(zeros(1, 1))),
        node("ReduceMax", ["x"], ["top"]),
        node("Add", ["top", "unit"], ["seed"]),
        node("Expand", ["seed", "wanted"], ["wide"]),
        node("Softmax", ["wide"], ["y"]),
    ]
    path = save(nodes, {"x": ("batch", "length")}, {"seven": [7], "one": [1]})
    assert found(path, {"": [7, 5]})[0][-1] == ops.softmax((1, 5))


def test_dynamic_shapes_ask_for_input_shape(save):
    path = save([node("MatMul", ["a", "b"], ["y"])], {"a": (2, "k"), "b": ("k", 4)})
    with pytest.raises(Error, match=r"each name in --input-shape a=2,k$"):
        found(path)
    assert found(path, {"a": [2, 3]})[0] == [ops.dense((2, 3), (4, 3))]
    for shapes, message in [
        ({"a": [3, 3]}, "does not fit the input 'a'"),
        ({"a": [2]}, "does not fit the input 'a'"),
        ({"a": [2, -1]}, "at least 0"),
        ({"a": [2, 10**30]}, "sizes up to"),
        ({"c": [2, 3]}, "unknown input 'c'"),
    ]:
        with pytest.raises(Error, match=message):
            found(path, shapes)


def test_what_is_left_out_is_listed(save):
    nodes = [
        node("Conv", ["x", "w"], ["a"], name="volume"),
        node("Relu", ["a"], ["b"]),
        node("Softmax", ["b"], ["c"]),
        node("Softmax", ["c"], ["d"], domain="vendor"),
        node("Softmax", ["d"], ["y"], name="after"),
    ]
    workloads, notes = found(save(nodes, {"x": (1, 1, 2, 2, 2, 2)}, {"w": zeros(*[1] * 6)}))
    assert workloads == [ops.softmax((1, 1, 2, 2, 2, 2))]
    assert "Conv 'volume': it is 4-dimensional" in notes
    assert "Softmax 'after': the shape of its input 'd'" in notes
    assert "1 Relu, 1 vendor.Softmax" in notes


def test_a_model_with_nothing_to_tune_is_an_error(save):
    with pytest.raises(Error, match="has no Conv"):
        found(save([node("Softmax", ["x"], ["y"])], {"x": (2, 3)}, element=TensorProto.DOUBLE))


@pytest.mark.parametrize("contents", [b"", b"version https://git-lfs", b"\x08\x07\x3a\xff\x01cut"])
def test_another_kind_of_file_is_one_clear_line(tmp_path, contents):
    (tmp_path / "model.json").write_bytes(contents)
    with pytest.raises(Error, match=r"^[^\n]*cannot be read as an ONNX model[^\n]*$"):
        found(str(tmp_path / "model.json"))


def test_built_in_networks():
    assert len(found("resnet18")[0]) == 21
    with pytest.raises(Error, match="fixed shapes"):
        found("resnet18", {"": [2, 3, 224, 224]})
    with pytest.raises(Error, match="one of resnet18"):
        found("resnet19")


@pytest.mark.slow
def test_the_command_tunes_a_file_and_counts_repeats(save):
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("MatMul", ["a", "w"], ["b"])]
    path = save([*nodes, node("Softmax", ["b"], ["y"])], {"x": ("n", 16)}, {"w": zeros(16, 16)})
    flags = ["--model", path, "--input-shape", "4,16", "--target", "opencl", "--trials", "2"]
    command = [sys.executable, "-m", "autotune", "tune", *flags, "--json"]
    results = json.loads(subprocess.check_output(command))["results"]
    counts = [(each["workload"]["operator"], each["count"]) for each in results]
    assert counts == [("dense", 2), ("softmax", 1)]
    assert all(each["seconds"] > 0 for each in results)


def test_a_layer_that_the_target_lacks_is_left_out(save, cli, tmp_path):
    nodes = [
        node("Softmax", ["x"], ["y"]),
        node("Cast", ["y"], ["half"], to=TensorProto.FLOAT16),
        node("Softmax", ["half"], ["z"]),
    ]
    model, flags = save(nodes, {"x": [4, 8]}), ["--target", "opencl -device=cpu", "--json"]
    _, out, err = cli("export", "--model", model, "--out", tmp_path / "lib", *flags)
    assert len(json.loads(out)["entries"]) == 1 and "float16 needs a GPU" in err
