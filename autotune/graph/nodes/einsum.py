"""Einsum is lowered to transposes, sums and GEMMs, from left to right."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from autotune.errors import Error
from autotune.graph.builder import Builder
from autotune.graph.node import Node
from autotune.graph.nodes import lowers
from autotune.graph.nodes.products import product
from autotune.graph.nodes.reductions import reduced
from autotune.view import View, broadcast

_ELLIPSIS = "0123456789"  # letters for its axes, which align at the right


class _Term(NamedTuple):
    view: View
    letters: str

    def arranged(self, letters: Sequence[str]) -> View:
        return self.view.permuted([self.letters.index(letter) for letter in letters])


@lowers("Einsum")
def _einsum(b: Builder, node: Node, *inputs: View) -> View:
    given, arrow, wanted = node.attribute("equation").replace(" ", "").partition("->")
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    wanted = _spelled(wanted, len(node.result().shape))
    term, *rest = (
        _Term(view, _spelled(letters, view.rank))
        for view, letters in zip(inputs, given.split(","), strict=True)
    )
    if any(len(set(each.letters)) < each.view.rank for each in (term, *rest)):
        raise Error("it takes a diagonal")
    while rest:
        other = rest.pop(0)
        term = _contracted(b, term, other, wanted + "".join(each.letters for each in rest))
    return _summed(b, term, wanted).arranged(wanted)


def _spelled(letters: str, rank: int) -> str:
    return letters.replace("...", _ELLIPSIS[: rank - len(letters) + 3][::-1])


def _summed(b: Builder, term: _Term, kept: str) -> _Term:
    view, letters = term
    axes = [axis for axis, letter in enumerate(letters) if letter not in kept]
    shape = [length for axis, length in enumerate(view.shape) if axis not in axes]
    view = b.reshape(reduced(b, view, "sum", axes), shape)
    return _Term(view, "".join(letter for letter in letters if letter in kept))


def _contracted(b: Builder, left: _Term, right: _Term, kept: str) -> _Term:
    left, right = _summed(b, left, kept + right.letters), _summed(b, right, kept + left.letters)
    sizes = dict(zip(left.letters, left.view.shape, strict=True))
    for letter, size in zip(right.letters, right.view.shape, strict=True):
        [sizes[letter]] = broadcast([sizes.get(letter, 1)], [size])
    shared = [letter for letter in left.letters if letter in right.letters]
    batch, k = [c for c in shared if c in kept], [c for c in shared if c not in kept]
    m, n = ([c for c in term.letters if c not in shared] for term in (left, right))

    def matrices(term: _Term, rows: list[str]) -> View:
        view = term.arranged(batch + rows + k).expanded([sizes[c] for c in batch + rows + k])
        return b.reshape(view, [math.prod(sizes[c] for c in group) for group in (batch, rows, k)])

    result = product(b, matrices(left, m), matrices(right, n))
    return _Term(b.reshape(result, [sizes[c] for c in batch + m + n]), "".join(batch + m + n))
