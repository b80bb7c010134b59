"""A translation writes some of a recording's nodes as an ONNX graph."""

import inspect
import operator
from collections.abc import Collection, Sequence
from typing import Any, cast

import numpy as np
import onnx_ir as ir
import torch
from torch import fx
from torch._ops import OpOverload

from autotune.errors import Error
from autotune.extent import Extent
from autotune.torch.backend.aten import TRANSLATIONS, UNREAD
from autotune.torch.backend.recording import Layout, Recording, arguments, kind_of
from autotune.torch.backend.writer import Writer, held_as

# For tensors of float16, PyTorch computes these in float32, with Python's numbers unrounded.
_WIDENED = {"add", "sub", "rsub", "mul", "div", "pow", "leaky_relu", "addmm", "baddbmm"}


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return kind_of(node) == "_unsafe_view" or getattr(node.target, "is_view", False)


class Translation:
    """It covers `nodes` and the `views` that they read. Whatever else they read is an input.

    The graph's inputs and outputs have their axes in the order that PyTorch has them in memory.
    """

    def __init__(
        self,
        recording: Recording,
        nodes: Sequence[fx.Node],
        views: Collection[fx.Node],
        *,
        is_trial: bool = False,
    ) -> None:
        """A trial takes the weights as inputs, so that they are not copied."""
        self._recording, self._is_trial = recording, is_trial
        self._inside, self._writer = {*nodes, *views}, Writer(recording.example)
        self._values: dict[fx.Node, Any] = dict(recording.extents)
        self.inputs: list[fx.Node] = []
        for node in nodes:
            self._value(node)

    def finish(self, outputs: Sequence[fx.Node]) -> ir.Graph:
        for node in outputs:
            self._writer.output(self._values[node], self._recording.layouts[node])
        return self._writer.graph

    def _value(self, node: fx.Node) -> Any:
        if node not in self._values:
            layout: Layout = self._recording.layouts[node]
            tensor = self._recording.constants.get(node)
            if tensor is not None and not (self._is_trial and tensor.is_floating_point()):
                value = self._writer.constant(tensor.to(held_as(tensor.dtype)).numpy(force=True))
                self._recording.held.add(node)
            elif node in self._inside:
                value = self._translated(node)
            elif 0 in layout.shape:
                value = self._writer.empty(layout)
            else:
                value = self._writer.input(layout)
                self.inputs.append(node)
            self._values[node] = value
        return self._values[node]

    def _translated(self, node: fx.Node) -> Any:
        layout, writer = self._recording.layouts[node], self._writer
        if node.target is operator.getitem:
            results, position = cast(tuple[Any, int], fx.map_arg(node.args, self._value))
            if position >= len(results):
                raise Error("only its first result can be computed, and another is used")
            return writer.typed(results[position], layout)
        given: Any = {name: fx.map_arg(x, self._value) for name, x in arguments(node).items()}
        writer.name, writer.kind = node.name, kind_of(node)
        writer.result = layout[0] if isinstance(layout, list) else layout
        writer.operand = next(
            filter(None, map(self._recording.layouts.get, node.all_input_nodes)), layout
        )
        if is_widened := _needs_float32(writer.kind, writer.result.dtype, given.values()):
            writer.result = layout._replace(dtype=torch.float32)
            given |= {name: writer.cast(x) for name, x in given.items() if isinstance(x, ir.Value)}
        assert isinstance(node.target, OpOverload)
        keywords = [each.name for each in node.target._schema.arguments if each.kwarg_only]
        named = {name: given.pop(name) for name in keywords}
        translate = TRANSLATIONS[writer.kind]
        try:
            inspect.signature(translate).bind(writer, *given.values(), **named)
        except TypeError:
            raise Error(UNREAD) from None
        result = translate(writer, *given.values(), **named)
        if is_widened:
            result = writer.cast(writer.typed(result, writer.result), layout.dtype)
        if isinstance(layout, list):
            return result if isinstance(result, list) else [result]
        return writer.typed(result, layout)


def _needs_float32(kind: str, dtype: torch.dtype, given: Collection[Any]) -> bool:
    """Return whether float16 would round one of the numbers that the operator is given."""
    if kind not in _WIDENED or dtype != torch.float16:
        return False
    if any(isinstance(x, Extent) for x in given):
        return True
    with np.errstate(over="ignore"):
        return any(float(np.float16(x)) != x for x in given if isinstance(x, int | float))
