"""The prelude that stands in for an OpenCL runtime's library, against NumPy."""

import math

import numpy as np
import pytest

from autotune import devices
from autotune.plan import Launch

EDGES = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-42, 1.0, -1.0, 2.5, -2.5, 3.5, 88.7, 89, -103, 3e38]
RANDOM = np.random.default_rng(0)
X = np.float32([*EDGES, *RANDOM.uniform(-1, 1, 497) * np.logspace(-3, 2.1, 497)])
Y = RANDOM.permutation(X)
DTYPES = {"float": "f4", "double": "f8", "char": "i1", "uchar": "u1", "short": "i2"}
DTYPES |= {"ushort": "u2", "int": "i4", "uint": "u4", "long": "i8", "ulong": "u8"}

REAL = {
    **{
        n: getattr(np, n)
        for n in ["fabs", "sqrt", "cbrt", "floor", "ceil", "trunc", "rint", "exp", "exp2", "expm1"]
    },
    **{
        n: getattr(np, n)
        for n in ["log", "log2", "log10", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh"]
    },
    "native_exp": np.exp,
    "atan": np.arctan,
    "erf": np.vectorize(math.erf),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "sign": lambda x: np.sign(np.nan_to_num(x)),
}


def evaluate(expressions, scalar, lanes, x, y, result=None):
    """Each expression of x and y, which are of the type T, in one kernel."""
    device = devices.open_device(devices.require_device("llvm")[1])
    result, n = result or scalar, lanes if lanes > 1 else ""
    x, y = (np.asarray(each, DTYPES[scalar]) for each in (x, y))
    load = f"vload{n}(i, {{}}s)" if n else "{}s[i]"
    store = f"vstore{n}(({result}{n})({{}}), i, out + {{}});" if n else "out[{1} + i] = {0};"
    stores = [store.format(each, row * x.size) for row, each in enumerate(expressions)]
    source = f"""
    typedef {scalar}{n} T;
    kernel void f(global const {scalar} *xs, __constant {scalar} *ys, global {result} *out) {{
        const size_t i = get_global_id(0);
        const T x = {load.format("x")}, y = {load.format("y")};
        {" ".join(stores).replace("@", str(n))}
    }}"""
    launch = Launch("f", ("x", "y", "out"), (x.size // lanes, 1, 1))
    out = np.empty((len(expressions), x.size), DTYPES[result])
    module = device.compile(source, [launch], device.info.target)
    device.launcher(module, launch)([device.mirror(each, copy=False) for each in (x, y, out)])
    return dict(zip(expressions, out, strict=True))


@pytest.mark.parametrize(("scalar", "lanes"), [("float", 1), ("float", 8), ("double", 2)])
@np.errstate(all="ignore")
def test_functions_of_reals(scalar, lanes):
    x, y = X.astype(float), Y.astype(float)
    true = -1.0 if lanes > 1 else 1.0
    expected = {f"{name}(x)": function(x) for name, function in REAL.items()} | {
        "pow(x, y)": x**y,
        "pown(x, 3)": x**3,
        "ldexp(x, -2)": x / 4,
        "fmod(x, y)": np.fmod(x, y),
        "fmax(x, y)": np.fmax(x, y),
        "fmin(x, 1)": np.fmin(x, 1),
        "copysign(x, y)": np.copysign(x, y),
        "fma(x, y, (T)1)": x * y + 1,
        "clamp(x, -1.0f, 2.0f)": np.fmin(np.fmax(x, -1), 2),
        "step(y, x)": np.where(x < y, 0, 1),
        "select(x, y, x < y)": np.where(x < y, y, x),
        "bitselect(x, y, (T)-0.0f)": np.copysign(x, y),
        **{
            f"convert_{scalar}@({name}(x))": true * getattr(np, name)(x)
            for name in ("isnan", "isinf", "isfinite", "signbit")
        },
    }
    for text, actual in evaluate(expected, scalar, lanes, X, Y).items():
        wanted = expected[text].astype(actual.dtype)
        np.testing.assert_allclose(actual, wanted, rtol=3e-7, atol=3e-45, err_msg=text)


@np.errstate(all="ignore")
def test_the_vectorised_exp_and_log_are_within_two_units_in_the_last_place():
    x = np.arange(0, 2**32, 2**12 + 1)[: 2**19 + 2**18 + 2**17].astype(np.uint32).view(np.float32)
    found = evaluate(["exp(x)", "log(x)"], "float", 16, x, x)
    for actual, function in zip(found.values(), (np.exp, np.log), strict=True):
        wanted = function(x.astype(float)).astype(np.float32)
        finite = np.isfinite(wanted)
        np.testing.assert_array_max_ulp(actual[finite], wanted[finite], 2)
        np.testing.assert_array_equal(actual[~finite], wanted[~finite])


@np.errstate(all="ignore")
def test_the_vectorised_sines_are_within_three_units_in_the_last_place():
    spread = np.arange(0, 2**32, 2**14 + 1)[: 2**18 - 2**6].astype(np.uint32).view(np.float32)
    turns = np.arange(-(2**13), 2**13) * np.pi / 2
    x = np.float32([*spread, *turns, *turns + 1e-3, *np.linspace(-9e3, 9e3, 2**16)])
    x[:3] = np.inf, -np.inf, 0
    found = evaluate(["sin(x)", "cos(x)"], "float", 8, x, x)
    for actual, function in zip(found.values(), (np.sin, np.cos), strict=True):
        wanted, finite = function(x.astype(float)).astype(np.float32), np.isfinite(x)
        np.testing.assert_array_max_ulp(actual[finite], wanted[finite], 3)
        assert np.isnan(actual[~finite]).all() and actual[2] == function(0)


@pytest.mark.parametrize(("scalar", "lanes"), [("char", 1), ("uchar", 16), ("int", 4), ("long", 2)])
def test_functions_of_integers(scalar, lanes):
    dtype = np.dtype(DTYPES[scalar])
    x, y = (np.frombuffer(RANDOM.bytes(64 * dtype.itemsize), dtype) for _ in "xy")
    bits = [int(each) for each in x.view(f"u{dtype.itemsize}")]
    expected = {
        "min(x, y)": np.minimum(x, y),
        "max(x, (T)3)": np.maximum(x, 3),
        "clamp(x, (T)1, (T)9)": np.clip(x, 1, 9),
        f"as_{scalar}@(abs(x))": np.abs(x),
        "popcount(x)": [each.bit_count() for each in bits],
        "clz(x)": [8 * dtype.itemsize - each.bit_length() for each in bits],
        f"convert_{scalar}@(convert_uchar@_sat(x) / (uchar@)2)": np.clip(x.astype(int), 0, 255)
        // 2,
    }
    if lanes > 1:
        expected[f"shuffle(x, (u{scalar.lstrip('u')}@)1)"] = x[1::lanes].repeat(lanes)
        expected["any(x > y)"] = (x > y).reshape(-1, lanes).any(1).repeat(lanes)
    for text, actual in evaluate(expected, scalar, lanes, x, y).items():
        np.testing.assert_array_equal(actual, expected[text], err_msg=text)


@pytest.mark.parametrize("lanes", [1, 8])
def test_conversions_round_and_saturate(lanes):
    modes = {"": np.trunc, "_rte": np.rint, "_rtp": np.ceil, "_rtn": np.floor}
    expected = {
        f"convert_char@_sat{mode}(x)": np.clip(rounded(np.nan_to_num(X)), -128, 127)
        for mode, rounded in modes.items()
    }
    for text, actual in evaluate(expected, "float", lanes, X, Y, result="char").items():
        np.testing.assert_array_equal(actual, expected[text], err_msg=text)


def test_a_pasted_name_is_found():
    pasted = "\n#define AS(type) convert_##type\nAS(int4)(x)"
    x = np.float32([1.5, -2.5, 3, 4])
    assert evaluate([pasted], "float", 4, x, x, result="int")[pasted].tolist() == [1, -2, 3, 4]
