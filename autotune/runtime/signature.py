"""This module reads the sizes of a model's symbols off the shapes of its inputs."""

from collections.abc import Collection, Mapping
from itertools import product
from typing import NamedTuple

from autotune.errors import Error, unknown
from autotune.extent import Extent, Sizes, as_multiple, at, evaluator, is_symbolic, symbols_in
from autotune.runtime.arrays import shape_hint
from autotune.tensor import Shape
from autotune.view import View

LARGEST_SIZE = 2**31 - 1


class Signature(NamedTuple):
    """A model's inputs as its file declares them. Each size is a number or a lone symbol."""

    shapes: dict[str, Shape | None]  # It is None where not even the rank is declared.
    dtypes: dict[str, str]
    switches: tuple[str, ...] = ()  # These inputs are single booleans, on which an If depends.
    # These inputs have an initializer. Each is compiled as a constant, unless it is asked for.
    defaults: Mapping[str, Shape | None] = {}

    @property
    def dynamic_inputs(self) -> list[str]:
        return [name for name, shape in self.shapes.items() if shape is None or is_symbolic(shape)]

    @property
    def defining_inputs(self) -> list[str]:
        """The shapes of these inputs fix all the others, which in a decoder are dozens."""
        names, known = [], set[str]()
        for name, shape in self.shapes.items():
            if shape is None or symbols_in(shape) - known:
                names.append(name)
                known |= symbols_in(shape)
        return names

    @property
    def switch_values(self) -> list[dict[str, bool]]:
        values = product((False, True), repeat=len(self.switches))
        return [dict(zip(self.switches, each, strict=True)) for each in values]

    def feeding(self, names: Collection[str]) -> "Signature":
        """Return the signature in which those of these names that have a default are inputs."""
        fed = {name: shape for name, shape in self.defaults.items() if name in names}
        others = {name: shape for name, shape in self.defaults.items() if name not in fed}
        return self._replace(shapes=self.shapes | fed, defaults=others)

    def sizes(self, given: Mapping[str, Shape]) -> dict[str, int]:
        """Return the size of each symbol in these inputs, or raise if they do not fit."""
        sizes, first_seen = dict[str, int](), dict[str, str]()
        for name, shape in given.items():
            if (declared := self.shapes[name]) is None:
                continue
            if len(declared) != len(shape):
                raise self._misfit(name, shape)
            for wanted, size in zip(declared, shape, strict=True):
                if not isinstance(wanted, Extent):
                    if wanted != size:
                        raise self._misfit(name, shape)
                elif (symbol := repr(wanted)) not in sizes:
                    sizes[symbol], first_seen[symbol] = size, name
                elif sizes[symbol] != size:
                    other = first_seen[symbol]
                    raise Error(
                        f"the inputs disagree on {symbol}: it is {sizes[symbol]} in {other!r}, of "
                        f"shape {given[other]}, but {size} in {name!r}, of shape {shape}"
                    )
        return sizes

    def specialised(self, given: Mapping[str, Shape]) -> dict[str, Shape | None]:
        """Return every input's shape, with the sizes that the given ones reveal.

        The name "" stands for each input that has a dynamic shape.
        """
        if strangers := given.keys() - self.shapes.keys() - {""}:
            raise unknown("input", min(strangers), self.shapes)
        shapes = {name: tuple(shape) for name, shape in given.items() if name}
        if "" in given:
            shapes = dict.fromkeys(self.dynamic_inputs or self.shapes, tuple(given[""])) | shapes
        for size in (n for shape in shapes.values() for n in shape if not isinstance(n, Extent)):
            if size > LARGEST_SIZE:
                raise Error(f"an input takes sizes up to {LARGEST_SIZE:,}, not {size:,}")
        return at(self.shapes, self.sizes(shapes)) | shapes

    def _misfit(self, name: str, shape: Shape) -> Error:
        declared, hint = spelled(self.shapes[name]), shape_hint(self.shapes[name] or (), shape)
        return Error(f"{shape} does not fit the input {name!r}, of shape ({declared}){hint}")


def spelled(shape: Shape | None) -> str:
    return ",".join(map(str, shape or ())) or "SIZES"


def by_shape(inputs: Mapping[str, View]) -> dict[Shape, list[str]]:
    """Group a schedule's inputs for `sizes_matching`. A decoder has many of one shape."""
    patterns: dict[Shape, list[str]] = {}
    for name, view in inputs.items():
        patterns.setdefault(view.shape, []).append(name)
    return patterns


def sizes_matching(patterns: Mapping[Shape, list[str]], given: Mapping[str, Shape]) -> Sizes | None:
    """Return the sizes at which each pattern is the given shape of its inputs, if there are any."""
    pairs = set[tuple[int, int]]()
    for pattern, (first, *others) in patterns.items():
        shape = given[first]
        if len(shape) != len(pattern) or any(given[name] != shape for name in others):
            return None
        pairs.update(zip(pattern, shape, strict=True))
    sizes = {found[0]: size // found[1] for n, size in pairs if (found := as_multiple(n))}
    evaluate = evaluator(sizes)
    return sizes if all(evaluate(wanted) == size for wanted, size in pairs) else None
