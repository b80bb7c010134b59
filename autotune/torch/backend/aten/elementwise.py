"""These functions translate elementwise operators. Operands are promoted to the result's type."""

from typing import Any

import torch
from onnx_ir import Value

from autotune.errors import Error
from autotune.extent import Extent
from autotune.torch.backend.aten import translates
from autotune.torch.backend.writer import Writer, shape_of

_SAME_NAME = "Relu Sigmoid Tanh HardSwish Erf Exp Log Sqrt Neg Abs Reciprocal Mul"
_FUNCTIONS = {kind.lower(): kind for kind in _SAME_NAME.split()} | {
    "maximum": "Max",
    "minimum": "Min",
    "clamp_min": "Max",
    "clamp_max": "Min",
    "_prelu_kernel": "PRelu",
}
_LOGICAL = {
    f"{family}_{kind.lower()}": kind
    for family in ("logical", "bitwise")
    for kind in ("And", "Or", "Not")
}
_COMPARISONS = {
    "eq": "Equal",
    "ne": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
# A copy's result already shows what these arguments ask for.
_SEEN_IN_THE_RESULT = {"dtype", "layout", "device", "non_blocking", "memory_format"}


@translates(*_FUNCTIONS)
def _function(w: Writer, x: Any, y: Any = None) -> Value:
    operands = [x] if y is None else [x, y]
    return w.op(_FUNCTIONS[w.kind], *map(w.cast, operands))


@translates(*_LOGICAL)
def _logical(w: Writer, x: Any, y: Any = None) -> Value:
    operands = [x] if y is None else [x, y]
    if w.result.dtype != torch.bool:
        raise Error("there is no kernel for it on whole numbers")
    return w.op(_LOGICAL[w.kind], *map(w.cast, operands))


@translates(*_COMPARISONS)
def _comparison(w: Writer, left: Value, right: Any) -> Value:
    dtype = torch.result_type(_stand_in(left), _stand_in(right))
    result = w.op(_COMPARISONS[w.kind], w.cast(left, dtype), w.cast(right, dtype))
    return w.op("Not", result) if w.kind == "ne" else result


def _stand_in(operand: Any) -> Any:
    if not isinstance(operand, Value):
        return 1 if isinstance(operand, Extent) else operand
    assert operand.dtype is not None
    dtype = getattr(torch, operand.dtype.numpy().name)
    return torch.empty([1] * len(shape_of(operand)), dtype=dtype, device="meta")


@translates("add", "sub", "rsub")
def _add(w: Writer, left: Any, right: Any, alpha: float = 1) -> Value:
    left, right = map(w.cast, (right, left) if w.kind == "rsub" else (left, right))
    return w.op("Add" if w.kind == "add" else "Sub", left, scaled(w, right, alpha))


def scaled(w: Writer, x: Value, factor: float) -> Value:
    return x if factor == 1 else w.op("Mul", x, factor)


@translates("div")
def _div(w: Writer, left: Any, right: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode:
        raise Error("there is no kernel for a division that rounds")
    return w.op("Div", w.cast(left), w.cast(right))


@translates("pow")
def _pow(w: Writer, base: Any, exponent: Any) -> Value:
    if exponent in (0.5, -0.5):  # PyTorch takes a root here, which differs from pow at -inf.
        return w.op("Sqrt", w.cast(base)) if exponent > 0 else rsqrt(w, base)
    return w.op("Pow", w.cast(base), w.cast(exponent))


@translates("rsqrt")
def rsqrt(w: Writer, x: Value) -> Value:
    return w.op("Reciprocal", w.op("Sqrt", w.cast(x)))


@translates("clamp", "hardtanh")
def _clamp(w: Writer, x: Value, low: Any, high: Any) -> Value:
    x = w.cast(x) if low is None else w.op("Max", w.cast(x), w.cast(low))
    return x if high is None else w.op("Min", x, w.cast(high))


@translates("leaky_relu")
def _leaky_relu(w: Writer, x: Value, slope: float) -> Value:
    return w.op("LeakyRelu", x, alpha=float(slope))


@translates("hardsigmoid")
def _hardsigmoid(w: Writer, x: Value) -> Value:
    return w.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)


@translates("silu")
def _silu(w: Writer, x: Value) -> Value:
    return w.op("Mul", x, w.op("Sigmoid", x))


@translates("gelu")
def _gelu(w: Writer, x: Value, approximate: str) -> Value:
    return w.op("Gelu", x, approximate=approximate)


@translates("where")
def _where(w: Writer, condition: Value, chosen: Any, other: Any) -> Value:
    return w.op("Where", condition, w.cast(chosen), w.cast(other))


@translates("masked_fill")
def _masked_fill(w: Writer, x: Value, mask: Value, fill: Any) -> Value:
    return _where(w, mask, fill, x)


@translates("_to_copy", "clone")
def _copy(w: Writer, x: Value, *, pin_memory: bool | None = None, **others: Any) -> Value:
    if unread := others.keys() - _SEEN_IN_THE_RESULT:
        raise Error(f"no kernel reads its argument {min(unread)}")
    if pin_memory:
        raise Error("it pins memory")
    return w.cast(x)


@translates("copy")
def _overwrite(w: Writer, _: Value, source: Value, non_blocking: bool) -> Value:
    return w.expand(w.cast(source), w.result.shape)
