"""Trials compile, check and time the configs of one call, on clones of its tensors."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
import triton
from triton.runtime import _async_compile

from autotune.cores import usable_cores
from autotune.errors import DeviceError
from autotune.records import ErrorNumber
from autotune.search.search_space import Candidate
from autotune.triton import device, source
from autotune.triton.agreement import Agreement
from autotune.triton.clones import Clones, Contents, Region
from autotune.triton.config_list import TritonConfigs
from autotune.triton.triton_cache import seconds_of


class Outcome(NamedTuple):
    seconds: float = math.inf
    error: ErrorNumber = ErrorNumber.NONE
    message: str = ""


class DeviceLost(DeviceError):
    """A config has left the GPU unusable for this process."""

    def __init__(self, candidate: Candidate, outcome: Outcome) -> None:
        super().__init__(
            f"the config {candidate.config} broke this process's use of the GPU "
            f"({outcome.message}); it is on record, and the next run skips it"
        )
        self.candidate, self.outcome = candidate, outcome


class Trials:
    """`announce` is told which configs are in flight, in case they kill the process.

    With `is_wary`, they compile one at a time.
    """

    def __init__(
        self,
        tuner: Any,
        configs: TritonConfigs,
        call: tuple[Sequence[Any], dict[str, Any]],
        announce: Callable[[Sequence[Candidate]], None],
        is_wary: bool,
    ) -> None:
        args, kwargs = call
        self._configs, self._announce = configs, announce
        self._is_interpreted = source.is_interpreted(tuner)
        self._threads = 1 if is_wary or self._is_interpreted else usable_cores()
        names = [*tuner.arg_names, *(f"*{n}" for n in range(len(args)))][: len(args)]
        self._clones = Clones(dict(zip(names, args, strict=True)) | kwargs)
        self._args = [self._clones.arguments[name] for name in names]
        self._kwargs = {name: self._clones.arguments[name] for name in kwargs}
        self._tuner = copy.copy(tuner)  # The kernel's own must not keep the clones alive.
        self._tuner.nargs = dict(zip(tuner.arg_names, self._args, strict=False))
        self._wait()  # An earlier kernel's fault must not be blamed on a config.
        self._blanked: list[tuple[Region, torch.Tensor]] = []
        self.agreement = Agreement(self._clones, tuner.settings.tolerance)
        self.spills: dict[Candidate, int] = {}  # These have compiled, and can launch.
        self.checked: set[Candidate] = set()
        self.timings: dict[Candidate, Any] = {}  # These are as `do_bench` gave them.
        self.timed_before: set[Candidate] = set()
        self.failures: dict[Candidate, Outcome] = {}
        self.first_exception: Exception | None = None

    def compile(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Compile side by side, and return the candidates that the GPU can launch."""
        new = [each for each in candidates if each not in self.spills and each not in self.failures]
        if min(len(new), self._threads) > 1 and _async_compile.active_mode.get() is None:
            self._announce(new)
            pool = ThreadPoolExecutor(self._threads)
            with pool, triton.AsyncCompileMode(pool, ignore_errors=True):
                for candidate in new:
                    with suppress(Exception):  # The next loop meets it again.
                        self._warm_up(candidate)
        for candidate in new:
            with self._attempt(candidate, ErrorNumber.DEVICE_COMPILE):
                kernel = self._warm_up(candidate)
                kernel = kernel.result() if isinstance(kernel, triton.FutureKernel) else kernel
                if kernel is not None:  # The interpreter compiles nothing.
                    kernel._init_handles()  # This loads it, or raises `OutOfResources`.
                self.spills[candidate] = getattr(kernel, "n_spills", 0)
        return [each for each in candidates if each not in self.failures]

    def check(self, candidate: Candidate) -> None:
        """Run a config once, and put it among those that give the same result."""
        if candidate not in self.checked and self.compile([candidate]):
            with self._attempt(candidate, ErrorNumber.RUNTIME):
                result = self._result(candidate)
            if candidate not in self.failures:
                self.checked.add(candidate)
                self.agreement.add(candidate, result)
                if len(self.checked) == 1 and not self.agreement.difference({}, result):
                    self._blank_outputs(candidate, result)

    def measure(self, candidates: Sequence[Candidate]) -> None:
        """Check these configs, and time each config so far whose result is trusted."""
        for candidate in self.compile(candidates):
            self.check(candidate)
        for candidate in self.trusted:
            if candidate not in self.timings and candidate not in self.timed_before:
                self._time(candidate)

    @property
    def trusted(self) -> list[Candidate]:
        members = self.agreement.trusted.members if self.checked else []
        return [each for each in members if each in self.checked and each not in self.failures]

    @property
    def seconds(self) -> dict[Candidate, float]:
        return {c: seconds_of(self.timings[c]) for c in self.trusted if c in self.timings}

    def _time(self, candidate: Candidate) -> None:
        self._clones.reset()
        with self._attempt(candidate, ErrorNumber.RUNTIME):
            timing = self._tuner._bench(
                *self._args, config=self._configs[candidate], **self._kwargs
            )
            if math.isinf(seconds_of(timing)):
                raise ValueError(f"do_bench returned {timing}")
            self.timings[candidate] = timing

    def _blank_outputs(self, first: Candidate, result: Contents) -> None:
        """Zero the outputs if they already hold the answer, as reused memory often does.

        Otherwise a config that skips its work would pass. An element is an output if the kernel
        writes it, and zeroing it leaves the result as it was.
        """
        for region in self._clones.regions:
            if not self._clones.may_hold_addresses(region):  # Zeroing one would crash.
                kept = self._blanked
                with self._attempt(first, ErrorNumber.RUNTIME):
                    self._blanked = [*kept, (region, torch.tensor(True))]
                    after = self._result(first).get(
                        region.block, self._clones.originals[region.block]
                    )
                    written = region.as_bits().of(after) != 0
                    self._blanked = [*kept, (region, written)]
                    if written.any() and not self.agreement.difference(self._result(first), result):
                        kept = self._blanked
                self._blanked = kept
                self.failures.pop(first, None)
        self.agreement.is_small_update = not self._blanked

    def _warm_up(self, candidate: Candidate) -> Any:
        config = self._configs[candidate]
        if config.pre_hook:  # It may set a descriptor's block, which is compiled in.
            config.pre_hook(self._clones.arguments | config.all_kwargs())
        kwargs = self._kwargs | {"warmup": True}
        return self._tuner.fn.run(*self._args, **kwargs, **config.all_kwargs())

    def _result(self, candidate: Candidate) -> Contents:
        """Run between the hooks as Triton does, but look before `restore_value` undoes it."""
        self._clones.reset(self._blanked)
        tuner, config = self._tuner, self._configs[candidate]
        arguments = self._clones.arguments | config.all_kwargs()
        if config.pre_hook:
            config.pre_hook(arguments)
        tuner.pre_hook(arguments)
        try:
            tuner.fn.run(*self._args, **self._kwargs, **config.all_kwargs())
            self._wait()  # Pinned memory is compared on the host.
            result = self._clones.changes()
        except Exception as error:
            tuner.post_hook(arguments, exception=error)
            raise
        tuner.post_hook(arguments, exception=None)
        return result

    @contextmanager
    def _attempt(self, candidate: Candidate, number: ErrorNumber) -> Iterator[None]:
        """Note an exception as the candidate's failure."""
        self._announce([candidate])
        try:
            yield
            self._wait()
        except (torch.OutOfMemoryError, MemoryError):
            raise  # No config is to blame.
        except Exception as error:
            if isinstance(error, triton.OutOfResources):
                number = ErrorNumber.INVALID_CONFIG
            # A compiler's message ends with the cause, after the source.
            cause = str(error).strip()[-500:]
            outcome = Outcome(error=number, message=f"{type(error).__name__}: {cause}")
            try:
                self._wait()
            except RuntimeError:
                raise DeviceLost(candidate, outcome) from error
            self.failures[candidate] = outcome
            self.first_exception = self.first_exception or error
        self._announce([])

    def _wait(self) -> None:
        device.synchronize(self._is_interpreted)
        for place in {each.device for each in self._clones.originals}:
            torch.get_device_module(place).synchronize(place)
