"""A captured graph is compiled for each set of weights and sizes that it is called with."""

import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from autotune.devices.device import Buffer
from autotune.torch.backend.explanation import Explanation, note
from autotune.torch.backend.options import Options
from autotune.torch.backend.partition import partitioned
from autotune.torch.backend.recording import Recording
from autotune.torch.stamp import Stamp

MOST_SIZES = 16  # Without a limit, a decoder would compile for each new token.
SETTLED_CALLS = 16  # Weights that change sooner than this were not worth packing.
MOST_WASTED = 3  # After this many such packings in a row, PyTorch runs the graph.

_TOO_MANY_SIZES = f"it is compiled for {MOST_SIZES} other sizes"
_UNSETTLED = "its weights keep changing"
_IN_CUDA_GRAPH = 'a CUDA graph cannot notice changed weights; pass options={"freeze": True}'


class _Compiled(NamedTuple):
    """This is the graph as compiled for one set of sizes."""

    run: Callable[..., Any]
    explanation: Explanation
    stamp: Stamp  # It covers the weights that schedules hold. PyTorch reads the others in place.
    is_pure: bool


@dataclass
class _Packed:
    """This holds all that is compiled and packed from one set of weights."""

    stamp: Stamp
    watchers: list[weakref.ref[Tensor]]
    calls: int = 0
    by_sizes: dict[object, _Compiled] = field(default_factory=dict)
    constants: dict[str, dict[str, Buffer]] = field(default_factory=dict)  # by device, then name


class CapturedGraph:
    """Dynamo passes the weights with each call, and modules of one class share a graph."""

    def __init__(self, module: fx.GraphModule, weights: list[int], options: Options) -> None:
        self._module, self._options = module, options
        self._input_count = len(module.graph.find_nodes(op="placeholder"))
        self._packed: dict[tuple[int, ...], _Packed] = {}  # by the weights' ids
        self._choose_weights(weights)
        self._wasted = 0
        self._lock = threading.Lock()

    def __call__(self, *inputs: Any) -> Any:
        if self._weights and not self._options.freeze and _is_capturing():
            _warn_of_capture()
            return self._run_in_pytorch(_IN_CUDA_GRAPH, inputs)
        with self._lock:
            compiled = self._packed_for(inputs).by_sizes.get(self._sizes(inputs))
        if compiled is None:
            return self._run_new(inputs)
        compiled.stamp.start_comparing()
        try:
            # A pure graph is queued before the verdict is in, so that a GPU is never left idle.
            may_run = compiled.is_pure or compiled.stamp.finish_comparing()
            results = compiled.run(*inputs) if may_run else None
        finally:
            is_current = compiled.stamp.finish_comparing()
        if not is_current:
            return self._run_new(inputs)
        note(compiled.explanation)
        return results

    def _run_new(self, inputs: Sequence[Any]) -> Any:
        """Run with sizes or weights that nothing has been compiled for."""
        with self._lock:
            packed, sizes = self._packed_for(inputs, is_counted=False), self._sizes(inputs)
            is_full = sizes not in packed.by_sizes and len(packed.by_sizes) >= MOST_SIZES
            if not is_full and not packed.stamp.has_same_values():
                self._drop(tuple(id(inputs[position]) for position in self._weights))
                packed = self._packed_for(inputs)
            is_unsettled = self._wasted >= MOST_WASTED and packed.calls < SETTLED_CALLS
            if not is_full and not is_unsettled:
                return self._compile_and_run(packed, sizes, inputs)
        return self._run_in_pytorch(_TOO_MANY_SIZES if is_full else _UNSETTLED, inputs)

    def _compile_and_run(self, packed: _Packed, sizes: object, inputs: Sequence[Any]) -> Any:
        recording = Recording(self._module, inputs, self._weights)
        run, explanation = partitioned(recording, self._options, packed.constants)
        held = recording.held_weights()
        stamp = packed.stamp.only([n for n, each in enumerate(self._weights) if each in held])
        packed.by_sizes[sizes] = _Compiled(run, explanation, stamp, recording.is_pure)
        note(explanation)
        # Random numbers must not be drawn twice, nor a user's operator run twice.
        return run(*inputs) if recording.is_pure else recording.results

    def _run_in_pytorch(self, reason: str, inputs: Sequence[Any]) -> Any:
        note(Explanation(left={"(a graph)": reason}))
        return self._module(*inputs)

    def _sizes(self, inputs: Sequence[Any]) -> object:
        return tuple([_dynamic_sizes(inputs[position]) for position in self._others])

    def _packed_for(self, inputs: Sequence[Any], *, is_counted: bool = True) -> _Packed:
        weights = [inputs[position] for position in self._weights]
        packed = self._packed.get(key := tuple(map(id, weights)))
        if packed is None and not all(map(_is_watchable, weights)):
            self._choose_weights([n for n in self._weights if _is_watchable(inputs[n])])
            return self._packed_for(inputs)
        if packed is None or not packed.stamp.is_of(weights):
            self._drop(key)
            watchers = [weakref.ref(each, lambda _: self._drop(key)) for each in weights]
            stamp = Stamp(weights, freeze=self._options.freeze)
            packed = self._packed[key] = _Packed(stamp, watchers)
        packed.calls += is_counted
        if packed.calls == SETTLED_CALLS:
            self._wasted = 0
        return packed

    def _choose_weights(self, positions: list[int]) -> None:
        self._weights, self._packed = positions, {}
        self._others = sorted({*range(self._input_count)} - {*positions})

    def _drop(self, key: tuple[int, ...]) -> None:
        if (packed := self._packed.pop(key, None)) and packed.by_sizes:
            self._wasted += packed.calls < SETTLED_CALLS


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@cache
def _warn_of_capture() -> None:
    logging.getLogger("autotune").warning("autotune: PyTorch runs a graph, as %s", _IN_CUDA_GRAPH)


def _is_watchable(given: Any) -> bool:
    """Return whether a `Stamp` would notice a change to the input's values."""
    is_plain = type(given) in (Tensor, nn.Parameter) and given.layout == torch.strided
    return is_plain and not given.is_nested and (given.is_cpu or given.is_cuda)


def _dynamic_sizes(given: Any) -> object:
    """Return what may differ between calls of a graph with dynamic shapes."""
    if isinstance(given, Tensor):
        return (given.shape, given.stride()) if given.layout == torch.strided else given.shape
    return given if isinstance(given, int | float) else None
