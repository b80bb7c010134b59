"""This pass recognises a GEMM of dequantized weights, so that they can stay narrow.

If its data is dequantized too, it can be done in int8. Otherwise its kernel widens the weights.
"""

from collections.abc import Iterator

import onnx_ir as ir

from autotune.graph.node import Node, producer, rewrite, scalar, tensor_of
from autotune.graph.nodes.quantized_weights import DTYPE_BITS
from autotune.ops.quantization import BLOCKS

PRODUCTS = {"Conv": "Conv", "MatMul": "MatMul", "Gemm": "MatMul"}
_SELECTING = ("MaxPool", "Resize", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")


def is_quantized_weight(node: ir.Node) -> bool:
    """Return whether a node dequantizes weights for such a GEMM, and so must not be folded."""
    is_for_int8 = _dequantizes_bytes(node) and any(
        position == 1
        and Node(reader).kind in PRODUCTS
        and producer(reader.inputs[0], "DequantizeLinear") is not None
        for reader, position in node.outputs[0].uses()
    )
    return is_for_int8 or _is_widened(node)


def recognise_dequantized(graph: ir.Graph) -> None:
    for given in graph:
        node = Node(given)
        data, weight = (producer(node.input(n), "DequantizeLinear") for n in (0, 1))
        if node.kind not in PRODUCTS or data is None or weight is None or "fault" in given.meta:
            continue
        if all(map(_dequantizes_bytes, (data, weight))) and _gains(node, Node(data), Node(weight)):
            inputs = [Node(each).input(n) for each in (data, weight) for n in range(3)]
            kind = f"autotune.Dequantized{PRODUCTS[node.kind]}"
            rewrite(given, kind, [*inputs, node.input(2)], [data, weight], **given.attributes)
    for weight in filter(_is_widened, graph):
        for given, _, along_k in list(_readers(weight.outputs[0])):
            node, block = Node(given), Node(weight).attribute("block_size", 0)
            inputs = [node.input(0), *map(Node(weight).input, range(3)), node.input(2)]
            attributes = {name: each.value for name, each in given.attributes.items()}
            attributes |= {"transB": along_k, "block_size": block}
            rewrite(given, "autotune.WidenedMatMul", inputs, [weight], **attributes)


def skip_round_trips(graph: ir.Graph) -> None:
    """Bytes need not be dequantized to be selected, if they are then quantized as they were."""
    for last in graph:
        if Node(last).kind != "QuantizeLinear" or "fault" in last.meta:
            continue
        middle = producer(last.inputs[0], *_SELECTING)
        first = producer((middle or last).inputs[0], "DequantizeLinear")
        if first is None or not _dequantizes_bytes(first) or not _undoes(Node(last), Node(first)):
            continue
        if middle is None:
            rewrite(last, "Identity", [first.inputs[0]], [first])
        elif "fault" not in middle.meta and Node(middle).attribute("mode", "nearest") == "nearest":
            inputs, last.version = [first.inputs[0], *middle.inputs[1:]], middle.version
            rewrite(last, middle.op_type, inputs, [first, middle], **middle.attributes)


def _undoes(quantize: Node, dequantize: Node) -> bool:
    def form(node: Node) -> tuple[float | None, float | None]:
        return scalar(node.input(1)), 0 if node.input(2) is None else scalar(node.input(2))

    (scale, zero), result = form(quantize), tensor_of(quantize.outputs[0])
    is_exact = scale is not None and zero is not None and 1e-30 < scale < 1e30
    is_alike = result is not None and result.dtype == dequantize.tensor(0).dtype
    return is_exact and is_alike and form(dequantize) == (scale, zero)


def _readers(matrix: ir.Value) -> Iterator[tuple[ir.Node, int, int]]:
    """Yield each reader past any Transpose, its position, and the axis that it would take as K."""
    for given, position in matrix.uses():
        node = Node(given)
        is_inner = [value.is_graph_output() for value in node.outputs] == [False]
        if node.kind == "Transpose" and is_inner and node.attribute("perm", [1, 0]) == [1, 0]:
            yield from ((each, at, 1 - axis) for each, at, axis in _readers(node.outputs[0]))
        else:
            yield given, position, 1 if node.attribute("transB") else 0


def _is_widened(given: ir.Node) -> bool:
    """Return whether a node dequantizes a constant matrix, only for kernels that can widen it."""
    node = Node(given)
    if node.kind != "DequantizeLinear" or "fault" in given.meta:
        return False
    if any(value is not None and value.const_value is None for value in node.inputs):
        return False
    (shape, dtype), result = node.tensor(0), node.outputs[0]
    if len(shape) != 2 or 0 in shape or dtype not in DTYPE_BITS or result.is_graph_output():
        return False
    block, axis = node.attribute("block_size", 0), node.attribute("axis", 1) % 2

    def takes_it(reader: ir.Node, position: int, along_k: int) -> bool:
        if position != 1 or PRODUCTS.get(Node(reader).kind) != "MatMul":
            return False
        if block:
            return bool(axis == along_k and (block % BLOCKS[0] == 0 or block >= shape[axis]))
        return axis != along_k or node.tensor(1).size == 1

    return all(takes_it(*use) for use in _readers(result))


def _dequantizes_bytes(given: ir.Node) -> bool:
    node = Node(given)
    if node.kind != "DequantizeLinear" or node.attribute("block_size") or "fault" in given.meta:
        return False
    values, result = tensor_of(node.input(0)), tensor_of(node.outputs[0])
    return bool(
        values and result and values.dtype in ("int8", "uint8") and result.dtype == "float32"
    )


def _gains(node: Node, data: Node, weight: Node) -> bool:
    """Return whether the scales factor out of the sums, and int8 speeds up this kind of GEMM."""
    shape = weight.tensor(0).shape
    if node.kind == "Conv":
        outputs, is_plain = 0, len(shape) in (3, 4)
    else:
        factors = node.attribute("alpha", 1), node.attribute("beta", 1)
        outputs = 0 if node.attribute("transB") else 1
        is_plain = len(shape) == 2 and factors == (1, 1) and not node.attribute("transA")
    return (
        is_plain
        and data.tensor(1).size == 1
        and (weight.tensor(1).size == 1 or weight.attribute("axis", 1) % len(shape) == outputs)
    )
