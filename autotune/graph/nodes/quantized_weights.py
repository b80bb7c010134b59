"""These nodes have a constant weight of a few bits, and floats for data. The weight stays narrow.

Two of them are ONNX Runtime's own, which ONNX's checker and inference do not know.
"""

import math

import numpy as np

from autotune.errors import Error
from autotune.graph.builder import Builder
from autotune.graph.node import Node
from autotune.graph.nodes import lowers, shapes
from autotune.graph.nodes.elementwise import cast
from autotune.graph.nodes.products import by_rows, gemm_result
from autotune.ops import movement
from autotune.ops.quantization import BITS, BLOCKS, Levels, Quantization, unpacked
from autotune.ops.quantized_dense import quantized_dense
from autotune.tensor import Array, Shape
from autotune.view import View, same_size

MATMUL, GATHER = "com.microsoft.MatMulNBits", "com.microsoft.GatherBlockQuantized"
DTYPE_BITS = {f"{kind}{bits}": bits for kind in ("int", "uint") for bits in BITS}


@shapes(MATMUL)
def _product_shape(node: Node) -> Shape:
    if not (shape := node.tensor(0).shape):
        raise Error("its input needs at least 1 dimension")
    same_size(shape[-1], _count(node, "K"))
    return *shape[:-1], _count(node, "N")


