"""A search learns from the logged trials of the nearest shapes, on any device of its class."""

from autotune.dispatch.sources import nearest_workloads
from autotune.errors import Error
from autotune.ops.workload import Workload
from autotune.records import DeviceKey, Record
from autotune.records.ranking import grouped, standings
from autotune.search.search_space import Candidate, History, TemplateSearchSpace
from autotune.search.settings import Settings
from autotune.target import Target
from autotune.templates import templates_for

_WORKLOADS = 12


def histories(
    workload: Workload, target: Target, settings: Settings, known: list[Record]
) -> list[History]:
    """Return the histories, nearest first. The search's own trials, `known`, are left out."""
    own = {(record.config_key, record.timestamp) for record in known}
    here = DeviceKey.of(target, None)
    records = [
        record
        for _, index, key in nearest_workloads(
            settings.sources, workload, target.is_cpu, _WORKLOADS
        )
        for record in index.records(key)
        if record.device_key.can_teach(here) and (record.config_key, record.timestamp) not in own
    ]
    found = []
    for group in grouped(records):
        theirs = group[0].workload
        try:
            # A user's kernel cannot be rebuilt from a log, so today's workload stands in.
            templates = templates_for(
                theirs if isinstance(theirs, Workload) else workload, group[0].target
            )
        except Error:  # That kind of target has no templates.
            continue
        alike = [record for record in group if not record.is_in_network] or group
        seconds = {Candidate(r.template, r.config): r.seconds for r in standings(alike) if _flat(r)}
        found.append(History(TemplateSearchSpace(templates), seconds))
    return found


def _flat(record: Record) -> bool:
    """Return whether the config holds only knob values. A user's log may hold anything."""
    lists = [value if isinstance(value, list) else [value] for value in record.config.values()]
    return all(
        isinstance(item, int | float | str | tuple | None) for items in lists for item in items
    )
