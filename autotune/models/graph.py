"""An ONNX file's nodes with the shape of every tensor. No layer is run and no weight is needed."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from autotune.errors import Error
from autotune.models.inputs import fix_input_shapes
from autotune.tensor import Array, Tensor

STANDARD_DOMAINS = ("", "ai.onnx")
_SMALL = 1024  # elements; only a tensor this small is taken to hold shapes or axes
_LARGEST_FILE = 2**31  # protobuf's limit


@dataclass(frozen=True)
class Graph:
    nodes: list[NodeProto]  # without those that only compute shapes and small constants
    tensors: dict[str, Tensor]  # those whose shape is known
    constants: dict[str, Array]  # the small ones
    opset: int


def read(path: Path, input_shapes: Mapping[str, Sequence[int]]) -> Graph:
    try:
        return _read(path, input_shapes)
    except Error:
        raise
    except Exception as error:  # onnx and protobuf share no base class for a damaged file
        reason = " ".join(str(error).split())
        raise Error(f"{path} cannot be read as an ONNX model: {reason}") from error


def _read(path: Path, input_shapes: Mapping[str, Sequence[int]]) -> Graph:
    if path.stat().st_size >= _LARGEST_FILE:
        raise ValueError("it has 2 GiB or more; save it with external weights")
    model = onnx.load(path, format="protobuf", load_external_data=False)
    versions = [each.version for each in model.opset_import if each.domain in STANDARD_DOMAINS]
    if not versions or not model.graph.node:
        raise ValueError("it has no graph of standard operators")
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    model.ir_version = max(model.ir_version, 4)  # before that, every constant had to be an input

    constants, weights = _take_constants(model.graph, path.parent)
    fix_input_shapes(model.graph, input_shapes)
    model.graph.input.extend(weights)
    # ONNX's inference stops at many a shape that is computed at run time. Computing those that
    # are within reach lets the next round get further.
    while True:
        del model.graph.initializer[:]
        model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        tensors = _known_tensors(model.graph)
        tensors |= {name: Tensor(each.shape, each.dtype.name) for name, each in constants.items()}
        if not _fold(model, tensors, constants, versions[0]):
            return Graph(list(model.graph.node), tensors, constants, versions[0])


def _take_constants(
    graph: GraphProto, folder: Path
) -> tuple[dict[str, Array], list[onnx.ValueInfoProto]]:
    """Remove the stored tensors. Of small ones the values are returned, of others the types."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            stored[node.output[0]] = graph.node.pop(index).attribute[0].t
    for index, value in reversed(list(enumerate(graph.input))):
        if value.name in stored:
            del graph.input[index]

    constants, weights = {}, []
    for name, tensor in stored.items():
        if math.prod(tensor.dims) <= _SMALL:
            with suppress(OSError, onnx.checker.ValidationError):  # its external file is absent
                constants[name] = numpy_helper.to_array(tensor, str(folder))
        if name not in constants:
            weights.append(helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
    return constants, weights


def _known_tensors(graph: GraphProto) -> dict[str, Tensor]:
    known = {}
    for value in (*graph.input, *graph.value_info, *graph.output):
        tensor = value.type.tensor_type
        is_sized = all(dimension.HasField("dim_value") for dimension in tensor.shape.dim)
        if tensor.elem_type and tensor.HasField("shape") and is_sized:
            shape = tuple(dimension.dim_value for dimension in tensor.shape.dim)
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            known[value.name] = Tensor(shape, dtype.name)
    return known


def _fold(
    model: ModelProto, tensors: Mapping[str, Tensor], constants: dict[str, Array], opset: int
) -> bool:
    """Turn the nodes whose small results can be known into constants. Whether there were any."""
    folded = []
    for index, node in enumerate(model.graph.node):
        if (feeds := _feeds(node, tensors, constants)) is None:
            continue
        from onnx.reference import ReferenceEvaluator  # slow to import, and often not needed

        # Whatever the evaluator cannot do stays a node, and what depends on it is left out.
        with suppress(Exception), np.errstate(all="ignore"):
            results = ReferenceEvaluator(_alone(node), opsets={"": opset}).run(None, feeds)
            constants.update(zip(node.output, map(np.asarray, results), strict=True))
            folded.append(index)
    for index in reversed(folded):
        del model.graph.node[index]
    return bool(folded)


def _alone(node: NodeProto) -> GraphProto:
    """As a graph, because for a bare node the evaluator assumes the newest operator set."""
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
    return helper.make_graph([node], "alone", [], outputs)


def _feeds(
    node: NodeProto, tensors: Mapping[str, Tensor], constants: Mapping[str, Array]
) -> dict[str, Array] | None:
    """The inputs to evaluate a node on; None unless they are known and the work is small."""
    if not all(name in tensors and tensors[name].size <= _SMALL for name in node.output):
        return None
    if any(attribute.HasField("g") for attribute in node.attribute):  # a loop might never end
        return None
    names = list(filter(None, node.input))
    if node.op_type in ("Shape", "Size") and names[0] in tensors:
        return {names[0]: np.broadcast_to(False, tensors[names[0]].shape)}
    return {name: constants[name] for name in names} if constants.keys() >= set(names) else None
