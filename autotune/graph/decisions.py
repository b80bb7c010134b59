"""A decision is a rule of layout or fusion that can go either way, so `tune --model` measures it.

One record holds all of a model's decisions on one device. The latest leads, as for any config that
was chosen in a network.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from autotune.dispatch.selector import Selector
from autotune.records import DeviceKey, Record
from autotune.records.index import LogIndex
from autotune.records.ranking import best_of_each
from autotune.records.record import WholeModel
from autotune.space import Space

RULE, ALWAYS, NEVER = VALUES = "rule", "always", "never"
# They are tried in this order. The layout is last, since it has the most kernels to compile.
SPACE = Space(fuse_separable=VALUES, merge_siblings=VALUES, channels_last=VALUES)

Forced = Mapping[str, str]  # A decision that is not named follows its rule.


@dataclass
class Decisions:
    """The passes ask this at each place where both ways are possible."""

    forced: Forced = field(default_factory=dict)
    _asked: set[tuple[str, bool]] = field(default_factory=set)

    def takes(self, name: str, by_rule: bool) -> bool:
        self._asked.add((name, by_rule))
        return _answer(self.forced.get(name, RULE), by_rule)

    def alternatives(self, name: str) -> Iterator[Forced]:
        """Yield what to force so that this decision would have gone differently somewhere."""
        rules, held = [rule for each, rule in self._asked if each == name], self.forced.get(name)
        for value in VALUES:
            if any(_answer(value, rule) != _answer(held or RULE, rule) for rule in rules):
                yield _forced({**self.forced, name: value})


def logged(model: WholeModel, selector: Selector) -> Record | None:
    """Return the model's record for this device, from the first source that has one."""
    here = DeviceKey.of(selector.target, selector.info.runtime if selector.info else None)
    for source in selector.sources:
        records = [record for file in source.files for record in LogIndex(file).records(model.key)]
        if found := best_of_each(each for each in records if each.device_key.could_be(here)):
            return max(found, key=lambda record: record.timestamp)
    return None


def forced_by(record: Record | None) -> Forced:
    return _forced(record.config) if record else {}


def spelled(forced: Forced) -> str:
    return ", ".join(f"{name}={value}" for name, value in forced.items())


def _forced(config: Mapping[str, object]) -> Forced:
    """A later release may log other decisions and values, which are passed over."""
    return {name: str(config[name]) for name in SPACE.knobs if config.get(name) in (ALWAYS, NEVER)}


def _answer(value: str, by_rule: bool) -> bool:
    return by_rule if value == RULE else value == ALWAYS
