"""Each of ONNX Runtime's own nodes has a function here, which writes it as standard nodes.

The function's parameters are the node's inputs, and after the `*` its attributes. A node is refused
if it has any other, or one that does not fit its annotation, so nothing is ever ignored. It returns
a value of its own making for each output, or None for one that it does not compute.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, get_args, get_origin

import numpy as np
import onnx_ir as ir

from autotune.errors import Error
from autotune.extent import is_symbolic
from autotune.graph.inference import infer
from autotune.graph.node import Node, tensor_of
from autotune.graph.nodes import registering
from autotune.graph.reading import constant_value
from autotune.tensor import Array, Shape

_OPSET = 23  # of the new nodes, whatever the file's is

EXPANSIONS: dict[str, Callable[..., ir.Value | Sequence[ir.Value | None]]] = {}
expands = partial(registering, EXPANSIONS)


class Expansion:
    """`g.Add(x, y)` puts a standard node in the graph, and returns its result with its shape.

    An operand may also be an array, a NumPy float, or sizes, which become a tensor of int64.
    """

    def __init__(self, given: ir.Node, graph: ir.Graph) -> None:
        self.node, self.added = Node(given), list[ir.Node]()
        self._given, self._graph, self._count = given, graph, 0

    def __getattr__(self, kind: str) -> Callable[..., ir.Value]:
        return lambda *operands, **attributes: self.add(kind, *operands, **attributes)[0]

    __getitem__ = __getattr__

    def add(
        self, kind: str, *operands: Any, outputs: int = 1, opset: int = _OPSET, **attributes: Any
    ) -> Sequence[ir.Value]:
        """Attributes that are None are left out."""
        inputs = [None if each is None else self._operand(each) for each in operands]
        given = {name: each for name, each in attributes.items() if each is not None}
        results = [self._named(ir.Value()) for _ in range(outputs)]
        node = ir.node(kind, inputs, given, outputs=results, version=opset, name=self.node.name)
        self._graph.insert_after([self._given, *self.added][-1], node)
        self.added.append(node)
        infer(node)
        return results

    def reshape(self, x: ir.Value, *shape: int) -> ir.Value:
        return self.Reshape(x, shape, allowzero=1)

    def cast(self, x: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        return x if x.dtype == dtype else self.Cast(x, to=dtype)

    def _operand(self, given: Any) -> ir.Value:
        if isinstance(given, ir.Value):
            return given
        if isinstance(given, np.ndarray | np.floating):
            return self._named(constant_value(np.asarray(given)))
        if not is_symbolic(given):
            return self._named(constant_value(np.array(given, np.int64)))
        sizes = np.array(given, object)
        value = ir.Value(shape=ir.Shape(sizes.shape), type=ir.TensorType(ir.DataType.INT64))
        value.meta["extents"] = sizes
        return self._named(value)

    def _named(self, value: ir.Value) -> ir.Value:
        self._count += 1
        value.name = f"{next(v.name for v in self.node.outputs if v.name)} part {self._count}"
        value.meta["is_inner"] = True
        return value


def shape_of(value: ir.Value, *ranks: int) -> Shape:
    """If `ranks` are given, the value must have one of them."""
    tensor = tensor_of(value)
    if not tensor or (ranks and len(tensor.shape) not in ranks):
        raise Error(f"its input {value.name!r} needs {' or '.join(map(str, ranks))} dimensions")
    return tensor.shape


def like(values: Any, other: ir.Value) -> Array:
    """Return a constant of the other's dtype."""
    assert other.dtype is not None
    with np.errstate(over="ignore"):
        return np.array(values, other.dtype.numpy())


def expand(given: ir.Node, graph: ir.Graph) -> bool:
    """Put standard nodes after the node, which its readers then read. Return whether it did."""
    function = EXPANSIONS[Node(given).kind]
    if not all(tensor_of(value) for value in given.inputs if value is not None):
        return False
    if not any(value.name for value in given.outputs):
        raise Error("it has no output")
    g = Expansion(given, graph)
    try:
        inputs, attributes = _arguments(given, function)
        made = function(g, *inputs, **attributes)
        results = dict(enumerate([made] if isinstance(made, ir.Value) else made))
        pairs = []
        for position, output in enumerate(given.outputs):
            if output.uses() or output.is_graph_output():
                if (result := results.get(position)) is None:
                    raise Error(f"its output {output.name!r} cannot be computed")
                pairs.append((output, result))
    except Error:
        graph.remove(g.added, safe=True)
        raise
    for output, result in pairs:
        result.name = output.name
        del result.meta["is_inner"]
        ir.convenience.replace_all_uses_with(output, result, True)
    return True


def _arguments(node: ir.Node, function: Callable[..., Any]) -> tuple[list[Any], dict[str, Any]]:
    _, *parameters = inspect.signature(function).parameters.values()
    named = {each.name: each for each in parameters if each.kind == each.KEYWORD_ONLY}
    placed = [each for each in parameters if each.name not in named]
    inputs = list(node.inputs)
    if placed[-1].kind == inspect.Parameter.VAR_POSITIONAL:
        placed[-1:] = placed[-1:] * (len(inputs) - len(placed) + 1)
    if extra := [value for value in inputs[len(placed) :] if value is not None]:
        raise Error(f"its input {extra[0].name!r} is not supported")
    inputs = (inputs + [None] * len(placed))[: len(placed)]
    for value, parameter in zip(inputs, placed, strict=True):
        if not _fits(value, parameter.annotation):
            raise Error(f"it lacks the input {parameter.name}")
    attributes = {name: Node(node).attribute(name) for name in node.attributes}
    for name, value in attributes.items():
        if name not in named or not _fits(value, named[name].annotation):
            raise Error(f"its attribute {name}={value!r} is not supported")
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in attributes:
            raise Error(f"it lacks the attribute {name}")
    return inputs, attributes


def _fits(value: Any, annotation: Any) -> bool:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return value in parts
    if origin is list:
        return isinstance(value, list) and all(_fits(each, *parts) for each in value)
    return any(_fits(value, each) for each in parts) if parts else isinstance(value, annotation)


for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
