"""A small network with awkward names, and checking a sample's files against ONNX Runtime."""

import importlib.util
import json

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from autotune.dispatch import log_sources
from autotune.export.model import export_model
from autotune.measure.mismatch import mismatch
from tests.support import require

# Each would end a string, a comment or a path if it were pasted in.
FEATURES, POOLED = '../a/"b"*/ ??/\\', "${x}%s;é\n#error"


def save_small(path, seed=0):
    """Two layers share a packed weight, and two read another as it is."""
    random, node = np.random.default_rng(seed), helper.make_node
    sizes = {"w": (8, 3, 3, 3), "b": (8,), "shared": (8, 8, 3, 3), "table": (5, 8), "fc": (3, 8)}
    weights = {name: random.standard_normal(size, np.float32) for name, size in sizes.items()}
    nodes = [
        node("Conv", ["image", "w", "b"], ["first"], pads=[1] * 4),
        node("Relu", ["first"], [FEATURES], name=POOLED),
        node("Conv", [FEATURES, "shared"], ["second"], pads=[1] * 4),
        node("Conv", ["second", "shared"], ["third"], pads=[1] * 4),
        node("Add", ["third", FEATURES], ["sum"]),
        node("GlobalAveragePool", ["sum"], ["mean"]),
        node("Flatten", ["mean"], [POOLED]),
        node("Gather", ["table", "ids"], ["rows"]),
        node("Mul", [POOLED, "rows"], ["mixed"]),
        node("Gemm", ["mixed", "fc"], ["scores"], transB=1),
        node("Less", ["rows", "b"], ["is/small"]),
    ]
    graph = helper.make_graph(
        nodes,
        "small",
        [
            helper.make_tensor_value_info("image", TensorProto.FLOAT, (1, 3, 6, 5)),
            helper.make_tensor_value_info("ids", TensorProto.INT64, (2,)),
        ],
        [
            helper.make_tensor_value_info("scores", TensorProto.FLOAT, (2, 3)),
            helper.make_tensor_value_info("is/small", TensorProto.BOOL, (2, 8)),
        ],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    opsets = [helper.make_opsetid("", 18)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path


def compile_small(folder, target, seed=0):
    """Returns the ONNX file and the project."""
    path, project = save_small(folder / "small.onnx", seed), folder / "network"
    export_model(path, project, target, None, log_sources(None), {}, "tuned", None)
    return path, project


def manifest_of(project):
    return json.loads((project / "manifest.json").read_text())


def write_inputs(project, folder):
    random, inputs = np.random.default_rng(1), {}
    for each in manifest_of(project)["inputs"]:
        array = inputs[each["name"]] = random.uniform(0, 4, each["shape"]).astype(each["dtype"])
        array.tofile(folder / each["file"])
    return inputs


def check_layers(path, project, inputs, folder):
    """Every output and stored tensor in `folder`. Returns their names."""
    require(importlib.util.find_spec("onnxruntime"), "onnxruntime")
    import onnxruntime

    manifest, model = manifest_of(project), onnx.load(path)
    model.graph.ClearField("output")
    names = [each["name"] for each in manifest["stored"]]
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    results = onnxruntime.InferenceSession(model.SerializeToString()).run(names, inputs)
    expected = dict(zip(names, results, strict=True))
    for each in manifest["outputs"] + manifest["stored"]:
        found = np.fromfile(folder / each["file"], each["dtype"]).reshape(each["shape"])
        wanted = expected[each["name"]]
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        assert mismatch(np.atleast_1d(found), np.atleast_1d(wanted), 1e-3) is None, each["name"]
    return names
