"""Matrix products."""

import math

from autotune import ops
from autotune.graph.builder import Builder
from autotune.graph.node import Node
from autotune.graph.nodes import lowers
from autotune.graph.view import View, broadcast


@lowers("MatMul")
def _matmul(b: Builder, node: Node, left: View, right: View) -> View:
    left = left.expanded((1, *left.shape)) if left.rank == 1 else left
    right = right.expanded((1, *right.shape)) if right.rank == 1 else right.transposed()
    return b.reshape(product(b, left, right), node.result().shape)


@lowers("Gemm")
def _gemm(b: Builder, node: Node, left: View, right: View, addend: View | None = None) -> View:
    left = left.transposed() if node.attribute("transA") and left.rank > 1 else left
    result = _matmul(b, node, left, right.transposed() if node.attribute("transB") else right)
    alpha, beta = node.attribute("alpha", 1), node.attribute("beta", 1)
    result = result if alpha == 1 else b.apply("mul", result, alpha)
    if addend and beta:
        return b.apply("add", result, addend if beta == 1 else b.apply("mul", addend, beta))
    return result


def product(b: Builder, data: View, weight: View) -> View:
    """Of (..., M, K) and (..., N, K)."""
    (m, k), n = data.shape[-2:], weight.shape[-2]
    if weight.size == n * k:  # the rows are independent, so they are taken as they lie
        order = [*(axis for axis in data.order if axis != data.rank - 1), data.rank - 1]
        laid = data.permuted(order)
        result = b.call(ops.dense((data.size // k, k), (n, k), dtype=data.dtype), laid, weight)
        return b.reshape(result, (*laid.shape[:-1], n)).unpermuted(order)
    batch = broadcast(data.shape[:-2], weight.shape[:-2])
    count = math.prod(batch)
    workload = ops.batch_matmul((count, m, k), (count, n, k), dtype=data.dtype)
    result = b.call(workload, data.expanded((*batch, m, k)), weight.expanded((*batch, n, k)))
    return b.reshape(result, (*batch, m, n))
