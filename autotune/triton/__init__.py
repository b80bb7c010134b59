"""`autotune` replaces `triton.autotune`: it needs fewer trials, checks results and keeps a log."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from autotune.errors import Error
from autotune.paths import PathLike

try:
    import torch  # noqa: F401
    import triton
except ModuleNotFoundError as error:
    cure = "pip install 'autotune-kernels[triton]'"
    raise Error(f"autotune.triton needs {error.name}; run: {cure}") from None

from autotune.triton.autotuner import Autotuner
from autotune.triton.configs import from_knobs
from autotune.triton.settings import Settings
from autotune.triton.watching import workloads

__all__ = ["autotune", "install", "workloads"]


def autotune(
    configs: Sequence[Any] | None = None,
    key: Sequence[str] | None = None,
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., Any] | None = None,
    post_hook: Callable[..., Any] | None = None,
    warmup: int | None = None,
    rep: int | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
    *,
    knobs: Mapping[str, Sequence[Any]] | None = None,
    restrict: Callable[[dict[str, Any]], bool] | None = None,
    trials: int = 32,
    log: PathLike | None = None,
    logs: PathLike | Iterable[PathLike] | None = None,
    tolerance: float | Mapping[str, float] | None = None,
    measure: bool = True,
) -> Callable[[Any], Autotuner]:
    """Decorate a `@triton.jit` kernel. The arguments before the star are `triton.autotune`'s.

    `knobs` stands for every combination of its values that `restrict` allows. A new key takes its
    record in `log` or `logs`, or else up to `trials` configs are checked and timed, and written
    to `log`. With `measure=False` nothing is timed, and the nearest record is taken.
    """
    settings = Settings(trials, log, logs, tolerance, measure)
    if key is None or isinstance(key, str):
        raise Error(f"key takes a list of the names of arguments, such as ['N'], not {key!r}")
    if knobs is not None and configs is not None:
        raise Error("give configs or knobs, not both")
    if restrict is not None and knobs is None:
        raise Error("restrict goes with knobs; for configs, use prune_configs_by")
    listed = configs if knobs is None else from_knobs(knobs, restrict)

    def decorate(kernel: Any) -> Autotuner:
        if not isinstance(kernel, triton.KernelInterface):
            raise Error("autotune.triton.autotune goes above @triton.jit")
        return Autotuner(
            kernel,
            settings,
            configs=listed,
            key=key,
            prune_configs_by=prune_configs_by,
            reset_to_zero=reset_to_zero,
            restore_value=restore_value,
            pre_hook=pre_hook,
            post_hook=post_hook,
            warmup=warmup,
            rep=rep,
            use_cuda_graph=use_cuda_graph,
            do_bench=do_bench,
            cache_results=cache_results,
        )

    return decorate


def install(
    *,
    trials: int = 32,
    log: PathLike | None = None,
    logs: PathLike | Iterable[PathLike] | None = None,
    tolerance: float | Mapping[str, float] | None = None,
    measure: bool = True,
) -> None:
    """Make `triton.autotune` ours, with these settings, for the modules imported from now on."""
    settings = Settings(trials, log, logs, tolerance, measure)
    # `triton.runtime.autotuner` is left alone: Dynamo wraps the configs that we chose with it.
    triton.autotune = triton.runtime.autotune = partial(autotune, **vars(settings))
