"""These functions translate matrix multiplication (GEMM)."""

from onnx_ir import Value

from autotune.graph.reading import constant
from autotune.torch.backend.aten import translates
from autotune.torch.backend.aten.elementwise import scaled
from autotune.torch.backend.writer import Writer, shape_of


@translates("mv", "dot")
def _product(w: Writer, left: Value, right: Value) -> Value:
    return w.op("MatMul", left, right)


@translates("mm")
def _mm(w: Writer, left: Value, right: Value) -> Value:
    if (weight := constant(right)) is not None:  # It is most often a transposed view.
        return w.op("Gemm", left, w.constant(weight.T), transB=1)
    return w.op("MatMul", left, right)


@translates("bmm")
def _bmm(w: Writer, left: Value, right: Value) -> Value:
    """`matmul` has flattened the batch and the heads, and attention is recognised by them."""
    whole = [w.unreshaped(each) for each in (left, right)]
    shapes = [() if each.shape is None else shape_of(each) for each in whole]
    matrices = [shape_of(each)[1:] for each in (left, right)]
    if [shape[-2:] for shape in shapes] == matrices and shapes[0][:-2] == shapes[1][:-2]:
        product = w.shaped(w.op("MatMul", *whole), (*shapes[0][:-1], shapes[1][-1]))
        return w.reshape(product, w.result.shape)
    return w.op("MatMul", left, right)


@translates("addmm", "baddbmm")
def _add_product(
    w: Writer, addend: Value, left: Value, right: Value, *, beta: float, alpha: float
) -> Value:
    product = scaled(w, (_mm if w.kind == "addmm" else _bmm)(w, left, right), alpha)
    return w.op("Add", product, scaled(w, addend, beta)) if float(beta) else product


def linear(w: Writer, x: Value, weight: Value, bias: Value) -> Value:
    rows = w.op("Gemm", w.op("Flatten", x, axis=-1), weight, bias, transB=1)
    return w.reshape(rows, (*shape_of(x)[:-1], shape_of(weight)[0]))
