"""A history's runs by device. A device stays the same one when its driver is updated."""

import hashlib
import re
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import pairwise

from autotune.bench.history import Acceptance, History
from autotune.bench.results import Machine, Run

SILENCE = timedelta(days=3)
_MOST_SWITCHES = 3  # between one machine's drivers: an update, a rollback and the update again
_POCL_PREFIX = re.compile(r"^(pthread|cpu)-([a-z0-9_]+-)*")  # it changes with PoCL's version


@dataclass(eq=False)
class Device:
    runs: list[Run]  # The oldest comes first.
    inherited: list[Run] = field(default_factory=list)  # its twin's, from before it first ran
    acceptances: list[Acceptance] = field(default_factory=list)  # The oldest comes first.
    label: str = ""  # enough to tell it from the history's other devices

    @property
    def id(self) -> str:
        return "d" + digest(self.runs[0].device.model_dump_json())

    @property
    def machine(self) -> Machine:
        return self.runs[-1].device

    @property
    def updates(self) -> list[tuple[Run, Run]]:
        """The runs on either side of each change of driver."""
        return [(a, b) for a, b in pairwise(self.runs) if a.device.driver != b.device.driver]

    @property
    def retirement(self) -> Acceptance | None:
        """The acceptance of its silence, which holds until it runs again."""
        last = self.runs[-1].started
        return next((a for a in self.acceptances if not a.workload and a.until >= last), None)

    def is_silent(self, now: datetime) -> bool:
        return now - self.runs[-1].started > SILENCE and not self.retirement


def from_history(history: History) -> list[Device]:
    """The one that ran last comes first."""
    by_machine: dict[Machine, list[Run]] = {}
    for run in history.runs:
        by_machine.setdefault(run.device, []).append(run)
    devices: list[Device] = []
    for machine, runs in by_machine.items():
        twins = [each for each in devices if _setup(each.machine) == _setup(machine)]
        if updated := next((each for each in twins if not _alternate(each.runs, runs)), None):
            updated.runs = sorted(updated.runs + runs, key=lambda run: run.started)
        else:
            earlier = twins[0].inherited + twins[0].runs if twins else []
            devices.append(Device(runs, [run for run in earlier if run.started < runs[0].started]))
        devices.sort(key=lambda device: device.runs[-1].started, reverse=True)
    accepted = sorted(history.accepted, key=lambda acceptance: acceptance.until)
    for device in devices:
        device.label = _label(device.machine, [each.machine for each in devices])
        own, inherited = ({run.device for run in runs} for runs in (device.runs, device.inherited))
        device.acceptances = [
            each
            for each in accepted
            if each.device in own
            or (each.device in inherited and each.until < device.runs[0].started)
        ]
    return devices


def hardware(machine: Machine) -> tuple[str, str]:
    return _POCL_PREFIX.sub("", machine.name), machine.runtime


def digest(identity: str) -> str:
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


def _setup(machine: Machine) -> tuple[object, ...]:
    """What must be equal for times to compare."""
    return hardware(machine), machine.compute_units, machine.is_cpu, machine.method


def _alternate(some: list[Run], others: list[Run]) -> bool:
    """If so they are two machines, and in one series the sound one would hide the other's fault."""
    order = sorted((run.started, side) for side, runs in enumerate((some, others)) for run in runs)
    return sum(a != b for (_, a), (_, b) in pairwise(order)) > _MOST_SWITCHES


def _label(machine: Machine, everyone: list[Machine]) -> str:
    words, alike = [machine.name], [each for each in everyone if each.name == machine.name]
    forms = {"runtime": "{}", "compute_units": "{} units", "method": "{}", "driver": "driver {}"}
    for name, form in forms.items():
        value = getattr(machine, name)
        if any(getattr(each, name) != value for each in alike):
            words.append(form.format(value))
            alike = [each for each in alike if getattr(each, name) == value]
    return ", ".join(words)