@lowers(MATMUL)
def _matmul(b: Builder, node: Node, x: View, *inputs: View | None) -> View:
    """`accuracy_level` permits coarser data, and the kernels make no use of that."""
    weight, scales, zeros, groups, bias, *_ = *inputs, None, None, None
    if node.attribute("weight_prepacked"):
        raise Error("its weight is prepacked for one kind of GPU")
    n, k, block, bits = _count(node, "N"), _count(node, "K"), _block(node), _bits(node)
    blocks = -(-k // block)
    levels = _octets(b, weight, "weight", n, blocks * block, bits)[:, :k]
    if zeros and zeros.dtype == "uint8":
        points = _octets(b, zeros, "zero points", n, blocks, bits)
    else:
        points = _matrix(b, zeros, "zero points", n, blocks) if zeros else np.array(2 ** (bits - 1))
    if groups and ((given := _matrix(b, groups, "g_idx", 1, k)[0]) != np.arange(k) // block).any():
        if (np.sort(given) != np.arange(k) // block).any():
            raise Error(f"its g_idx does not make groups of {block}")
        order = np.argsort(given, kind="stable")
        x, levels = b.take(x, -1, b.constant(order[:, None])), levels[:, order]
    weights = _in_blocks(levels, _matrix(b, scales, "scales", n, blocks), points, block)
    node.require_shape(5, (n,))
    result = _product(b, x, weights, bits)
    return b.apply("add", result, bias) if bias else result


@shapes(GATHER)
def _gather_shape(node: Node) -> Shape:
    shape, dtype = node.tensor(0)
    axes = node.attribute("gather_axis", 0), node.attribute("quantize_axis", 1)
    if len(shape) != 2 or [node.axis(axis) for axis in axes] != [0, 1]:
        raise Error("it must take rows of a matrix whose blocks lie along the rows")
    if dtype not in ("uint8", "int4", "uint4"):
        raise Error(f"kernels exist for uint8, int4 and uint4, not {dtype}")
    return *node.tensor(1).shape, shape[1] * (8 // _bits(node) if dtype == "uint8" else 1)


@lowers(GATHER)
def _gather(
    b: Builder, node: Node, table: View, indices: View, scales: View, zeros: View | None = None
) -> View:
    n, k, block = table.shape[0], node.result().shape[-1], _block(node)
    blocks, bits = -(-k // block), _bits(node) if table.dtype == "uint8" else 4

    def unsigned(view: View, name: str, count: int) -> Array:
        if view.dtype == "uint8":
            return _octets(b, view, name, n, count, bits)
        return _unsigned(_matrix(b, view, name, n, count))

    middle = np.array(0 if table.dtype == "uint4" else 2 ** (bits - 1))
    points = unsigned(zeros, "zero points", blocks) if zeros else middle
    factors = _matrix(b, scales, "scales", n, blocks)
    packed, form = _packed(b, _in_blocks(unsigned(table, "data", k), factors, points, block), bits)
    # An index out of range gives zeros here, whereas in Gather it is an error.
    indices = b.reshape(cast(b, indices, "int64"), (indices.size, 1))
    bounded = b.apply("min", b.apply("max", indices, -n), n - 1)
    take = movement.take((1, n, k), indices.size, dtype=scales.dtype, quantization=form)
    rows = b.reshape(b.call(take, packed, bounded), (indices.size, k))
    is_inside = b.apply("equal", indices, bounded, dtype="bool")
    return b.reshape(b.apply("where", is_inside, rows, 0), node.result().shape)


@lowers("autotune.WidenedMatMul")
def _widened(b: Builder, node: Node, *inputs: View) -> View:
    """Lower a MatMul or Gemm of a DequantizeLinear, as rewrites/dequantized.py finds them."""
    x, weight, scales, zeros, addend = inputs
    is_transposed = not node.attribute("transB")
    n, k = weight.shape[::-1] if is_transposed else weight.shape
    block = node.attribute("block_size") or k

    def laid(view: View, name: str, count: int) -> Array:
        if view.size == 1:
            return _matrix(b, view, name, 1, 1)
        if view.rank == 2 and is_transposed:
            view = view.transposed()
        return _matrix(b, view, name, n, count)

    blocks = -(-k // block)
    points = laid(zeros, "zero points", blocks) if zeros else np.zeros((), weight.dtype)
    levels = _unsigned(laid(weight, "weight", k))
    weights = _in_blocks(levels, laid(scales, "scales", blocks), _unsigned(points), block)
    x = x.transposed() if node.attribute("transA") else x
    return gemm_result(b, node, _product(b, x, weights, DTYPE_BITS[weight.dtype]), addend)


def _product(b: Builder, x: View, weight: Levels, bits: int) -> View:
    packed, form = _packed(b, weight, bits)
    n, k = len(weight.levels), x.shape[-1]
    workload = quantized_dense((math.prod(x.shape[:-1]), k), (n, k), form, dtype=x.dtype)
    return by_rows(b, workload, x, packed)


def _packed(b: Builder, weight: Levels, bits: int) -> tuple[View, Quantization]:
    form = Quantization.holding(weight, bits)
    return b.constant(form.packed(weight)), form


def _in_blocks(levels: Array, scales: Array, zeros: Array, block: int) -> Levels:
    """Cut (N, K) levels into blocks that the kernels have. Several may share one of the file's."""
    n, k = levels.shape
    if block >= k:  # Any size will do, so take a large one that pads little.
        size = min(BLOCKS, key=lambda size: -(-k // size) * (size + 8))
    else:
        size = math.gcd(block, BLOCKS[-1])
    owners = np.arange(0, k, size) // block
    scales, zeros = (
        np.ascontiguousarray(np.broadcast_to(each, (n, -(-k // block)))[:, owners], np.float32)
        for each in (scales, zeros)
    )
    return Levels(np.pad(levels, [(0, 0), (0, -k % size)]).reshape(n, -1, size), scales, zeros)


def _unsigned(values: Array) -> Array:
    """Move signed levels or zero points up by half their range."""
    name = values.dtype.name
    offset = 0 if name.startswith("u") else 2 ** (DTYPE_BITS[name] - 1)
    return np.asarray(values.astype(np.int16) + offset, np.uint8)


def _octets(b: Builder, view: View | None, name: str, rows: int, count: int, bits: int) -> Array:
    """Return `count` levels for each row of a constant whose rows are packed into bytes."""
    if not view or view.dtype != "uint8":
        raise Error(f"its {name} must be uint8")
    return unpacked(_matrix(b, view, name, rows, -(-count * bits // 8)), bits)[:, :count]


def _matrix(b: Builder, view: View | None, name: str, rows: int, columns: int) -> Array:
    if not view or (array := b.known(view)) is None:
        raise Error(f"its {name} must be constant")
    if array.size != rows * columns:
        raise Error(f"its {name} must have {rows} × {columns} elements, not {array.size}")
    return array.reshape(rows, columns)


def _count(node: Node, name: str, default: int | None = None) -> int:
    if not isinstance(value := node.attribute(name, default), int) or value < 1:
        raise Error(f"its attribute {name} must be a positive whole number")
    return value


def _bits(node: Node) -> int:
    if (bits := _count(node, "bits", 4)) not in BITS:
        raise Error(f"kernels exist for 2, 4 and 8 bits, not {bits}")
    return bits


def _block(node: Node) -> int:
    if (block := _count(node, "block_size", 128 if node.kind == GATHER else None)) % BLOCKS[0]:
        raise Error(f"its block_size must be a multiple of {BLOCKS[0]}, not {block}")
    return block
