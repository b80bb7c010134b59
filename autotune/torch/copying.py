"""`copy_of` makes a deep copy that shares nothing with the model, not even through a hook."""

import copy
from contextlib import suppress
from types import BuiltinMethodType, CellType, FunctionType
from typing import Any, TypeVar

from torch import Tensor
from torch.overrides import TorchFunctionMode

T = TypeVar("T")


def copy_of(original: T) -> T:
    copies: dict[int, Any] = {}  # The keys are the originals' ids.
    with _Detaching():
        result = copy.deepcopy(original, copies)
    copies.pop(id(copies), None)  # deepcopy keeps the originals under that key.
    for each in copies.values():
        held = each if isinstance(each, dict | list) else getattr(each, "__dict__", {})
        for key, value in list(enumerate(held) if isinstance(held, list) else held.items()):
            if (rebound := _rebound(value, copies)) is not value:
                held[key] = rebound
    return result


class _Detaching(TorchFunctionMode):
    """`deepcopy` refuses a computed tensor, such as the weight that pruning leaves."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def _rebound(function: Any, copies: dict[int, Any]) -> Any:
    """`deepcopy` shares functions, so a hook would go on reading and writing the original."""
    if isinstance(function, BuiltinMethodType) and id(function.__self__) in copies:
        return getattr(copies[id(function.__self__)], function.__name__)
    if not isinstance(function, FunctionType):
        return function
    cells, names = list(function.__closure__ or ()), function.__globals__
    for position, cell in enumerate(cells):
        with suppress(KeyError, ValueError):  # The cell is empty, or holds no part of the model.
            cells[position] = CellType(copies[id(cell.cell_contents)])
    used = {name: names[name] for name in function.__code__.co_names if name in names}
    copied = {name: copies[id(value)] for name, value in used.items() if id(value) in copies}
    defaults, keywords = function.__defaults__ or (), function.__kwdefaults__ or {}
    has_new_cells = any(a is not b for a, b in zip(cells, function.__closure__ or (), strict=True))
    if not (
        has_new_cells or copied or any(id(x) in copies for x in (*defaults, *keywords.values()))
    ):
        return function
    defaults = tuple(copies.get(id(each), each) for each in defaults)
    scope = names | copied if copied else names
    result = FunctionType(function.__code__, scope, function.__name__, defaults, tuple(cells))
    result.__kwdefaults__ = {name: copies.get(id(each), each) for name, each in keywords.items()}
    vars(result).update(vars(function))
    return result
