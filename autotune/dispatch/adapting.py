"""Another shape's record lends only what tuning really gained there over the template's rules.

The rest of its config says nothing. A knob may have had no larger value at that shape, or may have
won a tie by luck, and yet matter a great deal at this one.
"""

from typing import Any

from autotune.ops.workload import Workload
from autotune.records import Record
from autotune.space import Config
from autotune.templates import Template

_TIE = 1.05  # A config within this factor of the best is as good.


def is_of_another_shape(record: Record, template: Template[Any]) -> bool:
    """A user's kernel does not count, since it has no rules that follow its shape."""
    timed = record.workload
    return isinstance(timed, Workload) and timed.computed_as.key != template.workload.key


def plainest(ranked: list[Record], templates: dict[str, Template[Any]]) -> Record:
    """Among the best record and those that tie with it, return the nearest to the rules."""
    best = ranked[0]
    if best.is_in_network or not is_of_another_shape(best, templates[best.template]):
        return best
    ties = [record for record in ranked if record.seconds <= _TIE * best.seconds]
    return min(ties, key=lambda r: len(r.config) - len(_ruled(r, templates[r.template])))


def is_demoted(record: Record, template: Template[Any]) -> bool:
    """Return whether the template expects to do worse here than at the record's shape."""
    there = _at_its_shape(record, template)
    return there is not None and template.priority < there.priority


def rules_for(record: Record, template: Template[Any]) -> Config:
    """Return what the rules say here of each knob that the record left as they said there."""
    preferred = template.preferred()
    return {name: preferred[name] for name in _ruled(record, template) if name in preferred}


def _ruled(record: Record, template: Template[Any]) -> list[str]:
    if not (there := _at_its_shape(record, template)):
        return []
    ruled = there.space.nearest(there.preferred())
    return [name for name, value in ruled.items() if record.config.get(name) == value]


def _at_its_shape(record: Record, template: Template[Any]) -> Template[Any] | None:
    timed = record.workload
    if isinstance(timed, Workload) and is_of_another_shape(record, template):
        there = type(template)(timed, template.target)
        if there.takes(timed) and there.applies():
            return there
    return None
