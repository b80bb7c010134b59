"""An LSTM, GRU or RNN is one GEMM over the inputs of all time steps, and then a `recurrence`."""

import numpy as np

from autotune.errors import Error
from autotune.extent import NeedsSize, is_symbolic
from autotune.graph.builder import Builder
from autotune.graph.node import Node
from autotune.graph.nodes import lowers
from autotune.graph.nodes.elementwise import cast
from autotune.graph.nodes.products import product
from autotune.ops.recurrence import CELLS, PARAMETERS, Activation, Recurrence, recurrence
from autotune.view import View, same_size

_DEFAULTS = {
    "leakyrelu": {"alpha": 0.01},
    "hardsigmoid": {"alpha": 0.2, "beta": 0.5},
    "elu": {"alpha": 1.0},
}


@lowers("LSTM", "GRU", "RNN")
def _recurrent(
    b: Builder, node: Node, x: View, weight: View, recurrent: View, *others: View
) -> list[View]:
    bias, lengths, hidden, memory, peepholes = (*others, *[None] * 5)[:5]
    workload = _workload(node, has_lengths=bool(lengths and not _are_full(b, node, lengths)))
    steps = workload.sizes[0]
    if is_batch_first := node.attribute("layout"):
        x = x.permuted((1, 0, 2))
        hidden, memory = (each and each.permuted((1, 0, 2)) for each in (hidden, memory))
    fed = cast(
        b, product(b, x, b.reshape(weight, (weight.size // x.shape[2], x.shape[2]))), "float32"
    )
    given = {"weight": recurrent, "hidden": hidden, "memory": memory, "peepholes": peepholes}
    if bias:
        outer, given["bias"] = _biases(b, workload, cast(b, bias, "float32"))
        fed = b.apply("add", fed, outer)
    if lengths and workload.has_lengths:
        given["lengths"] = _checked_lengths(b, lengths, steps)
    given["data"], zero = fed, b.constant(np.zeros((), np.float32))
    inputs = [
        cast(b, given.get(name) or zero.expanded(shape), dtype)
        for name, (shape, dtype) in workload.inputs.items()
    ]
    result = cast(b, b.call(workload, *inputs), x.dtype)
    sequence = result.narrowed(0, 0, steps).permuted(
        (1, 0, 2, 3) if is_batch_first else (0, 2, 1, 3)
    )
    finals = (result.narrowed(0, steps + n, 1) for n in range(len(workload.states)))
    states = [b.reshape(each, result.shape[1:]) for each in finals]
    return [sequence, *(each if is_batch_first else each.permuted((1, 0, 2)) for each in states)]


def _workload(node: Node, *, has_lengths: bool) -> Recurrence:
    data, recurrent, cell = node.tensor(0).shape, node.tensor(2).shape, node.kind.lower()
    if len(data) != 3 or len(recurrent) != 3:
        raise Error("its input and its weights need 3 dimensions")
    if is_symbolic(recurrent):
        raise NeedsSize("the size of its state shapes its kernel")
    direction, is_batch_first = node.attribute("direction", "forward"), node.attribute("layout")
    directions, size = 1 + (direction == "bidirectional"), recurrent[2]
    (steps, batch), gates = data[1::-1] if is_batch_first else data[:2], CELLS[cell].gates * size
    for position, axis in (4, 0), (5, 0 if is_batch_first else 1), (6, 0 if is_batch_first else 1):
        if node.input(position) and is_symbolic(shape := node.tensor(position).shape):
            same_size(batch, *shape[axis : axis + 1])  # Two names for the batch become one.
    state = (batch, directions, size) if is_batch_first else (directions, batch, size)
    weights = (directions, gates, data[2]), (directions, gates, size), (directions, 2 * gates)
    for position, shape in enumerate((*weights, (batch,), state, state, (directions, 3 * size)), 1):
        node.require_shape(position, shape)
    prefix = "linear_" if node.attribute("linear_before_reset") else ""
    return recurrence(
        ("coupled_" if node.attribute("input_forget") else prefix) + cell,
        (steps, batch, size),
        direction=direction,
        activations=_activations(node, directions),
        clip=node.attribute("clip"),
        has_peepholes=node.input(7) is not None,
        has_lengths=has_lengths,
    )


def _activations(node: Node, directions: int) -> list[Activation]:
    """Each activation that takes an alpha or a beta takes the next of the node's."""
    numbers = {each: iter(node.attribute(f"activation_{each}", [])) for each in ("alpha", "beta")}
    activations = []
    for name in map(str.lower, node.attribute("activations", [])):
        # ONNX Runtime gives an RNN's numbers out by direction, and ONNX in the order of their use.
        if name not in PARAMETERS or (node.kind == "RNN" and PARAMETERS[name]):
            raise Error(f"it has the activation {name!r}")
        defaults = _DEFAULTS.get(name, {})
        taken = {each: next(numbers[each], defaults.get(each, 0.0)) for each in PARAMETERS[name]}
        activations.append(Activation(name, **taken))
    first = activations[: len(CELLS[node.kind.lower()].activations)]
    # An RNN's default names two, even for one direction.
    if activations != first * directions and (node.kind != "RNN" or activations != first * 2):
        raise Error("it needs the same activations for each direction")
    return first


def _biases(b: Builder, workload: Recurrence, bias: View) -> tuple[View, View]:
    """Return the bias of the GEMM, and the recurrent bias of the last gate.

    The first includes the second, unless that is a linear GRU's, which its reset gate scales.
    """
    size, width = workload.sizes[2], workload.gates * workload.sizes[2]
    outer, inner = bias.narrowed(1, 0, width), bias.narrowed(1, width, width)
    is_added = np.arange(width) < (width - size if workload.cell == "linear_gru" else width)
    added = b.apply("add", outer, b.apply("where", b.constant(is_added), inner, 0))
    return b.reshape(added, (added.size,)), inner.narrowed(1, width - size, size)


def _are_full(b: Builder, node: Node, lengths: View) -> bool:
    steps, known = node.tensor(0).shape[node.attribute("layout", 0)], b.known(lengths)
    return known is not None and set(known.ravel().tolist()) == {steps}


def _checked_lengths(b: Builder, lengths: View, steps: int) -> View:
    """A gather from the lengths that are allowed reports any other, as ONNX Runtime does."""
    wide = cast(b, lengths, "int64")
    places = b.apply("where", b.apply("less", wide, 0, dtype="bool"), steps + 1, wide)
    return b.take(b.arange(steps + 1), 0, b.reshape(places, (places.size, 1)))
