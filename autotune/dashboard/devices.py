"""This module groups a history's runs by device. A driver update does not make a new device."""

import hashlib
import re
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import pairwise

from autotune.bench.history import Acceptance, History
from autotune.bench.results import Machine, Run

SILENCE = timedelta(days=3)
_MOST_SWITCHES = 3  # One machine may update its driver, roll back and update again.
_POCL_PREFIX = re.compile(r"^(pthread|cpu)-([a-z0-9_]+-)*")  # This varies with PoCL's version.


@dataclass(eq=False)
class Device:
    runs: list[Run]  # The oldest comes first.
    inherited: list[Run] = field(default_factory=list)  # A twin made these before its first run.
    acceptances: list[Acceptance] = field(default_factory=list)  # The oldest comes first.
    label: str = ""  # The label tells it from the history's other devices.

    @property
    def id(self) -> str:
        return "d" + digest(self.runs[0].device.model_dump_json())

    @property
    def machine(self) -> Machine:
        return self.runs[-1].device

    @property
    def updates(self) -> list[tuple[Run, Run]]:
        """Return the runs on either side of each change of driver."""
        return [(a, b) for a, b in pairwise(self.runs) if a.device.driver != b.device.driver]

    @property
    def retirement(self) -> Acceptance | None:
        """Return the acceptance of the device's silence, which holds until it runs again."""
        last = self.runs[-1].started
        return next((a for a in self.acceptances if not a.workload and a.until >= last), None)

    def is_silent(self, now: datetime) -> bool:
        return now - self.runs[-1].started > SILENCE and not self.retirement


def from_history(history: History) -> list[Device]:
    """Return the history's devices, starting with the one that ran last."""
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
    """Return what must be equal for two machines' times to compare."""
    return hardware(machine), machine.compute_units, machine.is_cpu, machine.method


def _alternate(some: list[Run], others: list[Run]) -> bool:
    """Return whether runs alternate between two drivers, which means that there are two machines.

    If they shared a series, the sound machine would hide the other's fault.
    """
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
