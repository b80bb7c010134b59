"""From ONNX nodes to workloads."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np
from onnx import NodeProto, helper

from autotune import ops
from autotune.errors import Error
from autotune.models.graph import STANDARD_DOMAINS, Graph
from autotune.ops import arguments
from autotune.ops.workload import Workload
from autotune.templates.template import MAX_ELEMENTS
from autotune.tensor import Tensor


def workloads_in(graph: Graph, on_left_out: Callable[[str], None]) -> list[Workload]:
    workloads, others = [], Counter[str]()
    for node in graph.nodes:
        if node.domain not in STANDARD_DOMAINS or node.op_type not in _READERS:
            others[f"{node.domain}.{node.op_type}" if node.domain else str(node.op_type)] += 1
            continue
        try:
            workloads.append(_within_limits(_READERS[node.op_type](_Node(node, graph))))
        except (Error, ValueError, TypeError) as error:  # the last two for a malformed node
            name = node.name or ", ".join(map(str, node.output))
            on_left_out(f"Left out {node.op_type} {name!r}: {error}")
    if others:
        counts = ", ".join(f"{count} {kind}" for kind, count in others.most_common())
        on_left_out(f"Left out, having no kernel here: {counts}")
    return workloads


def _within_limits(workload: Workload) -> Workload:
    if any(each.size > MAX_ELEMENTS for each in (*workload.inputs.values(), workload.output)):
        raise Error(f"it has a tensor of more than {MAX_ELEMENTS:,} elements")
    return workload


class _Node:
    def __init__(self, node: NodeProto, graph: Graph) -> None:
        self.graph = graph
        self.attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        self.inputs = {position: name for position, name in enumerate(node.input) if name}

    def tensor(self, position: int) -> Tensor:
        name = self.inputs.get(position, "")
        if name not in self.graph.tensors:
            raise Error(f"the shape of its input {name!r} could not be worked out")
        return self.graph.tensors[name]


def _convolution(node: _Node) -> Workload:
    data, weight = node.tensor(0), node.tensor(1)
    rank = len(data.shape) - 2
    if rank not in (1, 2):
        raise Error(f"it is {rank}-dimensional; kernels exist for 1 and 2 dimensions")
    strides = node.attributes.get("strides", [1] * rank)
    dilations = node.attributes.get("dilations", [1] * rank)
    pads = node.attributes.get("pads", [0] * 2 * rank)
    mode = node.attributes.get("auto_pad", b"NOTSET")
    if mode == b"VALID":
        pads = [0] * 2 * rank
    elif mode in (b"SAME_UPPER", b"SAME_LOWER"):
        steps = arguments.integers("strides", strides, minimum=1)
        totals = list(map(_same_padding, data.shape[2:], weight.shape[2:], steps, dilations))
        less, more = [n // 2 for n in totals], [n - n // 2 for n in totals]
        pads = less + more if mode == b"SAME_UPPER" else more + less
    one, zero = ([1], [0]) if rank == 1 else ([], [])  # a signal is an image of one row
    return ops.conv2d(
        (*data.shape[:2], *one, *data.shape[2:]),
        (*weight.shape[:2], *one, *weight.shape[2:]),
        stride=one + strides,
        padding=zero + pads[:rank] + zero + pads[rank:],
        dilation=one + dilations,
        groups=node.attributes.get("group", 1),
        bias=2 in node.inputs,
        dtype=data.dtype,
    )


def _same_padding(size: int, kernel: int, stride: int, dilation: int) -> int:
    last_start = (size - 1) // stride * stride
    return max(last_start + (kernel - 1) * dilation + 1 - size, 0)


def _gemm(node: _Node) -> Workload:
    left, right = node.tensor(0), node.tensor(1)
    data = left.shape[::-1] if node.attributes.get("transA") else left.shape
    weight = right.shape if node.attributes.get("transB") else right.shape[::-1]
    addend = node.graph.tensors.get(node.inputs.get(2, ""))
    is_row = addend is not None and addend.shape in (weight[:1], (1, *weight[:1]))
    is_unscaled = node.attributes.get("alpha", 1) == node.attributes.get("beta", 1) == 1
    return ops.dense(data, weight, bias=is_row and is_unscaled, dtype=left.dtype)


def _matmul(node: _Node) -> Workload:
    left, right = node.tensor(0), node.tensor(1)
    *left_batch, rows, depth = left.shape if len(left.shape) > 1 else (1, *left.shape)
    *right_batch, right_depth, columns = right.shape if len(right.shape) > 1 else (*right.shape, 1)
    batch = math.prod(np.broadcast_shapes(tuple(left_batch), tuple(right_batch)))
    if math.prod(right_batch) == 1:
        return ops.dense((batch * rows, depth), (columns, right_depth), dtype=left.dtype)
    return ops.batch_matmul((batch, rows, depth), (batch, columns, right_depth), dtype=left.dtype)


def _softmax(node: _Node, log: bool = False) -> Workload:
    shape, dtype = node.tensor(0)
    if node.graph.opset >= 13:
        return ops.softmax(shape, axis=node.attributes.get("axis", -1), log=log, dtype=dtype)
    # Until then it ran over all the axes from `axis` on.
    axis = arguments.axis(node.attributes.get("axis", 1), shape)
    return ops.softmax((*shape[:axis], math.prod(shape[axis:])), log=log, dtype=dtype)


def _reduce(node: _Node, op: str) -> Workload:
    shape, dtype = node.tensor(0)
    axes = node.attributes.get("axes", [])
    if op.startswith("arg"):
        axes = [node.attributes.get("axis", 0)]
        if node.attributes.get("select_last_index"):
            raise Error("it picks the last of equal values, and the kernels pick the first")
    elif 1 in node.inputs:
        if node.inputs[1] not in node.graph.constants:
            raise Error(f"its axes, {node.inputs[1]!r}, are not among the file's constants")
        axes = node.graph.constants[node.inputs[1]].ravel().tolist()
    if not axes and node.attributes.get("noop_with_empty_axes"):
        raise Error("it reduces no axis")
    keepdims = bool(node.attributes.get("keepdims", 1))
    return ops.reduce(shape, op=op, axis=axes or None, keepdims=keepdims, dtype=dtype)


_READERS: dict[str, Callable[[_Node], Workload]] = {
    "Conv": _convolution,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "Softmax": _softmax,
    "LogSoftmax": partial(_softmax, log=True),
    "ReduceSum": partial(_reduce, op="sum"),
    "ReduceMean": partial(_reduce, op="mean"),
    "ReduceProd": partial(_reduce, op="prod"),
    "ReduceMax": partial(_reduce, op="max"),
    "ReduceMin": partial(_reduce, op="min"),
    "ArgMax": partial(_reduce, op="argmax"),
    "ArgMin": partial(_reduce, op="argmin"),
}
