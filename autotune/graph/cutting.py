"""This module cuts smaller models out of an ONNX graph."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import onnx_ir as ir

from autotune.errors import Error
from autotune.graph.node import inputs_of, subgraphs
from autotune.graph.reading import constant_value, one_line
from autotune.graph.rewrites.constants import inline_branch
from autotune.tensor import Array

_IR_VERSION = 10  # ONNX Runtime refuses a number newer than its own, whatever the file holds.


def ancestors(
    wanted: Sequence[ir.Value], crossed: Collection[ir.Node]
) -> tuple[set[ir.Node], list[ir.Value]]:
    """Return those of the `crossed` nodes that compute the values, and what they read besides."""
    nodes, read, seen, pending = set[ir.Node](), [], set(wanted), list(dict.fromkeys(wanted))
    while pending:
        value = pending.pop()
        node = value.producer()
        if value.const_value is not None or node is None or node not in crossed:
            read.append(value)
        elif node not in nodes:
            nodes.add(node)
            pending += (new := [each for each in inputs_of(node) if each not in seen])
            seen.update(new)
    return nodes, read


def copied(
    nodes: Sequence[ir.Node], read: Sequence[ir.Value], wanted: Sequence[ir.Value], graph: ir.Graph
) -> ir.Graph:
    """Return a graph of these nodes alone. It shares the weights, and states no computed shape."""
    view = ir.GraphView(
        [each for each in read if each.const_value is None],
        wanted,
        nodes=nodes,
        initializers=[each for each in read if each.const_value is not None],
        opset_imports=graph.opset_imports,
        name="part",
    )
    with _reporting_damage():
        copy = view.clone()
    for value in (*copy.inputs, *(each for node in copy for each in node.outputs)):
        value.shape = None
    return copy


def between(graph: ir.Graph, inputs: Mapping[str, str], outputs: Sequence[str]) -> ir.Graph:
    """Return the graph that computes `outputs` from `inputs`, which are as a `Part` has them."""
    named = values_of(graph)
    given, wanted = [named[name] for name in inputs], [named[name] for name in outputs]
    nodes, read = ancestors(wanted, set(graph) - {each.producer() for each in given})
    weights = [each for each in read if each.const_value is not None]
    copy = copied([node for node in graph if node in nodes], [*given, *weights], wanted, graph)
    for value, text in zip(copy.inputs, inputs.values(), strict=True):
        kind = onnx.TypeProto.FromString(bytes.fromhex(text))
        value.type = ir.serde.deserialize_type_proto_for_type(kind)
        value.shape = ir.serde.deserialize_type_proto_for_shape(kind)
    return copy


def values_of(graph: ir.Graph) -> dict[str, ir.Value]:
    """A switch is both an input and a constant, and its name stands for the constant."""
    read = [value for node in graph for value in (*inputs_of(node), *node.outputs)]
    return {value.name: value for value in (*graph.inputs, *graph.outputs, *read) if value.name}


def settle(node: ir.Node, known: Array) -> None:
    """Make a Shape node a constant, or put the branch that an If takes in its place."""
    graph = node.graph
    assert graph is not None
    if node.op_type != "If":
        [result], fixed = node.outputs, constant_value(known)
        result.const_value, result.type, result.shape = fixed.const_value, fixed.type, fixed.shape
        return
    # A branch may give a value the name that another branch, or the graph itself, gives another.
    inner = {each for body in subgraphs(node) for each in body.all_nodes()}
    taken = {v.name for other in graph.all_nodes() if other not in inner for v in other.outputs}
    taken |= values_of(graph).keys()
    for body in subgraphs(node):
        for value in (*body.initializers.values(), *(v for each in body for v in each.outputs)):
            while value.name and value.name in taken:
                value.name = f"{value.name} in its branch"
    node.replace_input_with(0, constant_value(known))
    inline_branch(node, graph)
    graph.remove(node)


def serialized(graph: ir.Graph) -> bytes:
    with _reporting_damage():
        proto = ir.to_proto(ir.Model(graph, ir_version=_IR_VERSION))
    return bytes(proto.SerializeToString())


@contextmanager
def _reporting_damage() -> Iterator[None]:
    """onnx_ir wraps the cause in an error for each level of the graph."""
    try:
        yield
    except RuntimeError as error:
        cause: Any = error
        while cause.__cause__:
            cause = cause.__cause__
        raise Error(f"the model is damaged: {one_line(cause)[:200]}") from None
