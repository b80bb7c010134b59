"""A runner routes a module's `forward` through the backend, and survives copying and pickling.

Saved models refer to `Runner`, `Settings` and `forward` by name.
"""

import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import fx, nn
from torch.autograd import forward_ad

from autotune.torch.backend import compile_with
from autotune.torch.backend.options import Options

_running: ContextVar["Runner"] = ContextVar("running")
_serial_numbers = count()


class Settings(NamedTuple):
    """These are the keywords of `optimize` that the backend takes as options."""

    logs: tuple[str, ...] = ()
    require: str | None = None
    freeze: bool = False
    target: str | None = None
    precision: str | None = None
    weights: str | None = None

    @staticmethod
    def of_joined(logs: str) -> "Settings":
        """`logs` is a list of paths, joined as in AUTOTUNE_LOGS."""
        return Settings(tuple(filter(None, logs.split(os.pathsep))))

    def options(self) -> Options:
        # A saved model may have moved to a machine that lacks its logs.
        logs = [log for log in self.logs if Path(log).exists()]
        return Options.of(self._asdict() | {"logs": logs})


class Runner:
    """A runner compiles one module at its first call. A copy of it starts with nothing compiled."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.settings,)

    def run(self, module: Any, patched: Any, arguments: Any, keywords: Any) -> Any:
        token, restore = _running.set(self), self._configure_dynamo()
        try:
            return self._compiled(module, patched, arguments, keywords)
        finally:
            restore()
            _running.reset(token)

    @cached_property
    def options(self) -> Options:
        return self.settings.options()

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        # Dynamo compiles one code object only eight times, so each module gets its own.
        code = _call.__code__.replace(co_name=f"optimized_{next(_serial_numbers)}")
        return torch.compile(FunctionType(code, globals()), backend=_backend)

    @cached_property
    def _configure_dynamo(self) -> Any:
        """By default Dynamo misses hooks that are added later, and replaces NumPy's generator."""
        changes: Any = {"skip_nnmodule_hook_guards": False, "trace_numpy": False}
        return torch._dynamo.config._make_closure_patcher(**changes)


def attach(module: nn.Module, settings: Settings) -> None:
    """Make the module's calls run on the backend. It keeps its class and its state."""
    wrapper: Any = partial(forward, Runner(settings), vars(module).get("forward"), module)
    wrapper.__wrapped__ = module.forward  # torch.export reads its signature
    vars(module)["forward"] = wrapper


def detach(module: nn.Module) -> None:
    """Undo `attach`, or what an earlier release did in its place."""
    wrapper = vars(module).get("forward")
    if isinstance(wrapper, partial) and wrapper.func.__module__.startswith("autotune.torch."):
        del module.forward
        if wrapper.func is forward and (patched := wrapper.args[1]):
            module.forward = patched


def forward(runner: Runner, patched: Any, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """`patched` is a `forward` that the user had set on the instance, if there was one."""
    if _is_traced():
        return _call(module, patched, arguments, keywords)
    return runner.run(module, patched, arguments, keywords)


def _is_traced() -> bool:
    """Return whether a compiler, an exporter or a transform needs to see PyTorch's operators."""
    return (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or fx._symbolic_trace.is_fx_symbolic_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0  # Dynamo would give the frame up for good.
        or forward_ad._current_level >= 0
    )


def _call(self: Any, patched: Any, arguments: Any, keywords: Any) -> Any:
    """The module is called `self`, which `module_path` leaves out of its children's names."""
    if patched is not None:
        return patched(*arguments, **keywords)
    return type(self).forward(self, *arguments, **keywords)


def _backend(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    return compile_with(_per_runner, module, examples)


def _per_runner(aten: fx.GraphModule, weights: list[int]) -> Callable[..., Any]:
    """After a graph break, models of one class share Dynamo's graphs, but not their options."""
    from autotune.torch.backend.captured import CapturedGraph

    graphs: WeakKeyDictionary[Runner, CapturedGraph] = WeakKeyDictionary()

    def run(*inputs: Any) -> Any:
        if (runner := _running.get()) not in graphs:
            graphs[runner] = CapturedGraph(aten, weights, runner.options)
        return graphs[runner](*inputs)

    return run
