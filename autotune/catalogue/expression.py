"""This module evaluates the arithmetic in a data file. It looks like Python, but is never run.

Only the forms below exist: there are no attributes, no imports and no names but those given. Every
number and list is bounded, and so is the work.
"""

import ast
import math
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from autotune.errors import Error

_MOST_CHARACTERS, _MOST_ITEMS, _MOST_STEPS, _MOST_BITS = 100_000, 100_000, 2_000_000, 256

_UNARY: dict[type, Callable[[Any], Any]] = {
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.Invert: operator.invert,
}
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Pow: operator.pow},
    **{ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
    **{ast.LShift: operator.lshift, ast.RShift: operator.rshift},
    **{ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{ast.In: lambda a, b: a in b, ast.NotIn: lambda a, b: a not in b},
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (abs, all, any, float, int, len, list, max, min, sorted)},
    **{each.__name__: each for each in (math.ceil, math.floor, math.log2, math.sqrt, math.gcd)},
    "sum": lambda values: sum(values),
    "round": lambda value: round(value),
    "range": lambda *ends: list(range(*ends)[: _MOST_ITEMS + 1]),
    "pow": lambda base, exponent: _arithmetic(ast.Pow, base, exponent),
}
_CONSTANTS = {"true": True, "false": False}  # as JSON spells them
_FORMS = (
    *(ast.Constant, ast.Name, ast.List, ast.Tuple, ast.Subscript, ast.Call, ast.IfExp),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.And, ast.Or, *_UNARY, *_OPERATORS),
    *(ast.ListComp, ast.GeneratorExp, ast.comprehension, ast.expr_context),
)


class Expression:
    """`what` says where the text came from, and it may use the `fixed` values.

    A call gives the values of `names`, which come before fixed ones.
    """

    def __init__(
        self, what: str, text: object, names: Collection[str] = (), fixed: Mapping[str, Any] = {}
    ) -> None:
        self._label = f"{what}, {str(text)[:200]!r},"
        self._fixed = {n: value for n, value in {**_CONSTANTS, **fixed}.items() if n not in names}
        try:
            if len(str(text)) > _MOST_CHARACTERS:
                raise ValueError("it is too long")
            self._tree = _WithoutMath().visit(ast.parse(str(text).strip(), mode="eval").body)
            _check(self._tree, {*names, *self._fixed})
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            cause = getattr(error, "msg", error)
            raise Error(f"{self._label} cannot be read: {cause}") from None

    def __call__(self, values: Mapping[str, Any] = {}) -> Any:
        try:
            return _Evaluation(values, self._fixed).of(self._tree)
        except (ArithmeticError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise Error(f"{self._label} cannot be worked out: {error}") from None

    def whole(self, values: Mapping[str, Any] = {}) -> int:
        """Evaluate a size. A fraction is cut off, as Kernel Tuner does."""
        if not (isinstance(value := self(values), int | float) and math.isfinite(value)):
            raise Error(f"{self._label} must give a number")
        return int(value)


class _WithoutMath(ast.NodeTransformer):
    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        is_math = isinstance(node.value, ast.Name) and node.value.id == "math"
        return ast.Name(node.attr, ast.Load()) if is_math and node.attr in _FUNCTIONS else node


def _check(tree: ast.AST, names: set[str]) -> None:
    nodes = list(ast.walk(tree))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    loops = {node.target for node in nodes if isinstance(node, ast.comprehension)}
    names = names | {each.id for each in loops if isinstance(each, ast.Name)}
    for node in nodes:
        if isinstance(node, ast.Name):
            if node.id not in (_FUNCTIONS if node in called else names):
                raise ValueError(f"{node.id} is unknown")
        elif not isinstance(node, _FORMS) or node in called or node in loops:
            raise ValueError(f"{ast.unparse(node) or type(node).__name__} is not plain arithmetic")


class _Evaluation:
    def __init__(self, values: Mapping[str, Any], bound: dict[str, Any]) -> None:
        self._values, self._bound, self._steps = values, bound, 0

    def of(self, node: ast.AST) -> Any:
        value = self._unchecked(node)
        self._steps += 1
        if isinstance(value, list):
            self._steps += len(value)
            # Comparing lists of lists could take far longer than making them.
            if len(value) > _MOST_ITEMS or any(isinstance(each, list) for each in value):
                raise ValueError(f"a list may hold only {_MOST_ITEMS:,} numbers or words")
        elif isinstance(value, int) and value.bit_length() > _MOST_BITS:
            raise OverflowError("a number is too large")
        if self._steps > _MOST_STEPS:
            raise ValueError("it takes too many steps")
        return value

    def _unchecked(self, node: ast.AST) -> Any:
        match node:
            case ast.Name(id=name):
                return self._bound[name] if name in self._bound else self._values[name]
            case ast.Constant(value=value):
                return value
            case ast.BinOp(left=left, op=op, right=right):
                return _arithmetic(type(op), self.of(left), self.of(right))
            case ast.Compare(left=first, ops=ops, comparators=others):
                earlier = self.of(first)
                for comparison, other in zip(ops, others, strict=True):
                    if not _OPERATORS[type(comparison)](earlier, earlier := self.of(other)):
                        return False
                return True
            case ast.BoolOp(op=junction, values=operands):
                for operand in operands:
                    if bool(value := self.of(operand)) == isinstance(junction, ast.Or):
                        break
                return value
            case ast.UnaryOp(op=sign, operand=operand):
                return _UNARY[type(sign)](self.of(operand))
            case ast.IfExp(test=test, body=body, orelse=otherwise):
                return self.of(body if self.of(test) else otherwise)
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return list(map(self.of, items))
            case ast.Subscript(value=listed, slice=index):
                return self.of(listed)[self.of(index)]
            case ast.Call(func=ast.Name(id=name), args=arguments):
                return _FUNCTIONS[name](*map(self.of, arguments))
        assert isinstance(node, ast.ListComp | ast.GeneratorExp)
        outer, self._bound = self._bound, dict(self._bound)
        made = [self.of(node.elt) for _ in self._bindings(node.generators)]
        self._bound = outer
        return made

    def _bindings(self, loops: list[ast.comprehension]) -> Iterator[None]:
        if not loops:
            yield
            return
        loop, *inner = loops
        assert isinstance(loop.target, ast.Name)
        for value in self.of(loop.iter):
            self._bound[loop.target.id] = value
            self._steps += 1
            if all(map(self.of, loop.ifs)):
                yield from self._bindings(inner)


def _arithmetic(kind: type, left: Any, right: Any) -> Any:
    if kind is ast.Add and isinstance(left, list):
        return left + right
    if not (isinstance(left, int | float) and isinstance(right, int | float)):
        raise TypeError("arithmetic takes numbers")
    if kind in (ast.Pow, ast.LShift) and right > _MOST_BITS:
        raise OverflowError("a number is too large")
    return _OPERATORS[kind](left, right)
