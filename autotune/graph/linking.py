"""This module turns a network of calls into an executor."""

from collections.abc import Callable
from dataclasses import dataclass, field

from autotune.devices.device import Buffer
from autotune.dispatch import Selection
from autotune.dispatch.selector import Selector
from autotune.errors import CompileError, InvalidConfig
from autotune.graph.network import Network
from autotune.graph.scheduling import make_schedule
from autotune.ops.workload import Workload
from autotune.runtime.executor import Executor, Progress, compile_programs, require_room
from autotune.runtime.schedule import Schedule, Weights


@dataclass
class Linker(Selector):
    """The executors that a linker makes share their weights, which it keeps in `constants`.

    A method's `hint` tells the user how to tune the network if `require` is not met.
    """

    progress: Progress = lambda done, total: None
    constants: dict[str, Buffer] = field(default_factory=dict)

    def schedule(self, network: Network, hint: str) -> tuple[Schedule, Weights]:
        """Return the schedule and the weights that it names. Nothing is compiled."""
        return make_schedule(network, lambda each: next(self.selections(each, lambda: hint)))

    def executor(self, lowered: Callable[[], Network], hint: str) -> Executor:
        """Compile all the first choices side by side or, if one fails, each step as `build` does.

        `lowered` is called for each attempt, so that its weights can be freed once packed.
        """

        def first_that_runs(workload: Workload) -> Selection:
            return self.first_that_runs(self.selections(workload, lambda: hint))[0]

        scheduled = self.schedule(lowered(), hint)
        try:
            return self.started(*scheduled)
        except (CompileError, InvalidConfig):
            return self.started(*make_schedule(lowered(), first_that_runs))

    def started(self, schedule: Schedule, weights: Weights) -> Executor:
        require_room(schedule, self.device)
        for step in schedule.steps:
            self.check_limits(step.program)
        modules = compile_programs(schedule, self.device, self.target, self.progress)
        return Executor(schedule, self.device, modules, self.constants, weights)
