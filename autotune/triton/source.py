"""This module looks inside a kernel's decorators, and hashes its code."""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

import triton

from autotune.measure.effects import Tolerance
from autotune.triton.configs import plain


def innermost(kernel: Any) -> Any:
    """Return what `@triton.jit` made."""
    while not inspect.isfunction(kernel.fn):
        kernel = kernel.fn
    return kernel


def is_interpreted(kernel: Any) -> bool:
    return not isinstance(innermost(kernel), triton.JITFunction)


def digest(kernel: Any, passed: Iterable[Any] = (), tolerance: Tolerance = None) -> str:
    """Hash the kernel, the functions and constants that it uses, and Triton's version.

    Triton's own hash changes with comments and line numbers, and the interpreter has none.
    `passed` are arguments, which may be functions too. The tolerance decides what is wrong.
    """
    texts: dict[Callable[..., Any], str] = {}
    waiting = list(filter(_is_users_function, [kernel, *passed]))
    while waiting:
        jitted = innermost(waiting.pop())
        if (function := jitted.fn) not in texts:
            # Triton keeps the text that it compiles, which the file may no longer hold.
            tree = _tree(getattr(jitted, "src", None) or inspect.getsource(function))
            used = _used(tree, function)
            constants = {name: plain(v) for name, v in used.items() if _is_constant(v)}
            texts[function] = f"{ast.unparse(tree)}\n{constants}"
            waiting += filter(_is_users_function, used.values())
    shares = sorted(tolerance.items()) if isinstance(tolerance, Mapping) else tolerance
    text = "\n".join([triton.__version__, str(shares), *sorted(texts.values())])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _is_users_function(value: Any) -> bool:
    """Return whether this is a `@jit` or `@constexpr_function` from outside Triton."""
    if not isinstance(value, triton.KernelInterface | triton.runtime.jit.JITCallable):
        return False
    return not (innermost(value).fn.__module__ or "").startswith("triton.")


def _tree(source: str) -> ast.FunctionDef:
    nodes = ast.walk(ast.parse(textwrap.dedent(source)))
    tree = next(node for node in nodes if isinstance(node, ast.FunctionDef))
    tree.decorator_list = []
    if ast.get_docstring(tree) is not None:
        del tree.body[0]
    return tree


def _used(tree: ast.FunctionDef, function: Callable[..., Any]) -> dict[str, Any]:
    """Return the value of each name from outside the function, be it `f` or `module.f`."""
    scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    own = function.__code__.co_varnames

    def value_of(node: ast.AST) -> Any:
        if isinstance(node, ast.Attribute):
            holder = value_of(node.value)
            return getattr(holder, node.attr, None) if isinstance(holder, ModuleType) else None
        return scope.get(node.id) if isinstance(node, ast.Name) and node.id not in own else None

    values = ((node, value_of(node)) for node in ast.walk(tree))
    return {ast.unparse(node): value for node, value in values if value is not None}


def _is_constant(value: Any) -> bool:
    return isinstance(value, triton.language.constexpr | int | float | str)
