"""A network's numerics say where it may compute with less than float32."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

from autotune.errors import Error
from autotune.graph.network import Call
from autotune.graph.samples import NEEDS_REAL, labelled
from autotune.ops import arguments
from autotune.ops.precision import PRECISIONS, known_precision
from autotune.runtime.choice import Choice

WEIGHTS = ("int8", "int4")


@dataclass(frozen=True)
class Numerics:
    """The default permits nothing."""

    precision: str | None = None
    weights: str | None = None
    # This gives single layers, by `layer_name`, one of `PRECISIONS` or of `WEIGHTS`.
    layers: Mapping[str, str] = field(default_factory=dict)
    # `tolerance.resolved` turns these two into `layers` and a `choice`.
    tolerance: float | None = None
    samples: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    sample_paths: tuple[Path, ...] = field(default=(), repr=False)
    choice: Choice | None = field(default=None, repr=False)

    @staticmethod
    def of(
        precision: Any = None, weights: Any = None, tolerance: Any = None, samples: Any = None
    ) -> "Numerics":
        """Check a caller's keywords."""
        if precision is not None:
            known_precision(precision)
        if weights is not None:
            arguments.one_of("weights", weights, WEIGHTS)
        if tolerance is None:
            if samples is not None:
                raise Error("samples goes with a tolerance")
            return Numerics(precision, weights)
        if not isinstance(tolerance, Real) or not 0 < float(tolerance) < 1:
            raise Error(f"a tolerance is a number between 0 and 1, such as 1e-2, not {tolerance!r}")
        if weights or precision not in (None, "exact"):
            raise Error("a tolerance chooses the precision and the weights itself; leave those out")
        if samples is None:
            raise Error(f'{NEEDS_REAL}: give samples=[{{"x": x}}, ...]')
        return Numerics(precision, tolerance=float(tolerance), samples=labelled(samples))

    @property
    def is_lowered(self) -> bool:
        return bool(self.weights or self.tolerance or self.precision not in (None, "exact"))

    @property
    def flags(self) -> list[str]:
        """Return the words that ask a command for the same."""
        given = {"--precision": self.precision, "--weights": self.weights}
        pairs = [(flag, value) for flag, value in given.items() if value]
        if self.tolerance:
            pairs.append(("--tolerance", repr(self.tolerance)))
            pairs += [("--samples", str(each)) for each in self.sample_paths or ["FOLDER"]]
        return [word for pair in pairs for word in pair]

    def precision_of(self, call: Call) -> str | None:
        own = self.layers.get(layer_name(call))
        return own if own in PRECISIONS else self.precision

    def weights_of(self, call: Call) -> str | None:
        own = self.layers.get(layer_name(call))
        return own if own in WEIGHTS else self.weights


FLOAT32 = Numerics()


def layer_name(call: Call) -> str:
    """A layer is known by its first node, which is the same at every size of the model.

    A step that only turns sizes into a tensor has no node, and so no name.
    """
    return next(iter(call.nodes), "")
