"""A search learns from the logged trials of the nearest shapes, on any device of its class."""

from autotune.dispatch.sources import nearest_workloads
from autotune.errors import Error
from autotune.ops.workload import Workload
from autotune.records import Record
from autotune.records.ranking import grouped, standings
from autotune.search.search_space import Candidate, History, TemplateSearchSpace
from autotune.search.settings import Settings
from autotune.target import Target
from autotune.templates import templates_for

_WORKLOADS = 12


def histories(
    workload: Workload, target: Target, settings: Settings, known: list[Record]
) -> list[History]:
    """The nearest first. `known` are the search's own trials, which are not history."""
    own = {(record.config_key, record.timestamp) for record in known}
    records = [
        record
        for _, index, key in nearest_workloads(
            settings.sources, workload, target.is_cpu, _WORKLOADS
        )
        for record in index.records(key)
        if record.target.is_cpu == target.is_cpu
        and (record.config_key, record.timestamp) not in own
    ]
    found = []
    for group in grouped(records):
        theirs = group[0].workload
        try:
            # A user's kernel cannot be rebuilt from a log, but it is only like itself.
            templates = templates_for(
                theirs if isinstance(theirs, Workload) else workload, group[0].target
            )
        except Error:  # a kind that has no templates here
            continue
        alike = [record for record in group if not record.is_in_network] or group
        seconds = {Candidate(r.template, r.config): r.seconds for r in standings(alike) if _flat(r)}
        found.append(History(TemplateSearchSpace(templates), seconds))
    return found


def _flat(record: Record) -> bool:
    """Whether the values could be knobs' at all: a log of a user's kernel may hold anything."""
    lists = [value if isinstance(value, list) else [value] for value in record.config.values()]
    return all(isinstance(item, int | float | str) for items in lists for item in items)
