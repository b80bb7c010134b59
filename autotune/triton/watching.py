"""This module makes ordinary workloads of the launches of tuned kernels, for `bench` and `tune`."""

import importlib
import inspect
import runpy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial, reduce
from typing import Any

import triton

from autotune.errors import Error
from autotune.ops.user.function import Call, Function
from autotune.space import Config
from autotune.triton.agreement import tolerances
from autotune.triton.autotuner import WATCHER, Autotuner
from autotune.triton.clones import Clones
from autotune.triton.config_list import TritonConfigs
from autotune.triton.triton_cache import seconds_of

_being_read: list[str] = []


def workloads(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Function]:
    """Call a function once, and return a workload for each key at which it launches a kernel."""
    found: dict[str, Function] = {}

    def watch(tuner: Autotuner, given: Sequence[Any], named: dict[str, Any]) -> None:
        book = tuner.logbook(given, named)
        if book.workload.key not in found:
            call = _call(tuner, book.configs, given, named)
            found[book.workload.key] = replace(book.workload, call=call)

    token = WATCHER.set(watch)
    try:
        function(*args, **kwargs)
    finally:
        WATCHER.reset(token)
    if not found:
        name = getattr(function, "__name__", function)
        raise Error(f"{name} launched no kernel that autotune.triton tunes among several configs")
    return list(found.values())


def _call(
    tuner: Autotuner, configs: TritonConfigs, args: Sequence[Any], kwargs: dict[str, Any]
) -> Call:
    clones = Clones(dict(zip(tuner.arg_names, args, strict=False)) | kwargs)
    shares = tolerances(clones.regions, tuner.settings.tolerance)
    launch = _Launch(tuner, [configs[each] for each in configs.candidates])
    # `do_bench` repeats a call on the same tensors, which a kernel with these hooks cannot bear.
    has_clock = tuner.has_own_clock and not (tuner.restore_value or tuner.user_defined_post_hook)
    return Call(
        launch,
        kwargs=clones.arguments,
        tolerance={each.argument: shares[each] for each in sorted(shares, key=shares.__getitem__)},
        timer=partial(_Launch.time, launch) if has_clock else None,
    )


class _Launch:
    """This runs a kernel with the config whose values are among its keyword arguments."""

    def __init__(self, tuner: Any, configs: list[Any]) -> None:
        self._tuner, self._listed, self._configs = tuner, configs, TritonConfigs(configs)

    def __call__(self, /, **kwargs: Any) -> None:
        values = {name: kwargs.pop(name) for name, _ in self._configs.knobs}
        config = self._configs[self._configs.candidate(values)]
        arguments = kwargs | config.all_kwargs()
        if config.pre_hook:
            config.pre_hook(arguments)
        self._tuner.pre_hook(arguments, reset_only=True)
        self._tuner.fn.run(**arguments)

    def time(self, call: Callable[[], Any], config: Config) -> float:
        return seconds_of(self._tuner.do_bench(call, quantiles=(0.5, 0.2, 0.8)))

    def __reduce__(self) -> Any:
        """Triton's kernels cannot be pickled, so another process reads the kernel's file."""
        function = self._tuner.base_fn
        if _being_read:  # Each worker would start another.
            cure = 'so put its tuning under `if __name__ == "__main__":`'
            raise Error(f"workers must read {_being_read[-1]}, {cure}")
        if "<" in function.__qualname__:
            raise Error(f"a worker cannot find {function.__qualname__}; define it in a module")
        is_script = function.__module__ in ("__main__", "<run_path>")
        home = inspect.getfile(function) if is_script else function.__module__
        return _found, (home, is_script, function.__qualname__, self._listed)


@cache
def _defined_in(home: str, is_script: bool) -> dict[str, Any]:
    _being_read.append(home)
    try:
        return runpy.run_path(home) if is_script else vars(importlib.import_module(home))
    finally:
        _being_read.pop()


def _found(home: str, is_script: bool, name: str, configs: list[Any]) -> _Launch:
    first, *rest = name.split(".")
    kernel = reduce(getattr, rest, _defined_in(home, is_script).get(first))
    while not isinstance(kernel, triton.runtime.Autotuner):
        if not isinstance(kernel, triton.KernelInterface):
            raise Error(f"a worker cannot find the decorated kernel {name} in {home}")
        kernel = kernel.fn
    return _Launch(kernel, configs)
