"""A local pool measures on the devices of this machine."""

import queue
import threading
import warnings

from autotune import devices
from autotune.measure import snapshot
from autotune.measure.batch import Batch, Outcome
from autotune.measure.case import AnyCase
from autotune.measure.runner import Runner
from autotune.target import TargetLike


class LocalPool:
    """The pool holds one device or, with `device="all"`, every device of that model."""

    def __init__(self, target: TargetLike | None, device: str | None) -> None:
        snapshot.require_not_reading()
        self.target, self.info = devices.require_device(target, None if device == "all" else device)
        if not devices.is_same_model(self.target, self.info.target):
            times = f"the times of {self.info.id} ({self.info.target.model})"
            warnings.warn(f"{times} will be logged as -model={self.target.model}", stacklevel=1)
        present = devices.discover(self.info.id.partition(":")[0])[0]
        twins = [info for info in present if info.is_like(self.info)]
        self._runners = [Runner(info) for info in (twins if device == "all" else [self.info])]
        self._idle = list(self._runners)
        self._busy: dict[Runner, int] = {}  # This counts the outcomes that each runner owes.
        self._events: queue.Queue[tuple[Runner, Batch, int, Outcome] | Exception] = queue.Queue()

    def start_early(self) -> None:
        """Let the workers start while this process reads logs and computes the reference."""
        for runner in self._runners:
            runner.start_early()

    def has_idle_device(self) -> bool:
        return bool(self._idle)

    def submit(self, batch: Batch, case: AnyCase) -> None:
        runner = self._idle.pop(0)
        self._busy[runner] = len(batch.programs)
        threading.Thread(target=self._measure, args=(runner, batch, case), daemon=True).start()

    def next_outcome(self) -> tuple[Batch, int, Outcome]:
        event = self._events.get()
        if isinstance(event, Exception):
            raise event
        runner, batch, position, outcome = event
        self._busy[runner] -= 1
        if not self._busy[runner]:
            self._idle.append(runner)
        return batch, position, outcome

    def close(self) -> None:
        for runner in self._runners:
            runner.close()

    def _measure(self, runner: Runner, batch: Batch, case: AnyCase) -> None:
        try:
            for position, outcome in runner.measure(batch, case):
                self._events.put((runner, batch, position, outcome))
        except Exception as error:
            self._events.put(error)
