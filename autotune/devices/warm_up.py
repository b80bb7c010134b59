"""An idle GPU may lower its clocks severalfold, and raises them only under load."""

import math
import time
from collections.abc import Callable

_IDLE_SECONDS = 0.5  # after which the clocks may have dropped
_WARM_SECONDS = 0.2
_STEADY = 1.02  # times the probe's seconds on the warm device


class WarmUp:
    """`probe` times a fixed number of cycles. It spares the wait if the clocks have stayed up."""

    def __init__(self, probe: Callable[[], float] = lambda: math.inf) -> None:
        self._probe, self._warm_probe = probe, math.inf
        self._last_busy = -math.inf

    def timed(self, measure: Callable[[], float]) -> float:
        """Return what `measure` gives once it has itself kept the device busy for long enough."""
        is_cold = time.monotonic() - self._last_busy > _IDLE_SECONDS and not self._is_at_speed()
        seconds = measure()
        # The clocks have risen early in a call that takes this long.
        if is_cold and seconds < _WARM_SECONDS:
            deadline = time.monotonic() + _WARM_SECONDS
            while time.monotonic() < deadline:
                seconds = measure()
            self._warm_probe = min(self._warm_probe, self._probe())
        self._last_busy = time.monotonic()
        return seconds

    def _is_at_speed(self) -> bool:
        return self._warm_probe < math.inf and self._probe() <= _STEADY * self._warm_probe
