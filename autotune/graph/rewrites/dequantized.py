"""This pass recognises a GEMM of dequantized data and weights, which can be done in int8."""

import onnx_ir as ir

from autotune.graph.node import Node, producer, rewrite, tensor_of

PRODUCTS = {"Conv": "Conv", "MatMul": "MatMul", "Gemm": "MatMul"}


def is_quantized_weight(node: ir.Node) -> bool:
    """Return whether a node dequantizes weights for such a GEMM, and so must not be folded."""
    return _dequantizes_bytes(node) and any(
        position == 1
        and Node(reader).kind in PRODUCTS
        and producer(reader.inputs[0], "DequantizeLinear") is not None
        for reader, position in node.outputs[0].uses()
    )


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
        is_depthwise = shape[1:2] == (1,) and node.attribute("group", 1) > 1
        outputs, is_plain = 0, len(shape) in (3, 4) and not is_depthwise
    else:
        factors = node.attribute("alpha", 1), node.attribute("beta", 1)
        outputs = 0 if node.attribute("transB") else 1
        is_plain = len(shape) == 2 and factors == (1, 1) and not node.attribute("transA")
    return (
        is_plain
        and data.tensor(1).size == 1
        and (weight.tensor(1).size == 1 or weight.attribute("axis", 1) % len(shape) == outputs)
    )
