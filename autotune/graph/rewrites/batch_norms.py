"""This pass folds a batch norm into the weights and the bias of the convolution before it."""

import numpy as np
import onnx_ir as ir

from autotune.graph.node import Node, producer, rewrite
from autotune.graph.nodes.reductions import is_training
from autotune.graph.reading import constant, constant_value
from autotune.tensor import Array


def fold_batch_norms(graph: ir.Graph) -> None:
    for norm in graph:
        node = Node(norm)
        if node.kind != "BatchNormalization" or "fault" in norm.meta or is_training(node):
            continue
        conv = producer(norm.inputs[0], "Conv")
        if conv is None or len(conv.outputs[0].uses()) > 1 or "fault" in conv.meta:
            continue
        given = [value for value in (*norm.inputs[1:], *conv.inputs[1:]) if value is not None]
        arrays = [array for array in map(constant, given) if array is not None]
        if len(arrays) == len(given) and (folded := _folded(node, *arrays)):
            inputs = [conv.inputs[0], *map(constant_value, folded)]
            rewrite(norm, "Conv", inputs, [conv], **conv.attributes)


def _folded(norm: Node, *arrays: Array) -> list[Array]:
    """Return the new weight and bias, or nothing if their type cannot hold them."""
    scale, shift, mean, variance, weight, *bias = arrays
    if any(each.shape != weight.shape[:1] for each in (scale, shift, mean, variance, *bias)):
        return []
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance.astype(float) + norm.attribute("epsilon", 1e-5))
        wide = [
            weight * factor.astype(np.float32).reshape(-1, *[1] * (weight.ndim - 1)),
            (sum(bias) - mean.astype(float)) * factor + shift,
        ]
        folded = [each.astype(weight.dtype, copy=False) for each in wide]
    return folded if all(np.isfinite(each).all() for each in folded) else []
