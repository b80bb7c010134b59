"""This pass makes a float16 graph compute in float32, for a CPU. Its inputs and outputs stay."""

from functools import cache

import numpy as np
import onnx_ir as ir

from autotune.graph.node import Node
from autotune.graph.reading import constant

_HALF, _FLOAT = ir.TensorType(ir.DataType.FLOAT16), ir.TensorType(ir.DataType.FLOAT)
_CASTS = ("Cast", "CastLike")
# One rounding of what these read can change their results altogether.
_JUMPING = """ArgMax ArgMin Ceil Equal Floor Greater GreaterOrEqual IsInf Less LessOrEqual Mod Round
    Sign TopK"""


def widen_halves(graph: ir.Graph) -> None:
    """The types must be inferred already."""

    @cache
    def widened(value: ir.Value) -> ir.Value:
        """Return what takes the place of a constant, an input or a rounded result."""
        wide = _twin(value)
        if (tensor := value.const_value) is not None:
            wide.const_value = ir.LazyTensor(
                lambda: ir.tensor(np.asarray(constant(value), np.float32)),
                ir.DataType.FLOAT,
                ir.Shape(tensor.shape.numpy()),
            )
        elif producer := value.producer():
            graph.insert_after(producer, _cast(value, wide, name=f"widen {value.name}"))
        else:
            graph.insert_before(graph[0], _cast(value, wide, name=f"widen {value.name}"))
        return wide

    halves = {v for node in graph for v in (*node.inputs, *node.outputs) if v and v.type == _HALF}
    for node in [n for n in graph if not halves.isdisjoint((*n.inputs, *n.outputs))]:
        for position, value in enumerate(node.inputs):
            if value is not None and value.type == _HALF:
                node.replace_input_with(position, widened(value))
        for attribute in list(node.attributes.values()):  # ConstantOfShape has its value in one.
            if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _HALF.dtype:
                wide = ir.tensor(attribute.value.numpy().astype(np.float32))
                node.attributes[attribute.name] = ir.AttrTensor(attribute.name, wide)
        for value in node.outputs:
            if value.type == _HALF:
                _widen_result(value, node, graph)
        if Node(node).kind == "Cast" and "fault" not in node.meta:
            _bypass(node)


def _widen_result(value: ir.Value, node: ir.Node, graph: ir.Graph) -> None:
    is_rounded = _must_round(value, node)
    if is_rounded or value.is_graph_output():
        narrow = ir.Value(name=value.name, type=_HALF, shape=value.shape)
        for position, output in enumerate(graph.outputs):
            if output is value:
                graph.outputs[position] = narrow
        for reader, position in list(value.uses()) if is_rounded else ():
            reader.replace_input_with(position, narrow)
        name = Node(node).name
        value.name, value.meta["is_inner"] = f"{value.name} unrounded", True
        graph.insert_after(node, _cast(value, narrow, name=name))
    value.type = _FLOAT


def _must_round(value: ir.Value, node: ir.Node) -> bool:
    """The model's own casts round, except an attention's weights: that would split its kernel."""
    readers = [Node(reader) for reader, _ in value.uses()]
    if Node(node).kind in _CASTS:
        source = node.inputs[0] and node.inputs[0].producer()
        kinds = [Node(source).kind if source else "", *(reader.kind for reader in readers)]
        return kinds != ["Softmax", "MatMul"] and "is_inner" not in value.meta
    return any(
        reader.kind in _JUMPING.split()
        or (reader.kind in _CASTS and reader.outputs[0].type not in (_HALF, _FLOAT))
        for reader in readers
    )


def _bypass(cast: ir.Node) -> None:
    """A cast that has nothing left to do would hide the patterns that it stands in."""
    given, [result] = cast.inputs[0], cast.outputs
    if given is not None and given.type == result.type == _FLOAT:
        for reader, position in list(result.uses()):
            reader.replace_input_with(position, given)


def _twin(value: ir.Value) -> ir.Value:
    twin = ir.Value(name=f"{value.name} in float32", type=_FLOAT, shape=value.shape)
    twin.meta["is_inner"] = True
    return twin


def _cast(given: ir.Value, result: ir.Value, name: str) -> ir.Node:
    assert result.dtype is not None
    return ir.node("Cast", [given], {"to": int(result.dtype)}, outputs=[result], name=name)
