"""This module evaluates many extents at once, as each call of a symbolic schedule must."""

from collections.abc import Callable, Iterable
from typing import Any

from autotune.extent import Atom, Extent, Sizes

_IN_PYTHON = {
    "//": "{a} // ({b} if {b} > 0 else 1)",
    "min": "{a} if {a} < {b} else {b}",
    "max": "{a} if {a} > {b} else {b}",
}


def tabulator(extents: Iterable[int]) -> Callable[[Sizes], Sizes]:
    """Return a function that works out all these extents at once, for an `evaluator` to look up.

    A decoder needs hundreds for each token, so this is compiled as Python. Its text holds only
    numbers and numbered variables, and nothing from the model.
    """
    variables, symbols, lines = dict[str, str](), list[str](), list[str]()

    def define(text: str, expression: str) -> str:
        variables[text] = f"v{len(variables)}"
        lines.append(f"{variables[text]} = {expression}")
        return variables[text]

    def of_atom(atom: Atom) -> str:
        if atom.text in variables:
            return variables[atom.text]
        if not atom.function:
            symbols.append(atom.text)
            return define(atom.text, f"sizes[symbols[{len(symbols) - 1}]]")
        a, b = map(of_extent, atom.operands)
        return define(atom.text, _IN_PYTHON[atom.function].format(a=a, b=b))

    def of_extent(extent: int) -> str:
        if not isinstance(extent, Extent):
            return str(int(extent))
        expression = extent.spelled(of_atom)  # A lone atom has the same text, and is now defined.
        return variables.get(repr(extent)) or define(repr(extent), expression)

    for extent in extents:
        of_extent(extent)
    body = "; ".join([*lines, f"return [{', '.join(variables.values())}]"])
    exec(f"def values(sizes): {body}", scope := {"symbols": symbols})
    values: Any = scope["values"]
    return lambda sizes: {**sizes, **dict(zip(variables, values(sizes), strict=True))}
