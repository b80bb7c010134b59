"""From a network of calls to an executor: select a config for each, schedule them, and compile."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from autotune import devices
from autotune.devices import Device, DeviceInfo
from autotune.devices.device import Buffer
from autotune.dispatch import Lookup, Selection, Sources
from autotune.dispatch.building import acceptable, compiled
from autotune.errors import CompileError, InvalidConfig
from autotune.graph.network import Network
from autotune.graph.scheduling import make_schedule
from autotune.ops.workload import Workload
from autotune.runtime.executor import Executor, Progress, require_room
from autotune.runtime.schedule import Schedule, Weights
from autotune.target import Target


@dataclass
class Linker:
    """The executors that it makes share their weights, which it keeps in `constants`.

    A method's `hint` tells the user how to tune the network if `require` is not met.
    """

    target: Target
    info: DeviceInfo | None  # Without a device, it can only make schedules.
    sources: Sources
    require: str | None = None
    progress: Progress = lambda done, total: None
    constants: dict[str, Buffer] = field(default_factory=dict)

    @property
    def device(self) -> Device:
        assert self.info
        return devices.open_device(self.info)

    def schedule(self, network: Network, hint: str) -> tuple[Schedule, Weights]:
        """Return the schedule and the weights that it names. Nothing is compiled."""
        return make_schedule(network, lambda workload: next(self._selections(workload, hint)))

    def executor(self, lowered: Callable[[], Network], hint: str) -> Executor:
        """`lowered` is called for each attempt, so that its weights can be freed once packed."""

        def first_that_runs(workload: Workload) -> Selection:
            return compiled(self._selections(workload, hint), self.device)[0]

        scheduled = self.schedule(lowered(), hint)
        try:
            return self.started(*scheduled)
        except (CompileError, InvalidConfig):
            return self.started(*make_schedule(lowered(), first_that_runs))

    def started(self, schedule: Schedule, weights: Weights) -> Executor:
        require_room(schedule, self.device)
        return Executor(schedule, self.device, self.target, self.constants, weights, self.progress)

    def _selections(self, workload: Workload, hint: str) -> Iterator[Selection]:
        lookup = Lookup(workload, self.target, self.info, self.sources)
        return acceptable(lookup, lookup, self.require, lambda: hint)
