"""This is Triton's `Autotuner`, with another way to choose the config for a new key."""

import copy
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
import triton
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources, PTXASError

from autotune.errors import Error
from autotune.search.search_space import Candidate
from autotune.triton import device, handover, source
from autotune.triton.choosing import Tuning
from autotune.triton.config_list import TritonConfigs
from autotune.triton.key import Key
from autotune.triton.knowledge import Knowledge
from autotune.triton.logbook import Logbook
from autotune.triton.settings import Settings

# While `workloads` runs a function, this is told of each launch, and nothing is timed.
WATCHER: ContextVar[Callable[..., None] | None] = ContextVar("watcher", default=None)

_CANNOT_LAUNCH = OutOfResources, CompilationError, PTXASError  # These come before anything runs.
_RANKED = 256  # Dynamo traces through this many configs at most.
_DTYPE_NAMES: dict[Any, str] = {}


class Autotuner(triton.runtime.Autotuner):  # type: ignore[misc]
    def __init__(self, fn: Any, settings: Settings, **tritons: Any) -> None:
        super().__init__(fn, fn.arg_names, **tritons)
        self.settings, self._is_interpreted = settings, source.is_interpreted(fn)
        self._unpruned = TritonConfigs([])
        self.reads_tritons_cache = tritons["cache_results"] or triton.knobs.autotuning.cache
        self.has_own_clock = bool(tritons["do_bench"]) or not self._is_interpreted
        if not self.has_own_clock:
            self._do_bench = device.by_the_clock
        self._pruning: tuple[Any, Any] = self.early_config_prune, self.perf_model  # type: ignore[has-type]
        if len(self.configs) > 1:
            self.early_config_prune = handover.pruner(
                self._shortlist, self.keys, *self._pruning, self.configs_top_k
            )
            self.perf_model = None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if len(self.configs) == 1:
            return self._launch(self.configs[0], args, kwargs)
        arguments = dict(zip(self.arg_names, args, strict=False), **kwargs)
        # This is Triton's own key, for those who read or clear `cache`.
        values = [arguments[name] for name in self.keys if name in arguments]
        for value in arguments.values():
            if type(value) is not int and hasattr(value, "dtype"):
                dtype = value.dtype
                values.append(_DTYPE_NAMES.get(dtype) or _DTYPE_NAMES.setdefault(dtype, str(dtype)))
        config = self.cache.get(key := tuple(values))
        if config is not None and WATCHER.get() is None:
            return self._launch(config, args, kwargs)
        first_run = self._first_run
        if "torch._dynamo" in sys.modules:  # After a graph break, Dynamo would compile the tuner.
            first_run = torch.compiler.disable(first_run)
        return first_run(key, args, kwargs)

    def prune_configs(self, kwargs: dict[str, Any]) -> list[Any]:
        return self._pruned(self.nargs, kwargs)

    def warmup(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Compile the configs as Triton does, but no more of them than a search would time."""
        book = self.logbook(args, kwargs)
        likeliest = set(Knowledge(book).ranked()[: self.settings.trials])
        chosen = [book.configs[each] for each in book.configs.candidates if each in likeliest]
        return [self.fn.warmup(*args, **kwargs, **config.all_kwargs()) for config in chosen]

    def logbook(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Logbook:
        named = dict(zip(self.arg_names, args, strict=False))
        arguments = named | kwargs
        dtypes = {name: each.dtype for name, each in arguments.items() if hasattr(each, "dtype")}
        configs, kept = self.unpruned(), self._pruned(named, kwargs)
        configs = configs if configs.holds(kept) else TritonConfigs(kept)
        return Logbook(self, self._key(arguments, dtypes), configs, arguments.values())

    def unpruned(self) -> TritonConfigs:
        if not self._unpruned.holds(self.configs):  # Libraries replace `configs` at run time.
            self._unpruned = TritonConfigs(self.configs)
        return self._unpruned

    def _key(self, arguments: Mapping[str, Any], dtypes: Mapping[str, Any]) -> Key:
        return Key.of(self.keys, arguments, [dtypes[n] for n in self.arg_names if n in dtypes])

    def _launch(self, config: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.best_config, options = config, config.all_kwargs()
        if config.pre_hook is not None:
            config.pre_hook({**dict(zip(self.arg_names, args, strict=False)), **kwargs, **options})
        return self.fn.run(*args, **kwargs, **options)

    def _first_run(self, key: tuple[Any, ...], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if twice := kwargs.keys() & {name for each in self.configs for name in each.kwargs}:
            raise ValueError(f"the call gives {', '.join(sorted(twice))}, which the configs set")
        if watch := WATCHER.get():
            watch(self, args, kwargs)
        started, book = time.monotonic(), self.logbook(args, kwargs)
        measures = self.settings.measure and book.configs.size > 1
        # Such a call can time nothing, so a later one is to choose.
        is_provisional = (
            watch
            or kwargs.get("warmup")
            or (measures and device.is_capturing(self._is_interpreted))
        )
        options, timings = self._options(book, measures and not is_provisional, args, kwargs)
        self.bench_time = time.monotonic() - started
        for config in map(book.configs.__getitem__, options):
            if book.configs.size > 1 and not is_provisional:  # Triton does this at each new key.
                arguments = dict(zip(self.arg_names, args, strict=False))
                self.pre_hook({**arguments, **kwargs, **config.all_kwargs()}, reset_only=True)
            try:
                result = self._launch(config, args, kwargs)
                break
            except _CANNOT_LAUNCH:  # Another GPU's best may not fit this one.
                if config is book.configs[options[-1]]:
                    raise
        if not is_provisional:
            self.cache[key] = config
            self._report(key, {book.configs[each]: timing for each, timing in timings.items()})
        return result

    def _options(
        self, book: Logbook, measures: bool, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Candidate], dict[Candidate, Any]]:
        """Return the configs to launch, of which the first that can will run, and any timings."""
        if measures:
            tuning = Tuning(self, book, (args, kwargs))
            try:
                return [tuning.choose()], tuning.timings
            except (torch.OutOfMemoryError, MemoryError):
                cause = "there is no memory for clones of its tensors"
                warnings.warn(f"{book.workload} is not tuned, since {cause}", stacklevel=1)
        return Knowledge(book).ranked()[:_RANKED], {}

    def _pruned(self, named: dict[str, Any], kwargs: dict[str, Any]) -> list[Any]:
        """Return what the user's `prune_configs_by` leaves, by the installed Triton's rules."""
        plain = copy.copy(self)
        plain.nargs, (plain.early_config_prune, plain.perf_model) = named, self._pruning
        if not (kept := list(triton.runtime.Autotuner.prune_configs(plain, kwargs))):
            raise Error(f"prune_configs_by leaves no config of {self.base_fn.__name__}")
        return kept

    def _shortlist(
        self, values: handover.Pairs, dtypes: handover.Pairs
    ) -> tuple[tuple[int, ...], int]:
        """Keep the recorded config alone, or else as many as a search would time."""
        configs = self.unpruned()
        known = Knowledge(Logbook(self, self._key(dict(values), dict(dtypes)), configs))
        # Dynamo drops these two when it prunes, so Inductor's trials would spoil the tensors.
        can_time = self.settings.measure and not (self.reset_to_zero or self.restore_value)
        if not can_time or known.winner() or known.shared_winner():
            ranked, count = known.ranked(), 1
        else:
            ranked, count = known.varied(), self.settings.trials
        numbers = {id(config): number for number, config in enumerate(self.configs)}
        return tuple(numbers[id(configs[each])] for each in ranked[: max(count, _RANKED)]), count

    def _report(self, key: tuple[Any, ...], timings: dict[Any, Any]) -> None:
        """Tell those who watch Triton's autotuner."""
        self.configs_timings, best = timings, self.cache[key]
        if triton.knobs.autotuning.print and timings:
            took = f"{len(timings)} configs in {self.bench_time:.2f} s"
            print(f"{self.base_fn.__name__} at {key}: timed {took}; the best is {best}")
        if listener := getattr(triton.knobs.autotuning, "listener", None):  # Triton 3.6 has none.
            listener(
                fn=source.innermost(self),
                key=key,
                best_config=best,
                configs_timings=timings,
                duration=self.bench_time if timings else None,
                cache_hit=not timings,
            )
