"""Which formulas become one activation, and how exact the functions are near zero."""

import math
import re

import numpy as np
import pytest

import autotune
from tests.graph.networks import lowered, model
from tests.support import GPU

NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "two": 2, "three": 3, "six": 6, "sixth": 1 / 6}
NUMBERS |= {"root": 2**0.5, "inverse": 0.5**0.5, "cubic": 0.044715, "leak": 0.01}
NUMBERS |= {"slope": math.sqrt(2 / math.pi), "steep": math.sqrt(8 / math.pi)}

CUBIC = "a = Pow(x, three) b = Mul(a, cubic) c = Add(x, b)"
GATED = "e = Tanh(d) f = Add(e, one) g = Mul(x, f) y = Mul(half, g)"
FORMS = [
    ("gelu", "a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, half) y = Mul(d, c)"),
    ("gelu", "a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Div(d, two)"),
    ("gelu", "a = Mul(x, inverse) b = Erf(a) c = Mul(b, half) d = Add(half, c) y = Mul(d, x)"),
    ("gelu_tanh", f"{CUBIC} d = Mul(c, slope) {GATED}"),
    ("gelu_tanh", f"{CUBIC} d = Mul(c, steep) e = Sigmoid(d) y = Mul(e, x)"),
    (
        "gelu_tanh",
        f"a = Mul(x, cubic) b = Mul(a, x) c = Add(one, b) s = Mul(x, slope) d = Mul(s, c) {GATED}",
    ),
    ("silu", "a = Sigmoid(x) y = Mul(x, a)"),
    ("silu", "a = Neg(x) b = Exp(a) c = Add(one, b) y = Div(x, c)"),
    ("sigmoid", "a = Neg(x) b = Exp(a) c = Add(b, one) y = Reciprocal(c)"),
    ("relu6", "y = Clip(x, zero, six)"),
    ("relu6", "a = Min(six, x) y = Relu(a)"),
    ("leaky_relu", "a = Mul(leak, x) y = Max(a, x)"),
    ("hardsigmoid", "a = Add(x, three) b = Relu(a) c = Min(b, six) y = Mul(c, sixth)"),
    ("hardswish", "a = Add(x, three) b = Clip(a, zero, six) c = Mul(x, b) y = Div(c, six)"),
    ("hardswish", "a = HardSigmoid <alpha = 0.16666667> (x) y = Mul(x, a)"),
]


def functions(body, **changed):
    numbers = {name: np.float32(value) for name, value in (NUMBERS | changed).items()}
    calls = lowered(model(f"(float[2, 8] x) => (float[2, 8] y) {{ {body} }}", **numbers))
    return [step.function for call in calls for step in call.workload.steps]


@pytest.mark.parametrize(("function", "body"), FORMS)
def test_a_form_is_one_function_only_with_its_own_constants(function, body):
    assert functions(body) == [function]
    for name in NUMBERS.keys() & set(re.findall(r"\w+", body)):
        nearby = NUMBERS[name] * (1 + 1e-5) or 1e-30
        assert functions(body, **{name: nearby}) != [function], name


@pytest.mark.parametrize(
    ("body", "c"),
    [
        ("a = Relu(x) y = Min(a, c)", 1e20),
        ("y = Clip(x, zero, c)", 6.0000005),
        ("a = Sigmoid(x) b = Mul(x, a) y = Min(b, c)", 1e15),
        ("a = Sigmoid(x) b = Mul(x, a) y = Add(b, c)", 1e-30),
        ("a = Div(x, root) b = Erf(a) s = Add(b, c) d = Mul(x, half) y = Mul(d, s)", 1.0000001),
        # These lose a small x, overflow at a large one, and make NaN of infinity.
        ("a = Add(x, c) b = Sub(a, c) s = Sigmoid(x) y = Mul(b, s)", 4),
        ("a = Mul(x, c) b = Div(a, c) s = Sigmoid(x) y = Mul(b, s)", 2.0**100),
        ("a = Mul(x, c) b = Clip(x, zero, six) y = Add(a, b)", 0),
    ],
)
def test_what_differs_at_only_a_few_numbers_is_computed_as_written(body, c):
    assert len(functions(body, c=c)) > 1


def softplus(x):
    return np.logaddexp(0, x)


EXACT = {
    "Softplus": softplus,
    "Mish": lambda x: x * np.tanh(softplus(x)),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Celu <alpha = -2.0>": lambda x: np.where(x < 0, -2 * np.expm1(x / -2), x),
    "Sigmoid": lambda x: np.exp(-softplus(-x)),
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
}


@pytest.mark.parametrize("target", ["llvm", pytest.param(GPU, marks=pytest.mark.slow)])
def test_small_results_keep_their_digits(target):
    magnitudes = np.geomspace(1e-30, 80, 1000, dtype=np.float32)
    x, names = np.concatenate([-magnitudes, magnitudes]), [f"y{n}" for n in range(len(EXACT))]
    body = " ".join(f"{name} = {node}(x)" for name, node in zip(names, EXACT, strict=True))
    outputs = ", ".join(f"float[2000] {name}" for name in names)
    results = autotune.compile(model(f"(float[2000] x) => ({outputs}) {{ {body} }}"), target)(x)
    for result, (node, exact) in zip(results, EXACT.items(), strict=True):
        np.testing.assert_allclose(result, exact(x.astype(float)), 2e-6, err_msg=node)


def test_the_magnitude_of_a_negative_zero_is_positive():
    graph = "(float[2] x) => (float[2] y) { a = Abs(x) y = Reciprocal(a) }"
    assert autotune.compile(model(graph), "llvm")(np.float32([-0.0, 0])).tolist() == [np.inf] * 2
