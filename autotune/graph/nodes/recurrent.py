"""LSTM and GRU are unrolled in time. One GEMM multiplies the inputs of all time steps."""

from collections.abc import Callable, Sequence

import numpy as np

from autotune.errors import Error
from autotune.graph.builder import Builder
from autotune.graph.node import Node
from autotune.graph.nodes import lowers
from autotune.graph.nodes.products import product
from autotune.view import View

# A cell computes the next states from the input's share of the gates, the weight and its bias.
Cell = Callable[[Builder, Node, View, View, View, list[View]], list[View]]


def _lstm(
    b: Builder, node: Node, fed: View, weight: View, bias: View, states: list[View]
) -> list[View]:
    gates = b.apply("add", b.apply("add", product(b, states[0], weight), bias), fed)
    *others, candidate = _parts(gates, 4)
    entry, output, forget = (b.apply("sigmoid", gate) for gate in others)
    added = b.apply("mul", entry, b.apply("tanh", candidate))
    cell = b.apply("add", b.apply("mul", forget, states[1]), added)
    return [b.apply("mul", output, b.apply("tanh", cell)), cell]


def _gru(
    b: Builder, node: Node, fed: View, weight: View, bias: View, states: list[View]
) -> list[View]:
    [hidden], given = states, _parts(fed, 3)
    *held, recalled = _parts(b.apply("add", product(b, hidden, weight), bias), 3)
    update, reset = (b.apply("sigmoid", b.apply("add", given[n], held[n])) for n in (0, 1))
    if node.attribute("linear_before_reset"):
        recalled = b.apply("mul", reset, recalled)
    else:
        recalled = product(b, b.apply("mul", reset, hidden), _parts(weight, 3, axis=0)[2])
        recalled = b.apply("add", recalled, _parts(bias, 3)[2])
    candidate = b.apply("tanh", b.apply("add", given[2], recalled))
    # With a difference of the two, a small state would be lost even while the gate keeps it.
    added = b.apply("mul", b.apply("sub", 1, update), candidate)
    return [b.apply("add", added, b.apply("mul", update, hidden))]


# Each kind has its cell, its default activations and its number of states.
_CELLS: dict[str, tuple[Cell, list[str], int]] = {
    "LSTM": (_lstm, ["Sigmoid", "Tanh", "Tanh"], 2),
    "GRU": (_gru, ["Sigmoid", "Tanh"], 1),
}


@lowers(*_CELLS)
def _recurrent(
    b: Builder, node: Node, x: View, weight: View, recurrent: View, *others: View
) -> list[View]:
    cell, activations, count = _CELLS[node.kind]
    bias, _, *given, peepholes = (*others, *[None] * 5)[:5]
    directions, gates, size = _checked_sizes(node)
    if is_batch_first := node.attribute("layout"):
        x, given = x.permuted((1, 0, 2)), [each and each.permuted((1, 0, 2)) for each in given]
    length, batch, _ = x.shape
    if node.attribute("activations") not in (None, activations * directions):
        raise Error("it has activations of its own")
    if peepholes or node.attribute("clip") or node.attribute("input_forget"):
        raise Error("it has peepholes, a clip or coupled gates")
    if set(node.numbers(4)) - {length}:
        raise Error("its sequences are not all of the full length")
    zero = b.constant(np.zeros((), x.dtype))
    bias = bias or zero.expanded((directions, 2 * gates))
    initial = [each or zero.expanded((directions, batch, size)) for each in given[:count]]
    sequences, finals = [], []
    for n in range(directions):
        w, r, biases, *states = (_nth(b, each, n) for each in (weight, recurrent, bias, *initial))
        input_bias, recurrent_bias = (_whole(b, half) for half in _parts(biases, 2))
        fed, r = b.apply("add", product(b, x, w), input_bias), b.dense(r)
        is_backward, hidden = n == 1 or node.attribute("direction") == "reverse", {}
        for time in reversed(range(length)) if is_backward else range(length):
            # A slice's offset is compiled in, whereas one kernel takes any index.
            now = b.take(fed, 0, b.constant(np.array([[time]], np.int64)))
            states = cell(b, node, b.reshape(now, (batch, gates)), r, recurrent_bias, states)
            hidden[time] = states[0]
        sequences.append(_stacked(b, [hidden[time] for time in range(length)]))
        finals.append(states)
    sequence = _stacked(b, sequences).permuted((2, 1, 0, 3) if is_batch_first else (1, 0, 2, 3))
    last = [_stacked(b, each) for each in zip(*finals, strict=True)]
    return [sequence, *(each.permuted((1, 0, 2)) if is_batch_first else each for each in last)]


def _checked_sizes(node: Node) -> tuple[int, int, int]:
    """Return the number of directions, of gates' values and of hidden values."""
    data, recurrent = node.tensor(0).shape, node.tensor(2).shape
    if len(data) != 3 or len(recurrent) != 3:
        raise Error("its input and its weights need 3 dimensions")
    directions, size = 1 + (node.attribute("direction") == "bidirectional"), recurrent[2]
    gates = size * (4 if node.kind == "LSTM" else 3)
    state = (data[0], directions, size) if node.attribute("layout") else (directions, data[1], size)
    weights = (directions, gates, data[2]), (directions, gates, size), (directions, 2 * gates)
    for position, shape in (*enumerate(weights, start=1), (5, state), (6, state)):
        node.require_shape(position, shape)
    return directions, gates, size


def _parts(view: View, count: int, axis: int = -1) -> list[View]:
    size = view.shape[axis] // count
    return [view.sliced(axis, range(n * size, (n + 1) * size)) for n in range(count)]


def _nth(b: Builder, view: View, n: int) -> View:
    return b.reshape(view.sliced(0, range(n, n + 1)), view.shape[1:])


def _whole(b: Builder, view: View) -> View:
    """Copy a constant into a buffer of its own, as an epilogue needs it."""
    return view if (array := b.known(view)) is None else b.constant(array)


def _stacked(b: Builder, views: Sequence[View]) -> View:
    return b.concat([b.reshape(view, (1, *view.shape)) for view in views], 0)
