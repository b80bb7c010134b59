"""The searching process uses the devices of a Dask cluster as a pool."""

import queue
import time
from collections import deque
from concurrent.futures import CancelledError
from contextlib import closing, suppress
from typing import Any

from autotune import devices
from autotune.devices import DeviceInfo
from autotune.errors import DeviceError
from autotune.measure import dask_worker
from autotune.measure.batch import Batch, Outcome
from autotune.measure.case import AnyCase
from autotune.measure.dask_worker import distributed
from autotune.target import TargetLike

REPLY_SECONDS = 15  # The scheduler has this long to answer.
PATIENCE_SECONDS = 20  # A matching device has this long to join.
_POLL_SECONDS = 1


def worker_devices(scheduler: str) -> dict[str, DeviceInfo]:
    """Return the device of each worker, by the worker's address."""
    with closing(_Connection(scheduler)) as connection:
        return connection.devices()


class ClusterPool:
    def __init__(self, scheduler: str, target: TargetLike | None, on_hosts: bool = False) -> None:
        """With `on_hosts`, the pool holds the workers' processors, which run Python functions."""
        self._on_hosts = on_hosts
        self._wanted = devices.wanted_target(target)
        self._backend = self._wanted and devices.backend_name(self._wanted)
        self._connection = _Connection(scheduler)
        self._chosen: DeviceInfo | None = None
        self._workers: list[str] = []
        self._broken: dict[str, str] = {}  # This maps each failed worker to the reason.
        self._polled = 0.0
        self._waiting: deque[tuple[Batch, AnyCase]] = deque()
        self._running: dict[str, tuple[Batch, AnyCase, Any]] = {}  # The key is the worker.
        self._sent: dict[tuple[str, int], Any] = {}  # These are the cases that each worker holds.
        self._finished: queue.Queue[Any] = queue.Queue()
        self._outcomes: deque[tuple[Batch, int, Outcome]] = deque()
        try:
            self.info = self._wait_for_a_device()
        except BaseException:
            self.close()
            raise
        self.target = devices.completed(self._wanted, self.info.target)

    def has_idle_device(self) -> bool:
        # Outcomes in hand come first, so that the next proposal has learned from them.
        return not self._outcomes and len(self._workers) > len(self._running) + len(self._waiting)

    def submit(self, batch: Batch, case: AnyCase) -> None:
        self._waiting.append((batch, case))
        self._hand_out()

    def next_outcome(self) -> tuple[Batch, int, Outcome]:
        while not self._outcomes:
            if time.monotonic() > self._polled + _POLL_SECONDS:
                self._wait_for_a_device()
            self._hand_out()
            with suppress(queue.Empty):
                self._collect(self._finished.get(timeout=_POLL_SECONDS))
        return self._outcomes.popleft()

    def close(self) -> None:
        self._connection.close()

    def _hand_out(self) -> None:
        client = self._connection.client
        for worker in self._workers:
            if self._waiting and worker not in self._running:
                batch, case = self._waiting[0]
                if (worker, id(case)) not in self._sent:
                    try:
                        self._sent[worker, id(case)] = self._connection.send(case, worker)
                    except Exception:  # Dask passes on any error of the scheduler.
                        self._give_up_on(worker, "the scheduler cannot reach it; check its --host")
                        continue
                sent = self._sent[worker, id(case)]
                future = client.submit(
                    dask_worker.measure, batch, sent, workers=[worker], pure=False
                )
                future.add_done_callback(self._finished.put)
                self._running[worker] = (*self._waiting.popleft(), future)

    def _collect(self, future: Any) -> None:
        for worker, (batch, _, running) in list(self._running.items()):
            if running is future:
                try:
                    outcomes = self._connection.result(future)
                except Exception as error:  # The configs are not to blame for this.
                    if future.status == "error":
                        self._give_up_on(worker, str(error))
                    self._take_back(worker)
                else:
                    self._outcomes += [(batch, place, outcome) for place, outcome in outcomes]
                    del self._running[worker]

    def _give_up_on(self, worker: str, reason: str) -> None:
        self._broken[worker] = reason
        self._workers = [each for each in self._workers if each != worker]

    def _take_back(self, worker: str) -> None:
        batch, case, _ = self._running.pop(worker)
        self._waiting.appendleft((batch, case))
        self._sent = {key: sent for key, sent in self._sent.items() if key[0] != worker}
        self._workers = [each for each in self._workers if each != worker]

    def _wait_for_a_device(self) -> DeviceInfo:
        """Refresh the list of workers, and wait until one of them offers a suitable device."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            announced, self._polled = self._connection.devices(self._on_hosts), time.monotonic()
            usable = {
                w: i for w, i in announced.items() if w not in self._broken and self._suits(i)
            }
            if usable and not self._chosen:
                self._chosen = min(usable.values(), key=_rank)
            self._workers = [
                w for w, i in usable.items() if self._chosen and self._chosen.is_like(i)
            ]
            for worker in self._running.keys() - self._workers:
                self._take_back(worker)
            if self._chosen and self._workers:
                return self._chosen
            if self._polled > deadline:
                wanted = self._chosen.target.model if self._chosen else self._wanted or "any target"
                present = [
                    f"{w} ({self._broken.get(w, i.target.model)})" for w, i in announced.items()
                ]
                raise DeviceError(
                    f"no worker of {self._connection.address} offers a device for {wanted}; start "
                    f"one with `autotune worker`. Workers: {', '.join(present) or 'none'}"
                )
            time.sleep(_POLL_SECONDS)

    def _suits(self, info: DeviceInfo) -> bool:
        if not self._wanted:
            return True
        is_right_class = info.target.is_cpu or not self._wanted.is_cpu
        is_right_model = self._wanted.model in ("unknown", info.target.model)
        return info.target.kind.name == self._backend and is_right_class and is_right_model


def _rank(info: DeviceInfo) -> tuple[bool, int, str, str]:
    return info.target.is_cpu, devices.BACKENDS.index(info.target.kind.name), info.id, info.name


class _Connection:
    """This wraps a Dask client so that every wait has a time limit."""

    def __init__(self, address: str) -> None:
        self.address = address = dask_worker.full_address(address)
        security = dask_worker.security_for(address)
        try:
            self.client: Any = distributed.Client(
                address, security=security, timeout=REPLY_SECONDS, set_as_default=False
            )
        except (OSError, RuntimeError, ValueError, TypeError) as error:
            reason = dask_worker.explained(address, error)
            raise DeviceError(f"cannot reach a Dask scheduler at {address}: {reason}") from None

    def devices(self, of_hosts: bool = False) -> dict[str, DeviceInfo]:
        try:
            identity = self._wait(self.client.scheduler.identity, n_workers=-1)
        except (OSError, RuntimeError, AttributeError, CancelledError):  # The error varies.
            raise DeviceError(
                f"the scheduler at {self.address} has gone; the same command resumes later"
            ) from None
        workers = sorted(identity["workers"].items())
        return {
            address: info
            for address, worker in workers
            if (info := dask_worker.announced_device(worker, of_hosts))
        }

    def send(self, case: AnyCase, worker: str) -> Any:
        options = {"workers": [worker], "hash": False, "direct": False, "timeout": 2}
        seconds = REPLY_SECONDS + case.nbytes / 1e6
        return self._wait(lambda: self.client.scatter(case, **options, asynchronous=True), seconds)

    def result(self, future: Any) -> Any:
        return future.result(REPLY_SECONDS)

    def close(self) -> None:
        with suppress(OSError, RuntimeError):
            self.client.close(timeout=2)

    def _wait(self, request: Any, seconds: float = REPLY_SECONDS, **options: Any) -> Any:
        return self.client.sync(request, callback_timeout=seconds, **options)
