"""This module infers the types and shapes of one node's results."""

from contextlib import suppress

import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from autotune.errors import Error
from autotune.extent import is_at_least, is_symbolic
from autotune.graph.dimensions import as_onnx, require_short
from autotune.graph.node import Node, inputs_of, tensor_of
from autotune.graph.node_checks import check_node
from autotune.graph.nodes import SHAPES, SYMBOLIC_SHAPES
from autotune.graph.reading import MissingWeights, constant, one_line

_SMALL = 1024  # elements; only a tensor this small is taken to hold shapes or axes


def infer(node: ir.Node) -> None:
    """Give the node's results their types and shapes, or raise an `Error` that says its fault."""
    if node.domain:
        return _infer_contributed(node)
    if not all(map(tensor_of, inputs_of(node))):
        check_node(node)
        return  # the shapes that the file stores are all there is to go by
    for output in node.outputs:
        output.shape = None
    check_node(node)
    model = alone(node)
    for value in inputs_of(node):
        if (tensor := tensor_of(value)) and is_at_least(_SMALL, tensor.size):
            with suppress(MissingWeights):
                if (array := constant(value)) is not None:
                    model.graph.initializer.append(numpy_helper.from_array(array, value.name))
    try:
        inferred = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        raise Error(one_line(error).rpartition("Error] ")[2]) from None
    # ONNX's own rules do no arithmetic on symbols, and a few differ from the runtimes'.
    rules = SYMBOLIC_SHAPES | SHAPES if (ours := Node(node)).is_symbolic else SHAPES
    shapes = rules[node.op_type](ours) if node.op_type in rules else None
    named = [value for value in node.outputs if value.name]
    for position, (output, info) in enumerate(zip(named, inferred.graph.output, strict=True)):
        output.type = ir.serde.deserialize_type_proto_for_type(info.type)
        output.shape = ir.serde.deserialize_type_proto_for_shape(info.type)
        if (shape := shapes[position] if isinstance(shapes, list) else shapes) is not None:
            require_short(shape)
            output.shape = as_onnx(shape)
            for size in filter(is_symbolic, shape):
                ours.assume_at_least(size, 0)


def _infer_contributed(node: ir.Node) -> None:
    """These are ONNX Runtime's nodes for quantized weights. A result has its scales' type."""
    if len(node.inputs) < 3 or None in node.inputs[:3] or len(node.outputs) != 1:
        raise Error("it needs at least three inputs, and one output")
    if all(map(tensor_of, inputs_of(node))):
        [output], scales = node.outputs, node.inputs[2]
        assert scales is not None
        output.type, output.shape = scales.type, as_onnx(SHAPES[Node(node).kind](Node(node)) or ())


def alone(node: ir.Node) -> onnx.ModelProto:
    """Return a model of this node only."""
    inputs = [ir.serde.serialize_value(value) for value in inputs_of(node)]
    outputs = [helper.make_empty_tensor_value_info(each.name) for each in node.outputs if each.name]
    graph = helper.make_graph([ir.serde.serialize_node(node)], "alone", inputs, outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", Node(node).opset)])
