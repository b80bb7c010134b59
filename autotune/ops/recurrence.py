"""This module describes the loop over time of an LSTM, a GRU or a plain RNN."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from autotune.errors import Error
from autotune.ops import arguments
from autotune.ops.epilogue import is_number
from autotune.ops.functions import Operation, evaluate
from autotune.ops.workload import Workload
from autotune.tensor import Array, Shape, Tensor


class Cell(NamedTuple):
    gates: int
    states: tuple[str, ...]
    activations: tuple[str, ...]  # the usual ones


# The gates are in ONNX's order: an LSTM's input, output, forget and candidate, and a GRU's update,
# reset and candidate. A coupled LSTM forgets as much as it takes in. A linear GRU resets the
# product of its state, as PyTorch's does, and the other resets the state before it is multiplied.
CELLS = {
    "rnn": Cell(1, ("hidden",), ("tanh",)),
    **dict.fromkeys(["gru", "linear_gru"], Cell(3, ("hidden",), ("sigmoid", "tanh"))),
    **dict.fromkeys(
        ["lstm", "coupled_lstm"], Cell(4, ("hidden", "memory"), ("sigmoid", "tanh", "tanh"))
    ),
}
DIRECTIONS = ("forward", "reverse", "bidirectional")
# Each activation is a chain of functions of "x". The results so far are "v0", "v1" and so on.
_CHAINS: dict[str, list[tuple[Any, ...]]] = {
    **{name: [(name, "x")] for name in ("sigmoid", "tanh", "relu")},
    "leakyrelu": [("leaky_relu", "x", "alpha")],
    "hardsigmoid": [("hardsigmoid", "x", "alpha", "beta")],
    "affine": [("mul", "x", "alpha"), ("add", "v0", "beta")],
    "scaledtanh": [("mul", "x", "beta"), ("tanh", "v0"), ("mul", "v1", "alpha")],
    "softsign": [("abs", "x"), ("add", "v0", 1.0), ("div", "x", "v1")],
    "softplus": [
        *[("abs", "x"), ("neg", "v0"), ("exp", "v1"), ("log1p", "v2")],
        *[("relu", "x"), ("add", "v3", "v4")],
    ],
    "elu": [
        *[("min", "x", 0.0), ("expm1", "v0"), ("mul", "v1", "alpha")],
        *[("relu", "x"), ("add", "v2", "v3")],
    ],
}
# These are the parameters that each activation takes.
PARAMETERS = {
    name: [each for each in ("alpha", "beta") if any(each in link for link in chain)]
    for name, chain in _CHAINS.items()
}


class Activation(NamedTuple):
    name: str
    alpha: float = 0.0
    beta: float = 0.0

    @property
    def steps(self) -> list[Operation]:
        numbers = {"alpha": self.alpha, "beta": self.beta}
        return [
            Operation(function, tuple(numbers.get(each, each) for each in operands))
            for function, *operands in _CHAINS[self.name]
        ]


@dataclass(frozen=True, repr=False)
class Recurrence(Workload):
    """`sizes` is (steps, batch, size). `data` is the input's share of the gates, with their biases.

    The output has the hidden state after each step, and then each final state. With `has_lengths`,
    a sequence's outputs are zero from its length on, and so are the final states of an empty one.
    """

    op = "recurrence"

    cell: str
    sizes: Shape
    direction: str = "forward"
    activations: tuple[Activation, ...] = ()  # if they are not the usual ones
    clip: float | None = None  # It bounds each gate before its activation.
    has_peepholes: bool = False
    has_lengths: bool = False

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    @property
    def gates(self) -> int:
        return CELLS[self.cell].gates

    @property
    def states(self) -> tuple[str, ...]:
        return CELLS[self.cell].states

    @property
    def chains(self) -> list[list[Operation]]:
        """Return the steps of each activation, which start from "x"."""
        return [e.steps for e in self.activations or map(Activation, CELLS[self.cell].activations)]

    @property
    def inputs(self) -> dict[str, Tensor]:
        (steps, batch, size), directions = self.sizes, self.directions
        shapes: dict[str, Shape] = {
            "data": (steps, batch, directions, self.gates, size),
            "weight": (directions, self.gates, size, size),
            **dict.fromkeys(self.states, (directions, batch, size)),
        }
        if self.cell == "linear_gru":
            shapes["bias"] = (directions, size)  # The reset gate scales it with the product.
        if self.has_peepholes:
            shapes["peepholes"] = (directions, 3, size)
        lengths = {"lengths": Tensor((batch,), "int64")} if self.has_lengths else {}
        return {name: Tensor(shape, "float32") for name, shape in shapes.items()} | lengths

    @property
    def output(self) -> Tensor:
        steps, batch, size = self.sizes
        return Tensor((steps + len(self.states), batch, self.directions, size), "float32")

    @property
    def flops(self) -> int:
        return 2 * self.inputs["data"].size * self.sizes[2]

    def canonical(self) -> Self:
        return replace(self, activations=(), clip=None, has_peepholes=False, has_lengths=False)

    def make_inputs(self, random: np.random.Generator) -> list[Array]:
        """A weight of this scale keeps rounding errors from growing with each step."""
        (steps, batch, size), arrays = self.sizes, super().make_inputs(random)
        arrays[1] *= 0.5 * size**-0.5
        if self.has_lengths:
            arrays[-1] = random.integers(0, steps + 1, batch)
        return arrays

    def reference(self, *arrays: Array) -> Array:
        given = {n: each.astype(np.float64) for n, each in zip(self.inputs, arrays, strict=True)}
        steps, batch, _ = self.sizes
        data, lengths = given.pop("data"), given.pop("lengths", np.full(batch, steps))[:, None]
        result = np.zeros(self.output.shape)
        for way in range(self.directions):
            own = {name: each[way] for name, each in given.items()}
            is_backward = way == 1 or self.direction == "reverse"
            for time in range(steps)[:: -1 if is_backward else 1]:
                advanced = self._advanced(data[time, :, way].swapaxes(0, 1), own)
                for name, state in zip(self.states, advanced, strict=True):
                    own[name] = np.where(time < lengths, state, own[name])
                result[time, :, way] = np.where(time < lengths, own["hidden"], 0)
            result[steps:, :, way] = [np.where(lengths > 0, own[name], 0) for name in self.states]
        return result

    def _advanced(self, fed: Array, own: dict[str, Array]) -> list[Array]:
        """Return the next states of one direction. `fed` is (gates, batch, size)."""
        hidden, weight, chains = own["hidden"], own["weight"].swapaxes(1, 2), self.chains
        sums = hidden @ weight

        def gate(number: int, x: Array) -> Array:
            bounded = x if self.clip is None else np.clip(x, -self.clip, self.clip)
            return evaluate(chains[number], {"x": bounded})

        if self.cell == "rnn":
            return [gate(0, fed[0] + sums[0])]
        if self.cell.endswith("gru"):
            update, reset = gate(0, fed[:2] + sums[:2])
            is_linear = self.cell == "linear_gru"
            recalled = reset * (sums[2] + own["bias"]) if is_linear else reset * hidden @ weight[2]
            return [(1 - update) * gate(1, fed[2] + recalled) + update * hidden]

        def peeping(number: int, memory: Array) -> Array:
            seen = own["peepholes"][number] * memory if self.has_peepholes else 0
            return gate(0, fed[number] + sums[number] + seen)

        entry = peeping(0, own["memory"])
        forget = 1 - entry if self.cell == "coupled_lstm" else peeping(2, own["memory"])
        memory = forget * own["memory"] + entry * gate(1, fed[3] + sums[3])
        return [peeping(1, memory) * evaluate(chains[2], {"x": memory}), memory]


def recurrence(
    cell: str,
    sizes: Sequence[int],
    *,
    direction: str = "forward",
    activations: Sequence[Sequence[Any]] = (),
    clip: float | None = None,
    has_peepholes: bool = False,
    has_lengths: bool = False,
) -> Recurrence:
    usual = tuple(map(Activation, CELLS[arguments.one_of("cell", cell, CELLS)].activations))
    given = tuple(_activation(*each) for each in activations) or usual
    if len(given) != len(usual):
        raise Error(f"this cell takes {len(usual)} activations, not {len(given)}")
    if clip is not None and not (is_number(clip) and clip > 0):
        raise Error(f"clip takes a positive number, not {clip!r}")
    if arguments.flag("has_peepholes", has_peepholes) and not cell.endswith("lstm"):
        raise Error("only an LSTM has peepholes")
    return Recurrence(
        cell,
        arguments.shape("sizes", sizes, "steps, batch, size"),
        arguments.one_of("direction", direction, DIRECTIONS),
        () if given == usual else given,
        None if clip is None else float(clip),
        bool(has_peepholes),
        arguments.flag("has_lengths", has_lengths),
    )


def _activation(name: str, alpha: float = 0.0, beta: float = 0.0) -> Activation:
    if not is_number(alpha) or not is_number(beta):
        raise Error(f"an activation takes finite numbers, not {alpha!r} and {beta!r}")
    return Activation(arguments.one_of("activation", name, _CHAINS), float(alpha), float(beta))
