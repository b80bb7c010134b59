"""A list of Triton's configs is a search space."""

import hashlib
import operator
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from autotune.ops.user.function import Function
from autotune.search.features import Features, knob_features
from autotune.search.search_space import Candidate, SearchSpace
from autotune.space import Config, Listing, Space
from autotune.triton.configs import values_of

TEMPLATE = Function.op
_ABSENT = "unset"  # A config that leaves out a knob which others have has this value.


class ConfigList(SearchSpace):
    """A list need not hold every combination of its values, and the others are invalid."""

    def __init__(self, listed: Iterable[Config]) -> None:
        listed = list(listed)
        self._names = list(dict.fromkeys(name for values in listed for name in values))
        self.candidates = list(dict.fromkeys(map(self.candidate, listed)))
        self._members = set(self.candidates)

    def candidate(self, values: Config) -> Candidate:
        given = {name: value for name, value in values.items() if value != _ABSENT}
        return Candidate(TEMPLATE, dict.fromkeys(self._names, _ABSENT) | given)

    def allows(self, values: Config) -> bool:
        return self.candidate(values) in self._members

    @cached_property
    def knobs(self) -> tuple[tuple[str, tuple[Any, ...]], ...]:
        return tuple(
            (name, tuple(dict.fromkeys(each.config[name] for each in self.candidates)))
            for name in self._names
        )

    def __contains__(self, candidate: Candidate) -> bool:
        return candidate in self._members

    @cached_property
    def spaces(self) -> dict[str, Space]:  # type: ignore[override]
        return {TEMPLATE: Space(**dict(self.knobs))}

    def features(self, candidate: Candidate) -> Features | None:
        return knob_features(candidate.config) if candidate in self._members else None

    def listing(self, template: str) -> Listing:
        return self

    @property
    def size(self) -> int:
        return len(self.candidates)

    def at(self, index: int) -> Config:
        return self.candidates[index].config


class TritonConfigs(ConfigList):
    def __init__(self, configs: Iterable[Any]) -> None:
        self.given = list(configs)
        listed = [(values_of(config), config) for config in self.given]
        super().__init__(values for values, _ in listed)
        self._configs = {self.candidate(values): config for values, config in reversed(listed)}

    def __getitem__(self, candidate: Candidate) -> Any:
        return self._configs[candidate]

    def holds(self, configs: Sequence[Any]) -> bool:
        return len(configs) == len(self.given) and all(map(operator.is_, configs, self.given))

    @cached_property
    def digest(self) -> str:
        """This hash changes when a config is added or removed, but not with their order."""
        listed = sorted(str(sorted(each.config.items())) for each in self.candidates)
        return hashlib.sha256("".join(listed).encode()).hexdigest()[:8]

    @cached_property
    def functions(self) -> list[Any]:
        """Return the knob values that may be `@jit` functions."""
        return [value for each in self.given for value in each.kwargs.values() if callable(value)]
