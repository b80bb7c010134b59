"""This module turns a network of calls into an executor."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from autotune.devices.device import Buffer
from autotune.dispatch import Selection
from autotune.dispatch.selector import Selector
from autotune.errors import CompileError, InvalidConfig
from autotune.extent import at
from autotune.graph.kernel_choice import choices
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
        return self._scheduled(network, hint, next)

    def executor(self, lowered: Callable[[], Network], hint: str) -> Executor:
        """Compile all the first choices side by side or, if one fails, each step as `build` does.

        `lowered` is called for each attempt, so that its weights can be freed once packed.
        """
        scheduled = self.schedule(lowered(), hint)
        try:
            return self.started(*scheduled)
        except (CompileError, InvalidConfig):
            scheduled = self._scheduled(lowered(), hint, lambda each: self.first_that_runs(each)[0])
            return self.started(*scheduled)

    def started(self, schedule: Schedule, weights: Weights) -> Executor:
        require_room(schedule, self.device)
        for step in schedule.steps:
            self.check_limits(step.program)
        modules = compile_programs(schedule, self.device, self.target, self.progress)
        return Executor(schedule, self.device, modules, self.constants, weights)

    def _scheduled(
        self, network: Network, hint: str, pick: Callable[[Iterator[Selection]], Selection]
    ) -> tuple[Schedule, Weights]:
        lenient = replace(self, require=None)

        def lookup(workload: Workload, template: str | None) -> Iterator[Selection]:
            return lenient.selections(workload, lambda: hint, template)

        def select(workload: Workload) -> list[tuple[Selection, int]]:
            if not workload.is_symbolic:
                return [(pick(self.selections(workload, lambda: hint)), 1)]
            if self.require:  # It is asked of the sizes that the hint tunes, and of no others.
                next(self.selections(at(workload, network.example), lambda: hint))
            found = choices(workload, network.example, self.target, self.sources, lookup)
            return [(pick(selections), is_chosen) for selections, is_chosen in found]

        return make_schedule(network, select)
