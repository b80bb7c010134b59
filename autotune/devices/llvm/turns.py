"""Runs take turns on the cores. Those that fit side by side overlap, and the others wait."""

import os
import threading
from collections.abc import Callable
from typing import Any


class Turns:
    """Runs start in the order of their arrival, so small ones cannot starve one that is large."""

    def __init__(self, cores: int) -> None:
        self.cores = cores
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._queue: dict[object, int] = {}  # the cores of each run, whether it waits or not
        self._changed = threading.Condition()

    def take(self, cores: int, function: Callable[..., None], *arguments: Any) -> None:
        """Call the function once so many cores are free. A run that is alone takes no lock."""
        queue, ticket = self._queue, object()
        try:
            queue[ticket] = cores
            if len(queue) > 1:
                with self._changed:
                    self._changed.wait_for(lambda: self._fits(ticket))
            function(*arguments)
        finally:
            queue.pop(ticket, None)
            if queue:
                with self._changed:
                    self._changed.notify_all()

    def _fits(self, ticket: object) -> bool:
        queue = self._queue.copy()  # Other threads change it without the lock.
        through = list(queue).index(ticket) + 1
        return through == 1 or sum(list(queue.values())[:through]) <= self.cores
