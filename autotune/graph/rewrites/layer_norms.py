"""This pass recognises the layer norm (x - mean) / sqrt(mean((x - mean)²) + epsilon)."""

import onnx_ir as ir

from autotune.graph.node import Node, producer, rewrite, scalar, tensor_of
from autotune.ops.epilogue import is_number


def recognise_layer_norms(graph: ir.Graph) -> None:
    for div in graph:
        if Node(div).kind != "Div" or not tensor_of(div.outputs[0]):
            continue
        sub, root = producer(div.inputs[0], "Sub"), producer(div.inputs[1], "Sqrt")
        add = root and producer(root.inputs[0], "Add")
        if sub is None or root is None or add is None:
            continue
        spread, small = sorted(add.inputs, key=lambda value: scalar(value) is not None)
        mean, variance = producer(sub.inputs[1], "ReduceMean"), producer(spread, "ReduceMean")
        square = variance and producer(variance.inputs[0], "Pow", "Mul")
        if mean is None or variance is None or square is None or not is_number(scalar(small)):
            continue
        data, (base, other) = sub.inputs[0], square.inputs
        is_square = scalar(other) == 2 if square.op_type == "Pow" else other is base
        # PyTorch may have taken the same difference twice.
        twin = producer(base, "Sub")
        is_centred = mean.inputs[0] is data and twin is not None and twin.inputs == sub.inputs
        is_alike = tensor_of(data) == tensor_of(div.outputs[0]) and _axes(mean) == _axes(variance)
        if is_square and is_centred and is_alike and (axes := _axes(mean)):
            absorbed = [mean, sub, square, variance, add, root]
            rewrite(div, "autotune.Normalize", [data], absorbed, axes=axes, epsilon=scalar(small))


def _axes(mean: ir.Node) -> list[int]:
    """Return a mean's axes, or [] unless they are constant and it keeps them."""
    node = Node(mean)
    if not tensor_of(mean.outputs[0]) or not node.attribute("keepdims", 1):
        return []
    if (axes := node.input(1)) is not None and axes.const_value is None:
        return []
    return sorted({axis % len(node.tensor(0).shape) for axis in node.numbers(1, "axes")})
