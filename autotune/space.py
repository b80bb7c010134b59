"""Knobs span a space of configs. A space is sampled and walked, but never listed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Protocol

from autotune.errors import InvalidConfig, unknown

Config = dict[str, Any]


class Listing(Protocol):
    """A listing gives configs by number, as a `Space` does."""

    @property
    def size(self) -> int: ...

    def at(self, index: int) -> Config: ...


class Choice:
    """This knob takes one of the listed values."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = list(dict.fromkeys(values))

    def __contains__(self, value: object) -> bool:
        # The type must match too: 4.0 and True equal integers, but render differently.
        return any(value == known and type(value) is type(known) for known in self.values)

    def steps(self, value: Any) -> list[Any]:
        """Return the values that are one move away, which are all the others."""
        return [other for other in self.values if other != value]

    def distance(self, value: Any, wanted: Any) -> float:
        if isinstance(value, int | float) and isinstance(wanted, int | float):
            return abs(math.asinh(value) - math.asinh(wanted))  # asinh is a log that takes 0.
        return float(value != wanted)


@dataclass(frozen=True)
class Split:
    """This knob cuts an axis into `parts` whole factors, outermost first."""

    length: int
    parts: int

    @property
    def size(self) -> int:
        """Count the splits without listing them: each prime's power is shared among the parts."""
        size, rest = 1, self.length
        for divisor in divisors(self.length)[1:]:
            power = 0
            while rest % divisor == 0:
                rest, power = rest // divisor, power + 1
            size *= math.comb(power + self.parts - 1, power)
        return size

    @cached_property
    def values(self) -> list[list[int]]:
        return [list(factors) for factors in _factorisations(self.length, self.parts)]

    def __contains__(self, value: object) -> bool:
        return (
            isinstance(value, list)
            and len(value) == self.parts
            and all(type(factor) is int and factor > 0 for factor in value)
            and math.prod(value) == self.length
        )

    def steps(self, value: list[int]) -> list[list[int]]:
        """Return the splits that are reached by moving one prime from one factor to another."""
        moved = []
        for source, factor in enumerate(value):
            for prime in (n for n in divisors(factor) if len(divisors(n)) == 2):
                for destination in range(self.parts):
                    if destination != source:
                        factors = list(value)
                        factors[source] //= prime
                        factors[destination] *= prime
                        moved.append(factors)
        return moved

    def distance(self, value: list[int], wanted: Any) -> float:
        if not isinstance(wanted, list | tuple) or len(wanted) != self.parts:
            return 0.0  # A user's knob of this name was of another kind when it was logged.
        # The outermost factor only takes up what is left of the axis.
        pairs = zip(value[1:], wanted[1:], strict=True)
        return sum(abs(math.log(factor / wish)) for factor, wish in pairs)


class Space:
    """A space is every combination of some knobs. A plain sequence stands for a `Choice`."""

    def __init__(self, /, **knobs: Split | Sequence[Any]) -> None:
        self.knobs: dict[str, Split | Choice] = {
            name: knob if isinstance(knob, Split) else Choice(knob) for name, knob in knobs.items()
        }

    @property
    def size(self) -> int:
        return math.prod(len(knob.values) for knob in self.knobs.values())

    def count(self) -> tuple[int, bool]:
        """Return how many configs are allowed, and whether that is exact."""
        return self.size, True

    @property
    def listing(self) -> Listing:
        """Return the configs that a search samples from."""
        return self

    def check(self, config: Mapping[str, Any]) -> None:
        """Raise unless `config` gives every knob, and no other, one of its values."""
        if extra := config.keys() - self.knobs.keys():
            raise InvalidConfig(str(unknown("knob", min(extra, key=str), self.knobs)))
        for name, knob in self.knobs.items():
            if name not in config:
                raise InvalidConfig(f"the config lacks the knob {name}")
            if config[name] not in knob:
                allowed = (
                    f"{knob.parts} factors whose product is {knob.length}"
                    if isinstance(knob, Split)
                    else f"one of {knob.values}"
                )
                raise InvalidConfig(f"{name} must be {allowed}, not {config[name]!r}")

    def index(self, config: Mapping[str, Any]) -> int:
        """Return AutoTVM's number for a config. It is mixed radix, with the first knob lowest."""
        index = 0
        for name, knob in reversed(self.knobs.items()):
            index = index * len(knob.values) + knob.values.index(config[name])
        return index

    def at(self, index: int) -> Config:
        config = {}
        for name, knob in self.knobs.items():
            index, digit = divmod(index, len(knob.values))
            config[name] = knob.values[digit]
        return config

    def neighbours(self, config: Config) -> Iterator[Config]:
        """Yield the configs that differ from this one by one move of one knob."""
        for name, knob in self.knobs.items():
            for value in knob.steps(config[name]):
                yield {**config, name: value}

    def distance(self, config: Config, other: Config) -> float:
        return sum(knob.distance(config[name], other[name]) for name, knob in self.knobs.items())

    def nearest(self, wanted: Mapping[str, Any]) -> Config:
        """Return the config nearest to `wanted`, which may come from another shape or device."""
        config = {}
        for name, knob in self.knobs.items():
            distances = [knob.distance(value, wanted[name]) for value in knob.values]
            config[name] = knob.values[distances.index(min(distances))]
        return config


@cache
def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _factorisations(length: int, parts: int) -> Iterator[tuple[int, ...]]:
    """Yield the splits in AutoTVM's order, which sorts by the innermost factor first."""
    if parts == 1:
        yield (length,)
        return
    for inner in divisors(length):
        for outer in _factorisations(length // inner, parts - 1):
            yield (*outer, inner)
