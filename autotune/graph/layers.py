"""A graph's products and reductions as the file has them: unfused, and in ONNX's layout.

These are what `export` makes entry points of, and what can be tuned of a model that does not
compile. No weight is needed.
"""

import math
from collections import Counter
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from autotune import ops
from autotune.errors import Error
from autotune.graph.budget import Budget
from autotune.graph.node import Node, tensor_of
from autotune.graph.nodes.convolutions import transposed
from autotune.graph.nodes.reductions import REDUCERS, softmax_axis
from autotune.graph.nodes.windows import convolution, convolution_3d, deformable
from autotune.graph.passes.constants import fold_constants
from autotune.ops.workload import Workload
from autotune.templates.template import MAX_ELEMENTS


def layers_in(graph: ir.Graph, on_left_out: Callable[[str], None]) -> list[Workload]:
    fold_constants(graph, Budget.of(graph))
    workloads, others = [], Counter[str]()
    for given in graph:
        if (node := Node(given)).kind not in _READERS:
            others[node.kind] += 1
            continue
        try:
            if "fault" in given.meta:
                raise Error(given.meta["fault"])
            workloads.append(_within_limits(_READERS[node.kind](node)))
        except Error as error:
            on_left_out(f"Left out {node.kind} {node.name!r}: {error}")
    if others:
        counts = ", ".join(f"{count} {kind}" for kind, count in others.most_common())
        on_left_out(f"Left out, having no kernel of their own: {counts}")
    return workloads


def _within_limits(workload: Workload) -> Workload:
    if any(each.size > MAX_ELEMENTS for each in (*workload.inputs.values(), workload.output)):
        raise Error(f"it has a tensor of more than {MAX_ELEMENTS:,} elements")
    return workload


def _conv(node: Node) -> Workload:
    read = convolution_3d if len(node.tensor(0).shape) == 5 else convolution
    return read(node, bias=node.input(2) is not None)


def _gemm(node: Node) -> Workload:
    left, right = node.tensor(0), node.tensor(1)
    data = left.shape[::-1] if node.attribute("transA") else left.shape
    weight = right.shape if node.attribute("transB") else right.shape[::-1]
    addend = tensor_of(node.input(2))
    is_row = addend is not None and addend.shape in (weight[:1], (1, *weight[:1]))
    is_unscaled = node.attribute("alpha", 1) == node.attribute("beta", 1) == 1
    return ops.dense(data, weight, bias=is_row and is_unscaled, dtype=left.dtype)


def _matmul(node: Node) -> Workload:
    left, right = node.tensor(0), node.tensor(1)
    dtype = "int8" if node.kind == "MatMulInteger" else left.dtype
    *left_batch, m, k = left.shape if len(left.shape) > 1 else (1, *left.shape)
    *right_batch, right_k, n = right.shape if len(right.shape) > 1 else (*right.shape, 1)
    batch = math.prod(np.broadcast_shapes(tuple(left_batch), tuple(right_batch)))
    if math.prod(right_batch) == 1:
        return ops.dense((batch * m, k), (n, right_k), dtype=dtype)
    return ops.batch_matmul((batch, m, k), (batch, n, right_k), dtype=dtype)


def _softmax(node: Node) -> Workload:
    shape, axis = softmax_axis(node)
    return ops.softmax(shape, axis=axis, log=node.kind != "Softmax", dtype=node.tensor(0).dtype)


def _reduce(node: Node) -> Workload:
    shape, dtype = node.tensor(0)
    axes = node.numbers(1, "axes") if node.kind in REDUCERS else [node.attribute("axis", 0)]
    if node.attribute("select_last_index"):
        raise Error("it picks the last of equal values, and the kernels pick the first")
    if not axes and node.attribute("noop_with_empty_axes"):
        raise Error("it reduces no axis")
    op, keepdims = REDUCERS.get(node.kind, node.kind.lower()), bool(node.attribute("keepdims", 1))
    return ops.reduce(shape, op=op, axis=axes or None, keepdims=keepdims, dtype=dtype)


_READERS: dict[str, Callable[[Node], Workload]] = {
    "Conv": _conv,
    "ConvTranspose": lambda node: transposed(node, bias=node.input(2) is not None),
    "DeformConv": lambda node: deformable(node, bias=node.input(3) is not None),
    "Gemm": _gemm,
    "MatMul": _matmul,
    "MatMulInteger": _matmul,
    "ConvInteger": convolution,
    **dict.fromkeys(["Softmax", "LogSoftmax"], _softmax),
    **dict.fromkeys([*REDUCERS, "ArgMax", "ArgMin"], _reduce),
}
