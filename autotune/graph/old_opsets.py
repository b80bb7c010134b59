"""Before operator set 7, nodes broadcast in another way and were in training mode by default."""

import onnx
import onnx_ir as ir

from autotune.errors import Error
from autotune.graph.node import Node, tensor_of

_MODERN = 7
_BROADCASTING = "Add Sub Mul Div Pow And Or Xor Equal Less Greater PRelu"


def is_old(node: Node) -> bool:
    return node.opset < _MODERN


def require_known_meaning(node: Node) -> None:
    if not is_old(node) or node.kind in (*_BROADCASTING.split(), "Gemm", "AveragePool"):
        return
    versions = {onnx.defs.get_schema(node.kind, n).since_version for n in (node.opset, _MODERN)}
    if len(versions) > 1 and not node.attribute("is_test"):
        raise Error(
            f"it had another meaning in operator set {node.opset}; "
            f"export the model with operator set {_MODERN} or later"
        )


def align_operand(given: ir.Node, graph: ir.Graph) -> ir.Node | None:
    """Give the second operand the axes that NumPy's broadcasting needs, and return the new node.

    It used to line up with the first operand from `axis` on, and a PRelu's with the channels.
    """
    node = Node(given)
    if not is_old(node) or node.kind not in _BROADCASTING.split():
        return None
    first, second = (tensor_of(node.input(position)) for position in (0, 1))
    axis = node.attribute("axis")
    if node.kind == "PRelu" and second and len(second.shape) == 1:
        axis = 1
    if not first or not second or not isinstance(axis, int) or second.size == 1:
        return None
    missing = len(first.shape) - len(second.shape) - axis % max(len(first.shape), 1)
    if missing <= 0:
        return None
    axes = list(range(len(second.shape), len(second.shape) + missing))
    aligned = ir.node("Unsqueeze", [node.inputs[1]], {"axes": axes}, name=node.name)
    aligned.outputs[0].name = f"{node.name} aligned"
    graph.insert_before(given, aligned)
    given.replace_input_with(1, aligned.outputs[0])
    return aligned
