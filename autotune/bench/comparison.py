"""Ours beside its peers: results are checked, then the contenders take turns."""

from collections.abc import Callable
from functools import partial
from typing import Any

from autotune.bench.results import PeerResult, Result
from autotune.bench.timing import KERNEL_SAMPLING, Contender, Sampling, sample
from autotune.measure.turns import one_turn

Mismatch = Callable[[Any], str | None]

_OURS = "autotune"
EAGER = "eager PyTorch"  # timed beside a whole network, but no yardstick


class Comparison:
    """Each round adds a sample of each contender to `result`.

    `mismatch` says in words where a contender's output is wrong. If ours is, that is the result's
    error, and nothing is to be timed.
    """

    def __init__(
        self,
        result: Result,
        ours: Contender,
        mismatch: Mismatch,
        sampling: Sampling = KERNEL_SAMPLING,
    ) -> None:
        self.result, self._mismatch, self._sampling = result, mismatch, sampling
        self._contenders = {_OURS: ours}
        result.error = _fault(ours, mismatch)

    def add_peers(
        self,
        library: str,
        make: Callable[[], dict[str, Contender]],
        mismatch: Mismatch | None = None,
    ) -> None:
        """Those that fail or are wrong are left out, and noted in the result.

        Peers whose right output is not ours have a `mismatch` of their own.
        """
        if self.result.error:
            return
        try:
            found = make()
            faults = {
                name: _fault(peer, mismatch or self._mismatch) for name, peer in found.items()
            }
        except Exception as error:  # whatever a peer does, ours can still be timed
            found, faults = {}, {library: f"{type(error).__name__}: {error}"}
        self._contenders |= {name: peer for name, peer in found.items() if not faults[name]}
        self.result.peer_errors |= {name: fault for name, fault in faults.items() if fault}

    def run_round(self) -> float:
        """Returns our sample."""
        result, timers = self.result, [each.time for each in self._contenders.values()]
        turn = one_turn(timers, partial(sample, sampling=self._sampling), len(result.samples))
        samples = dict(zip(self._contenders, turn, strict=True))
        result.samples.append(samples.pop(_OURS))
        for name, seconds in samples.items():
            listed = result.unranked if name == EAGER else result.peers
            earlier = listed[name].samples if name in listed else []
            version = self._contenders[name].version
            listed[name] = PeerResult(version=version, samples=[*earlier, seconds])
        return result.samples[-1]


def _fault(contender: Contender, mismatch: Mismatch) -> str | None:
    fault = mismatch(contender.result())
    return fault and f"wrong result: {fault}"
