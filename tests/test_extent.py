"""Extents must agree with the integers that they stand for."""

import operator
import random

import pytest

from autotune import extent
from autotune.extent import NeedsSize, at, bounds, maximum, minimum, parse, symbol
from autotune.runtime.tabulation import tabulator
from autotune.tensor import Tensor

B, N, P = map(symbol, "bnp")
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (minimum, min),
    (maximum, max),
]


def drawn(draw, depth):
    """Return an extent, and a function that computes it with plain integers."""
    if not depth:
        leaf = draw.choice([*"bnp", *"bnp", -3, 0, 1, 2, 6, 64])
        return symbol(leaf) if isinstance(leaf, str) else leaf, lambda sizes: sizes.get(leaf, leaf)
    a, first = drawn(draw, depth - 1)
    if draw.random() < 0.4:
        divide = draw.choice([operator.floordiv, operator.floordiv, operator.mod])
        by = draw.choice([2, 3, 4, 32, -2, N + 1, 2 * B + P + 1])
        return divide(a, by), lambda sizes: divide(first(sizes), at(by, sizes))
    (b, second), (ours, plain) = drawn(draw, draw.randrange(depth)), draw.choice(OPERATIONS)
    return ours(a, b), lambda sizes: plain(first(sizes), second(sizes))


def test_drawn_expressions_have_the_values_and_bounds_of_plain_arithmetic():
    draw = random.Random(0)
    for _ in range(400):
        expression, plain = drawn(draw, draw.randrange(1, 5))
        assert parse(str(expression)) == expression
        (low, high), table = bounds(expression), tabulator([expression, B + N + P])
        for _ in range(6):
            sizes = {name: draw.choice([0, 1, 2, 7, 31, 224]) for name in "bnp"}
            assert low <= at(expression, sizes) == plain(sizes) <= high
            assert table(sizes).get(repr(expression), expression) == plain(sizes)
            assert at(at(expression, {"n": sizes["n"]}), sizes) == plain(sizes)
            assert plain(sizes) % (extent.known_factor(expression) or 1) == 0


def test_equal_sizes_are_equal_however_they_were_computed():
    assert 384 * B * (N + P) // (12 * (P + N) * B) == 32
    assert ((N - 1) // 2 + 1 - 1) // 2 + 1 == (N + 3) // 4
    assert (64 * N + 8) % 8 == 0
    assert extent.common_divisor(6 * B * N, 3 * N) == 3 * N
    assert extent.common_divisor(64 * N, 48 * P, 32) == 16


def test_a_question_that_depends_on_the_size_is_refused():
    assert N + 1 > 0 and N + P >= N and not N < 0
    for question in lambda: N > 0, lambda: N < P, lambda: range(N), lambda: N * 0.5, lambda: N / 2:
        with pytest.raises(NeedsSize):
            question()


def test_sizes_are_put_in_at_any_depth():
    value = {"x": [Tensor((B, 2 * N), "float32")]}
    assert extent.symbols_in(value) == {"b", "n"}
    assert at(value, {"b": 0, "n": 3}) == {"x": [Tensor((0, 6), "float32")]}


@pytest.mark.parametrize("text", ["__import__('os')", "n ** 99", "n.real", "1.5", "é"])
def test_only_a_size_is_parsed(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse(text)
