"""This module turns Dynamo's symbolic sizes into extents, so that no call needs sympy."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from autotune.extent import NeedsSize, Sizes, maximum, minimum, symbol

_FUNCTIONS: dict[str, Callable[..., int]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Max": maximum,
    "Min": minimum,
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
}


class Symbols:
    """These are the symbols that can be read off a graph's inputs."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._readers: dict[str, tuple[int, Callable[[Any], int]]] = {}
        for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
            self._note(traced := node.meta.get("val"), position, int)
            if (
                isinstance(traced, Tensor)
                and traced.layout == torch.strided
                and not traced.is_nested
            ):
                for axis in range(traced.dim()):
                    for measure in "size", "stride":
                        read = operator.methodcaller(measure, axis)
                        self._note(read(traced), position, read)

    def __bool__(self) -> bool:
        return bool(self._readers)

    def sizes(self, inputs: Sequence[Any]) -> Sizes:
        return {name: read(inputs[position]) for name, (position, read) in self._readers.items()}

    def extent(self, traced: int | torch.SymInt, *, is_stride: bool = False) -> int:
        """PyTorch keeps a stride from being 0 in an empty tensor, which need not be followed."""

        def converted(expression: Any) -> int:
            kind, operands = type(expression).__name__, expression.args
            if expression.is_Integer:
                return int(expression)
            if expression.is_Symbol and expression.name in self._readers:
                return symbol(expression.name)
            if kind == "Max" and is_stride and operands[0] == 1:
                return maximum(*map(converted, operands[1:]))
            if kind in ("Pow", "PowByNatural") and operands[1].is_Integer and operands[1] >= 0:
                return math.prod([converted(operands[0])] * int(operands[1]))
            if kind not in _FUNCTIONS:
                raise NeedsSize(f"no kernel computes the size {expression}")
            return _FUNCTIONS[kind](*map(converted, operands))

        return converted(traced.node.expr) if isinstance(traced, torch.SymInt) else traced

    def _note(self, traced: Any, position: int, read: Callable[[Any], int]) -> None:
        is_size = isinstance(traced, torch.SymInt) and not traced.node.is_nested_int()
        if is_size and traced.node.expr.is_Symbol:
            self._readers.setdefault(traced.node.expr.name, (position, read))
