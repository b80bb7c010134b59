"""This module schedules a model for each value of its switches, without compiling anything."""

from typing import NamedTuple

from autotune.errors import Error, Unsupported
from autotune.extent import NeedsSize, Sizes, at, is_symbolic
from autotune.graph.compiler import Compiler, Shapes, Switches, typical_sizes
from autotune.graph.tolerance import resolved
from autotune.runtime.schedule import Schedule, Weights
from autotune.runtime.signature import Signature, by_shape, sizes_matching, spelled


class Branches(NamedTuple):
    signature: Signature  # Its shapes have the sizes that were given, and symbols for the others.
    # The switches count through these in binary. Fixed sizes may rule one out, with an error.
    outcomes: list[Schedule | Error]
    weights: Weights

    @property
    def schedules(self) -> list[Schedule]:
        return [each for each in self.outcomes if isinstance(each, Schedule)]

    @property
    def example(self) -> dict[str, int]:
        """Return a size for each symbol, at which all the schedules run or else the first does."""
        schedules, sizes = self.schedules, self.signature.sizes
        found = [sizes(at({n: v.shape for n, v in s.inputs.items()}, s.example)) for s in schedules]
        return next((n for n in found if all(self._matched(s, n) for s in schedules)), found[0])

    def sizes_of(self, schedule: Schedule) -> Sizes:
        """Return `example` in a schedule's own symbols, or else the schedule's own example."""
        return self._matched(schedule, self.example) or schedule.example

    def _matched(self, schedule: Schedule, sizes: Sizes) -> Sizes | None:
        given = {name: at(shape or (), sizes) for name, shape in self.signature.shapes.items()}
        own = sizes_matching(by_shape(schedule.inputs), given)
        return None if own is None or schedule.unmet_condition(own) else own


def branches_of(compiler: Compiler, given: Shapes) -> Branches:
    """The dimensions that `given` leaves open stay symbolic."""
    signature = compiler.signature._replace(shapes=compiler.signature.specialised(given))
    flags = (f"--input-shape {n}={spelled(signature.shapes[n])}" for n in signature.dynamic_inputs)
    advice = f"Give its sizes as numbers: {' '.join(flags)}"
    shapes = {name: shape for name, shape in signature.shapes.items() if shape is not None}
    if unranked := signature.shapes.keys() - shapes.keys():
        raise Error(f"the rank of the input {min(unranked)!r} is not declared. {advice}")
    compiler.numerics = resolved(compiler, given)
    is_open, outcomes, weights = is_symbolic(shapes), list[Schedule | Error](), Weights()
    for switches in signature.switch_values:
        try:
            schedule, arrays = compiler.schedule(shapes if is_open else given, switches)
        except NeedsSize as error:
            _require_kernels(compiler, at(shapes, typical_sizes(shapes)), switches)
            reason = f"{compiler.source.label} must be compiled for one size, because of {error}"
            raise Error(f"{reason}. {advice}") from None
        except Error as error:
            if is_open or not compiler.signature.dynamic_inputs:
                raise
            outcomes.append(error)
        else:
            outcomes.append(schedule)
            weights = arrays | weights
    if all(isinstance(each, Error) for each in outcomes) and isinstance(outcomes[0], Error):
        raise outcomes[0]
    return Branches(signature, outcomes, weights)


def _require_kernels(compiler: Compiler, shapes: Shapes, switches: Switches) -> None:
    """A node that has no kernel at all also stops a symbolic model, but sizes would not help."""
    try:
        compiler.unfinished(shapes, switches)
    except Unsupported:
        raise
    except Error:
        return
