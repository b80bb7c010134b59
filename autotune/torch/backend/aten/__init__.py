"""This package translates ATen operators to ONNX nodes, with a short function for each.

A function takes the writer and the operator's arguments, with a value for each tensor. It serves
every overload, and raises `Error` for a form that it cannot write. It names every argument, even
one that has no bearing on the values: an operator with any other argument is left to PyTorch.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

TRANSLATIONS: dict[str, Callable[..., Any]] = {}
UNREAD = "it has an argument that no kernel reads"


def translates(*kinds: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        TRANSLATIONS.update(dict.fromkeys(kinds, function))
        return function

    return register


for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
