"""A fingerprint changes when a function's code does, and not with its comments or layout.

It is taken from bytecode, which a function typed at a prompt has too, and which stays true when
the file is edited after its import.
"""

import dis
import os
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from autotune.ops.user.values import digest

_SOURCES = (".c", ".cc", ".cpp", ".cu", ".cl", ".h", ".hpp", ".cuh", ".f90", ".rs", ".ispc", ".s")
_CUPY_SOURCES = "code", "operation", "preamble", "map_expr", "reduce_expr", "post_map_expr"
_SCALARS = (bool, int, float, str, bytes, type(None))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class _Code(NamedTuple):
    text: str
    names: tuple[str, ...]  # of the globals that it reads
    attributes: tuple[str, ...]
    assigned: frozenset[str]  # These variables hold its state, such as a count of calls.


def fingerprint(function: Any, *others: Any) -> str:
    """Return a digest of the code and constants that these use, except for other packages'."""
    own = python_function(function)
    reader = _Reader(str(own and own.__module__).partition(".")[0])
    return digest(repr([*reader.parts((function, *others))]))


def python_function(wrapper: Any) -> FunctionType | None:
    """Return the function that a decorator, such as Numba's or `functools.cache`, has wrapped."""
    held = getattr(wrapper, "__dict__", {})
    for name in "__wrapped__", "fn":  # The second is Triton's.
        if callable(inner := held.get(name)) and not isinstance(wrapper, type | ModuleType):
            return python_function(inner)
    wrapper = wrapper.__func__ if isinstance(wrapper, MethodType) else wrapper
    if isinstance(wrapper, partial):
        return python_function(wrapper.func)
    return wrapper if isinstance(wrapper, FunctionType) else None


def captured(function: Any) -> dict[str, Any]:
    """Return the numbers and words that set a closure or a `partial` apart from its siblings.

    A word may be a secret that the caller never meant for a log, so it is given as a digest.
    """
    return {
        name: digest(value) if type(value) is str else value
        for name, value in _bound(function).items()
        if type(value) in (bool, int, float) or (type(value) is str and value.isidentifier())
    }


def reached(function: Any) -> dict[str, Any]:
    """Return what a function can name besides its arguments."""
    found = _bound(function)
    if own := python_function(function):
        found |= {n: own.__globals__[n] for n in _read(own.__code__).names if n in own.__globals__}
    if isinstance(function, MethodType):
        found |= {f"self.{n}": e for n, e in getattr(function.__self__, "__dict__", {}).items()}
    return found


def _bound(function: Any) -> dict[str, Any]:
    found = _closure(own) if (own := python_function(function)) else {}
    if isinstance(function, partial):
        found |= {f"partial[{n}]": each for n, each in enumerate(function.args)} | function.keywords
    return found


def is_installed(file: str) -> bool:
    return "-packages" in file or file.startswith((_STANDARD_LIBRARY, "<frozen"))


class _Reader:
    def __init__(self, package: str) -> None:
        self._package = package  # Its code counts, even once it is installed.
        self._seen: dict[int, Any] = {}

    def parts(self, value: Any, attributes: tuple[str, ...] = ()) -> Iterator[Any]:
        """Yield what counts of a value. Of a module, only the `attributes` that are read do."""
        if isinstance(value, str | Path):
            yield from _text(value)
        elif type(value) in _SCALARS:
            yield value
        elif isinstance(value, tuple):
            for each in value:
                yield from self.parts(each, attributes)
        elif isinstance(value, ModuleType):
            if self._counts(value.__name__, vars(value).get("__file__")):
                used = [vars(value)[name] for name in attributes if name in vars(value)]
                yield from self.parts(tuple(e for e in used if not isinstance(e, ModuleType)))
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            yield from self._object(value)

    def _object(self, value: Any) -> Iterator[Any]:
        if isinstance(value, type):
            yield from self.parts(tuple(filter(python_function, vars(value).values())))
        elif isinstance(value, dict | list):  # It may be a cache, so only named functions count.
            items = value.values() if isinstance(value, dict) else value
            yield from self.parts(tuple(filter(_is_defined_by_name, filter(callable, items))))
        elif type(value).__module__.startswith("cupy"):  # a raw, elementwise or reduction kernel
            yield from filter(None, (getattr(value, name, None) for name in _CUPY_SOURCES))
        elif not (own := python_function(value)):
            yield from self.parts(type(value))
        elif self._counts(str(own.__module__), own.__code__.co_filename):
            options = getattr(value, "targetoptions", {})  # Numba's, such as fastmath
            yield sorted(name for name in options if options[name])
            yield from self._function(own)

    def _function(self, function: FunctionType) -> Iterator[Any]:
        code, known = _read(function.__code__), function.__globals__
        yield code.text
        used = [known[name] for name in code.names if name in known and not name.startswith("__")]
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        yield from self.parts((*used, *_closure(function).values(), *defaults), code.attributes)
        beside = Path(function.__code__.co_filename).parent
        for constant in function.__code__.co_consts:
            if isinstance(constant, str) and constant.endswith(_SOURCES):
                yield from _text(beside / constant)

    def _counts(self, module: str, file: str | None) -> bool:
        package = module.partition(".")[0]
        if package == self._package:
            return True
        return bool(file and package != "autotune" and not is_installed(file))


def _is_defined_by_name(value: Any) -> bool:
    own = python_function(value)
    return bool(own and own.__qualname__ in own.__globals__)


def _text(value: str | Path) -> Iterator[Any]:
    """A source file counts by its contents. Other paths differ between machines, and do not."""
    if str(value).endswith(_SOURCES):
        with suppress(OSError, ValueError):
            yield Path(value).read_bytes()
    elif isinstance(value, str) and ("\n" in value or not value.startswith(os.sep)):
        yield value


def _closure(function: FunctionType) -> dict[str, Any]:
    found, assigned = {}, _read(function.__code__).assigned
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    return {name: value for name, value in found.items() if name not in assigned}


@lru_cache(maxsize=1024)
def _read(code: CodeType) -> _Code:
    steps = [e for e in dis.get_instructions(code) if e.opname not in ("NOP", "EXTENDED_ARG")]
    words: list[Any] = [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
    names, attributes, assigned = list[str](), list[str](), set[str]()
    for step in steps:
        operand = step.argval
        if step.opcode in dis.hasjrel:  # A line's break can add a NOP, which moves every offset.
            operand = sum(each.offset < operand for each in steps)
        elif step.opcode in dis.hasconst and step.arg is not None:
            operand = code.co_consts[step.arg]
        if isinstance(operand, CodeType):
            inner = _read(operand)
            operand, assigned = inner.text, assigned | inner.assigned
            names += inner.names
            attributes += inner.attributes
        elif isinstance(operand, frozenset):
            operand = sorted(map(repr, operand))
        elif step.opname == "LOAD_GLOBAL":
            names.append(operand)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            attributes.append(operand)
        elif step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            assigned.add(operand)
        # Whether `a.b()` loads a method depends on whether the same cell or file imports `a`.
        if step.opname != "PUSH_NULL":
            words.append((step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), operand))
    read = tuple(name for name in dict.fromkeys(names) if name not in assigned)
    return _Code(repr(words), read, tuple(dict.fromkeys(attributes)), frozenset(assigned))
