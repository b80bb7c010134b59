"""This module writes extents as a manifest holds them, and reads them back."""

import ast
from collections.abc import Iterator

from autotune.extent import Atom, Extent, Polynomial
from autotune.tensor import Shape

Stored = int | str


def written(extent: int) -> Stored:
    return repr(extent) if isinstance(extent, Extent) else int(extent)


class ExtentReader:
    """The text is already simplified, so this does none of the algebra that `parse` spends on it.

    Nothing in the text is run.
    """

    def __init__(self) -> None:
        self._extents: dict[str, int] = {}
        self._atoms: dict[str, Atom] = {}

    def __call__(self, stored: Stored) -> int:
        if not isinstance(stored, str):
            return stored
        if stored not in self._extents:
            self._extents[stored] = self._sum(ast.parse(stored, mode="eval").body, stored)
        return self._extents[stored]

    def shape(self, stored: list[Stored]) -> Shape:
        return tuple(map(self, stored))

    def _sum(self, node: ast.expr, text: str) -> int:
        terms: Polynomial = {}
        for sign, term in _terms(node):
            count, atoms = self._product(term, text)
            terms[tuple(atoms)] = sign * count
        return Extent(terms) if any(terms) else terms[()]

    def _product(self, node: ast.expr, text: str) -> tuple[int, list[Atom]]:
        match node:
            case ast.Constant(int(number)):
                return number, []
            case ast.UnaryOp(ast.USub(), operand):
                count, atoms = self._product(operand, text)
                return -count, atoms
            case ast.BinOp(left, ast.Mult(), right):
                (a, first), (b, second) = self._product(left, text), self._product(right, text)
                return a * b, first + second
        spelling = text[node.col_offset : node.end_col_offset]
        if spelling not in self._atoms:
            self._atoms[spelling] = self._atom(node, spelling, text)
        return 1, [self._atoms[spelling]]

    def _atom(self, node: ast.expr, spelling: str, text: str) -> Atom:
        match node:
            case ast.Name(name):
                return Atom(name)
            case ast.BinOp(left, ast.FloorDiv(), right):
                return Atom(f"({spelling})", "//", (self._sum(left, text), self._sum(right, text)))
            case ast.Call(ast.Name("min" | "max" as function), [left, right]):
                return Atom(spelling, function, (self._sum(left, text), self._sum(right, text)))
        raise ValueError(f"{text!r} is not a size")


def _terms(node: ast.expr) -> Iterator[tuple[int, ast.expr]]:
    """Yield the sign and the rest of each term of a sum."""
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
        yield 1 if isinstance(node.op, ast.Add) else -1, node.right
        node = node.left
    yield 1, node
