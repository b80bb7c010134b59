"""Each of these nodes is lowered to one function of `ops.functions`, or to a few."""

import math
from functools import reduce

from autotune.errors import Error
from autotune.graph.builder import Builder
from autotune.graph.node import Node
from autotune.graph.nodes import lowers, symbolic_shapes
from autotune.tensor import Shape
from autotune.view import View, broadcast

_SAME_NAME = """Sigmoid Tanh HardSwish Erf Exp Log Sqrt Sin Cos Floor Ceil Round Neg Abs Add Sub Mul
    Atan Equal Less And Or Not IsNaN Where"""
_FUNCTIONS = {kind: kind.lower() for kind in _SAME_NAME.split()} | {"LessOrEqual": "less_equal"}


_BROADCASTING = """Add Sub Mul Div Mod Pow Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor
    Where Sum Mean Max Min"""


@symbolic_shapes(*_BROADCASTING.split())
def _broadcast(node: Node) -> Shape:
    return broadcast(*(node.tensor(position).shape for position in range(len(node.inputs))))


@lowers(*_FUNCTIONS)
def _function(b: Builder, node: Node, *inputs: View) -> View:
    return b.apply(_FUNCTIONS[node.kind], *inputs, dtype=node.result().dtype)


@lowers("Greater", "GreaterOrEqual")
def _greater(b: Builder, node: Node, left: View, right: View) -> View:
    return b.apply("less" if node.kind == "Greater" else "less_equal", right, left, dtype="bool")


@lowers("Xor")
def _xor(b: Builder, node: Node, left: View, right: View) -> View:
    return b.apply("not", b.apply("equal", left, right))


@lowers("IsInf")
def _is_inf(b: Builder, node: Node, x: View) -> View:
    # NaN, which equals nothing, stands for an end that is not asked about.
    low = -math.inf if node.attribute("detect_negative", 1) else math.nan
    high = math.inf if node.attribute("detect_positive", 1) else math.nan
    return b.apply("or", *(b.apply("equal", x, end, dtype="bool") for end in (low, high)))


@lowers("Sign")
def _sign(b: Builder, node: Node, x: View) -> View:
    if not x.dtype.startswith("uint"):
        x = b.apply("where", b.apply("less", x, 0, dtype="bool"), -1, x)
    return b.apply("where", b.apply("less", 0, x, dtype="bool"), 1, x)


@lowers("Sum", "Mean", "Max", "Min")
def _variadic(b: Builder, node: Node, *inputs: View) -> View:
    function = "add" if node.kind in ("Sum", "Mean") else node.kind.lower()
    result = reduce(lambda left, right: b.apply(function, left, right), inputs)
    return b.apply("div", result, len(inputs)) if node.kind == "Mean" else result


@lowers("Div")
def _div(b: Builder, node: Node, left: View, right: View) -> View:
    return b.apply("div" if node.result().is_float else "quotient", left, right)


@lowers("Mod")
def _mod(b: Builder, node: Node, left: View, right: View) -> View:
    if node.result().is_float:
        rest = b.apply("fmod", left, right)
    else:
        rest = b.apply("sub", left, b.apply("mul", b.apply("quotient", left, right), right))
    if node.attribute("fmod"):
        return rest
    signs = (b.apply("less", each, 0, dtype="bool") for each in (rest, right))
    is_kept = b.apply("or", b.apply("equal", *signs), b.apply("equal", rest, 0, dtype="bool"))
    return b.apply("where", is_kept, rest, b.apply("add", rest, right))


@lowers("Reciprocal")
def _reciprocal(b: Builder, node: Node, x: View) -> View:
    return b.apply("div", 1, x)


@lowers("Pow")
def _pow(b: Builder, node: Node, x: View, exponent: View) -> View:
    known = b.known(exponent) if exponent.size == 1 else None
    if known is not None and known.item() in (1, 2, 3, 4):
        power = reduce(lambda left, right: b.apply("mul", left, right), [x] * int(known.item()))
        return power.expanded(node.result().shape)
    if not node.result().is_float:
        raise Error("whole numbers can be raised only to a constant power of 1 to 4")
    return b.apply("pow", x, cast(b, exponent, x.dtype))


@lowers("Relu")
def _relu(b: Builder, node: Node, x: View) -> View:
    return b.apply("relu", x) if node.result().is_float else b.apply("max", x, 0)


@lowers("LeakyRelu", "PRelu")
def _leaky_relu(b: Builder, node: Node, x: View, slope: View | None = None) -> View:
    return b.apply("leaky_relu", x, slope or node.attribute("alpha", 0.01))


@lowers("HardSigmoid")
def _hard_sigmoid(b: Builder, node: Node, x: View) -> View:
    return b.apply("hardsigmoid", x, node.attribute("alpha", 0.2), node.attribute("beta", 0.5))


@lowers("Gelu")
def _gelu(b: Builder, node: Node, x: View) -> View:
    return b.apply("gelu_tanh" if node.attribute("approximate") == "tanh" else "gelu", x)


@lowers("Elu", "Selu", "Celu")
def _elu(b: Builder, node: Node, x: View) -> View:
    alpha = node.attribute("alpha", 1.6732632423543772 if node.kind == "Selu" else 1)
    below = b.apply("min", x, 0)
    below = b.apply("div", below, alpha) if node.kind == "Celu" else below
    curve = b.apply("mul", b.apply("expm1", below), alpha)
    result = b.apply("add", b.apply("relu", x), curve)
    gamma = node.attribute("gamma", 1.0507009873554805)
    return b.apply("mul", result, gamma) if node.kind == "Selu" else result


@lowers("Softplus")
def _softplus(b: Builder, node: Node, x: View) -> View:
    """This form neither overflows nor loses small results."""
    small = b.apply("exp", b.apply("neg", b.apply("abs", x)))
    return b.apply("add", b.apply("relu", x), b.apply("log1p", small))


@lowers("Mish")
def _mish(b: Builder, node: Node, x: View) -> View:
    return b.apply("mul", x, b.apply("tanh", _softplus(b, node, x)))


@lowers("Swish")
def _swish(b: Builder, node: Node, x: View) -> View:
    alpha = node.attribute("alpha", 1)
    return b.apply("mul", x, b.apply("sigmoid", x if alpha == 1 else b.apply("mul", x, alpha)))


@lowers("Softsign")
def _softsign(b: Builder, node: Node, x: View) -> View:
    return b.apply("div", x, b.apply("add", b.apply("abs", x), 1))


@lowers("Clip")
def _clip(
    b: Builder, node: Node, x: View, low: View | None = None, high: View | None = None
) -> View:
    for function, bound in (
        ("max", low or node.attribute("min")),
        ("min", high or node.attribute("max")),
    ):
        x = x if bound is None else b.apply(function, x, bound)
    return x


@lowers("Cast", "CastLike")
def _cast(b: Builder, node: Node, x: View, *_: View) -> View:
    return cast(b, x, node.result().dtype)


def cast(b: Builder, x: View, dtype: str) -> View:
    if x.tensor.is_float and dtype in ("int8", "uint8"):
        # Out of range a direct conversion is undefined, and the runtimes keep the lowest byte.
        x = cast(b, x, "int32")
    function = "nonzero" if dtype == "bool" else "cast"
    return x if x.dtype == dtype else b.apply(function, x, dtype=dtype)
