"""A network's numerics say where it may compute with less than float32."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from autotune.graph.network import Call
from autotune.ops import arguments
from autotune.ops.precision import PRECISIONS

WEIGHTS = ("int8", "int4")


@dataclass(frozen=True)
class Numerics:
    """The default permits nothing."""

    precision: str | None = None
    weights: str | None = None
    # This gives single layers, by `layer_name`, one of `PRECISIONS` or of `WEIGHTS`.
    layers: Mapping[str, str] = field(default_factory=dict)

    @staticmethod
    def of(precision: Any = None, weights: Any = None) -> "Numerics":
        """Check a caller's keywords."""
        if precision is not None:
            arguments.one_of("precision", precision, PRECISIONS)
        if weights is not None:
            arguments.one_of("weights", weights, WEIGHTS)
        return Numerics(precision, weights)

    @property
    def flags(self) -> list[str]:
        """Return the words that ask a command for the same."""
        given = {"--precision": self.precision, "--weights": self.weights}
        return [word for flag, value in given.items() if value for word in (flag, value)]

    def precision_of(self, call: Call) -> str | None:
        own = self.layers.get(layer_name(call))
        return own if own in PRECISIONS else self.precision

    def weights_of(self, call: Call) -> str | None:
        own = self.layers.get(layer_name(call))
        return own if own in WEIGHTS else self.weights


FLOAT32 = Numerics()


def layer_name(call: Call) -> str:
    """A layer is known by its first node, which is the same at every size of the model."""
    return call.nodes[0]
