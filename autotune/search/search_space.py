"""A search space tells a tuner which configs exist, which are valid, and their features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from autotune.errors import InvalidConfig
from autotune.ops.user.function import Function
from autotune.ops.user.kernel import Custom
from autotune.search.features import (
    DISTANCE_FROM_PREFERRED,
    Features,
    knob_features,
    plan_features,
    task_features,
)
from autotune.space import Config, Listing, Space
from autotune.templates import Template


@dataclass(frozen=True)
class Candidate:
    """A candidate is a config of a named template. Two are equal if their knob values are."""

    template: str
    config: Config = field(compare=False)
    _values: frozenset[tuple[str, Any]] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        values = [
            (name, tuple(value) if isinstance(value, list) else value)
            for name, value in self.config.items()
        ]
        object.__setattr__(self, "_values", frozenset(values))


class SearchSpace(Protocol):
    spaces: Mapping[str, Space]  # The key is a template's name. The most promising comes first.

    def features(self, candidate: Candidate) -> Features | None:
        """Return the candidate's features, or None if it is invalid and so costs no trial."""

    def listing(self, template: str) -> Listing:
        """Return the configs to sample from. They include every valid one, and maybe others."""
        return self.spaces[template].listing


class TemplateSearchSpace(SearchSpace):
    """This space holds the configs of some templates for one workload on one target."""

    def __init__(self, templates: Sequence[Template[Any]]) -> None:
        self._templates = {template.name: template for template in templates}
        self.spaces = {template.name: template.space for template in templates}
        self._shared = {
            each.name: {f"template {each.name}": 1, **task_features(each.workload, each.target)}
            for each in templates
        }
        self._preferred = {
            each.name: each.space.nearest(each.preferred())
            for each in templates
            if not isinstance(each.workload, Custom | Function)  # These prefer no config.
        }

    def features(self, candidate: Candidate) -> Features | None:
        template = self._templates.get(candidate.template)
        if template is None:
            return None
        try:
            plan = template.checked_plan(candidate.config)
        except InvalidConfig:
            return None
        preferred = self._preferred.get(template.name, candidate.config)
        distance = template.space.distance(candidate.config, preferred)
        return {
            DISTANCE_FROM_PREFERRED: distance / (distance + 3),
            **self._shared[template.name],
            **knob_features(candidate.config),
            **plan_features(plan, template.workload, template.target),
        }


class History(NamedTuple):
    """A history holds the trials of another workload or device. Times compare only within it."""

    search_space: SearchSpace
    seconds: Mapping[Candidate, float]  # A failure has math.inf.
