"""A symbolic recording restates a recording in Dynamo's symbols, so that it serves every size."""

import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx

from autotune.extent import NeedsSize, Sizes, at, evaluator, is_symbolic
from autotune.torch.backend.recording import Layout, Recording, filled, name_of
from autotune.torch.backend.symbols import Symbols


class SymbolicRecording(Recording):
    """Nothing runs again. `example` has the sizes of the run that `fixed` recorded.

    `solved` writes some symbols in terms of the others.
    """

    def __init__(self, fixed: Recording, symbols: Symbols, example: Sizes, solved: Sizes) -> None:
        module: Any = fixed.module
        self._start(module)
        self.fixed, self.example, self.is_pure = fixed, example, fixed.is_pure
        self.twins: dict[fx.Node, Any] = {}  # Each node maps to what `fixed` has in its place.
        self._symbols, self._solve = symbols, evaluator(solved)
        self._known: dict[object, Layout] = {}  # A network repeats its layers.
        for node in module.graph.nodes:
            try:
                self._restate(node, fixed.copies[node])
            except NeedsSize as error:
                raise NeedsSize(f"{name_of(node)}: {error}") from None

    def _restate(self, node: fx.Node, twin: Any) -> None:
        copy = self.copies[node] = self.static.node_copy(node, self.copies.__getitem__)
        self.twins[copy], traced = twin, node.meta.get("val")
        if not isinstance(twin, fx.Node):
            self._restate_number(node, copy, traced)
        elif twin in self.fixed.layouts and node.op != "output":
            layout = self.layouts[copy] = self._layout(self.fixed.layouts[twin], traced)
            read = set(copy.all_input_nodes)
            if twin.target is filled and not is_symbolic(layout) and read <= self.layouts.keys():
                copy.target, copy.args, copy.kwargs, read = filled, twin.args, {}, set()
            if twin in self.fixed.constants and read <= self.constants.keys():
                self.constants[copy] = self.fixed.constants[twin]

    def _restate_number(self, node: fx.Node, copy: fx.Node, traced: Any) -> None:
        number = traced if isinstance(traced, int | float) else None
        if isinstance(traced, torch.SymInt):
            with suppress(NeedsSize):
                number = self._solve(self._symbols.extent(traced))
        if number is None:
            self.numbers.add(copy)
        elif is_symbolic(number):
            self.extents[copy] = number  # type: ignore[assignment]
            if copy.op != "placeholder":  # A tensor need not be stored for the sake of its size.
                copy.args, copy.kwargs = (), {}
        else:
            self.copies[node] = number
            if copy.op != "placeholder":
                self.static.erase_node(copy)

    def _layout(self, real: Any, traced: Any) -> Any:
        if isinstance(real, list) and isinstance(traced, tuple | list) and len(real) == len(traced):
            # A result that is not used need not be traced as it runs, and one that is gets a node.
            return [self._layout_or_none(*each) for each in zip(real, traced, strict=True)]
        if real is None:
            return None
        if not isinstance(real, Layout) or not isinstance(traced, Tensor):
            raise NeedsSize("its result was not traced")
        sizes = *traced.shape, *traced.stride()
        key = real, *(n.node.expr if isinstance(n, torch.SymInt) else n for n in sizes)
        if key not in self._known:
            self._known[key] = self._new_layout(real, traced)
        return self._known[key]

    def _new_layout(self, real: Layout, traced: Tensor) -> Layout:
        shape = tuple(self._solve(self._symbols.extent(each)) for each in traced.shape)
        if at(shape, self.example) != real.shape:
            raise NeedsSize(f"it was traced with the shape {shape}, but has {real.shape}")
        if 0 in real.shape and 0 not in shape:
            raise NeedsSize("its result is empty")
        return real._replace(shape=shape, strides=self._strides(real, traced, shape))

    def _layout_or_none(self, real: Any, traced: Any) -> Any:
        with suppress(NeedsSize):
            return self._layout(real, traced)

    def _strides(self, real: Layout, traced: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Tracing gets some operators' strides wrong, mostly on axes of length 1."""
        order, axes = real.order, range(len(shape))
        inner = [order[order.index(axis) + 1 :] for axis in axes]
        guesses = [tuple(math.prod(shape[axis] for axis in each) for each in inner)]
        with suppress(NeedsSize):
            found = (self._symbols.extent(each, is_stride=True) for each in traced.stride())
            guesses.insert(0, tuple(map(self._solve, found)))
        for compared in axes, [a for a in axes if real.shape[a] > 1 and 0 not in real.shape]:
            for guess in guesses:
                if all(at(guess[axis], self.example) == real.strides[axis] for axis in compared):
                    return guess
        raise NeedsSize(f"it was traced with the strides {guesses[0]}, but has {real.strides}")
