"""A captured graph is compiled for each set of weights that it is called with.

It is compiled once for all the sizes that Dynamo leaves symbolic or, failing that, for each.
"""

import logging
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from autotune.extent import NeedsSize, Sizes
from autotune.torch.backend.compiled import Sharing
from autotune.torch.backend.compiling import for_every_size
from autotune.torch.backend.explanation import Explanation, is_noting, note
from autotune.torch.backend.in_place import is_read_in_place
from autotune.torch.backend.options import Options
from autotune.torch.backend.partition import PartitionedGraph
from autotune.torch.backend.recording import Recording
from autotune.torch.backend.symbols import Symbols
from autotune.torch.stamp import Stamp

MOST_ATTEMPTS = 4  # at compiling for every size; each takes its conditions from another call
MOST_SIZES = 16  # Without a limit, a decoder would compile for each new token.
SETTLED_CALLS = 16  # Weights that change sooner than this were not worth packing.
MOST_WASTED = 3  # After this many such packings in a row, PyTorch runs the graph.

_TOO_MANY_SIZES = f"it is compiled for {MOST_SIZES} other sizes"
_UNSETTLED = "its weights keep changing"
_IN_CUDA_GRAPH = 'a CUDA graph cannot notice changed weights; pass options={"freeze": True}'

_sharing: Sharing = {}


class _Compiled(NamedTuple):
    """This is the graph as compiled for one set of sizes, or for all that meet its conditions."""

    graph: PartitionedGraph
    is_symbolic: bool
    stamp: Stamp  # It covers the weights that schedules hold. PyTorch reads the others in place.
    is_pure: bool

    def run(self, inputs: Sequence[Any], sizes: Sizes) -> Any:
        return self.graph(*inputs, sizes) if self.is_symbolic else self.graph(*inputs)


@dataclass
class _Packed:
    """This holds all that is compiled and packed from one set of weights."""

    stamp: Stamp
    watchers: list[weakref.ref[Tensor]]
    calls: int = 0
    by_sizes: dict[object, _Compiled] = field(default_factory=dict)
    symbolic: list[_Compiled] = field(default_factory=list)
    attempts: int = 0


class CapturedGraph:
    """Dynamo passes the weights with each call, and modules of one class share a graph."""

    def __init__(self, module: fx.GraphModule, weights: list[int], options: Options) -> None:
        self._module, self._options = module, options
        self._input_count = len(inputs := module.graph.find_nodes(op="placeholder"))
        if not (options.freeze or options.require or options.numerics.weights):
            weights = [n for n in weights if not is_read_in_place(inputs[n], options)]
        self._packed: dict[tuple[int, ...], _Packed] = {}  # by the weights' ids
        self._choose_weights(weights)
        self._wasted = 0
        self._symbols = Symbols(module)
        self._has_warned = False
        # Calls at sizes that are ready take only the first lock, which no compile holds.
        self._lock, self._compiling = threading.Lock(), threading.Lock()

    def __call__(self, *inputs: Any) -> Any:
        if self._weights and not self._options.freeze and _is_capturing():
            return self._run_in_pytorch(_IN_CUDA_GRAPH, inputs)
        sizes = self._symbols.sizes(inputs)
        with self._lock:
            packed = self._packed_for(inputs)
        if (compiled := self._ready(packed, inputs, sizes)) is None:
            return self._run_new(inputs, sizes)
        compiled.stamp.start_comparing()
        try:
            # A pure graph is queued before the verdict is in, so that a GPU is never left idle.
            may_run = compiled.is_pure or compiled.stamp.finish_comparing()
            results = compiled.run(inputs, sizes) if may_run else None
        finally:
            is_current = compiled.stamp.finish_comparing()
        if not is_current:
            return self._run_new(inputs, sizes)
        if is_noting():
            note(compiled.graph.explanation(sizes))
        return results

    def _ready(self, packed: _Packed, inputs: Sequence[Any], sizes: Sizes) -> _Compiled | None:
        for compiled in packed.symbolic:
            if not compiled.graph.unmet_condition(sizes):
                return compiled
        return packed.by_sizes.get(self._sizes(inputs))

    def _run_new(self, inputs: Sequence[Any], sizes: Sizes) -> Any:
        """Run with sizes or weights that nothing has been compiled for."""
        with self._compiling:
            with self._lock:
                packed = self._packed_for(inputs, is_counted=False)
            is_full = len(packed.by_sizes) >= MOST_SIZES and not self._ready(packed, inputs, sizes)
            if not is_full and not packed.stamp.has_same_values():
                with self._lock:
                    self._drop(tuple(id(inputs[position]) for position in self._weights))
                    packed = self._packed_for(inputs)
            is_unsettled = self._wasted >= MOST_WASTED and packed.calls < SETTLED_CALLS
            if not is_full and not is_unsettled:
                return self._compile_and_run(packed, inputs, sizes)
        return self._run_in_pytorch(_TOO_MANY_SIZES if is_full else _UNSETTLED, inputs)

    def _compile_and_run(self, packed: _Packed, inputs: Sequence[Any], sizes: Sizes) -> Any:
        recording = None
        if not (
            compiled := self._ready(packed, inputs, sizes)
        ):  # Another thread may have been first.
            recording = Recording(self._module, inputs, self._weights)
            symbolic = self._for_every_size(packed, recording, sizes) if sizes else None
            graph = symbolic or PartitionedGraph(recording, self._options, _sharing)
            held = [n for n, each in enumerate(self._weights) if each in graph.held_weights]
            compiled = _Compiled(graph, bool(symbolic), packed.stamp.only(held), recording.is_pure)
            if symbolic:
                packed.symbolic.append(compiled)
            else:
                packed.by_sizes[self._sizes(inputs)] = compiled
        if is_noting():
            note(compiled.graph.explanation(sizes))
        # Random numbers must not be drawn twice, nor a user's operator run twice.
        if recording and not recording.is_pure:
            return recording.results
        return compiled.run(inputs, sizes)

    def _for_every_size(
        self, packed: _Packed, recording: Recording, sizes: Sizes
    ) -> PartitionedGraph | None:
        """Return None if these sizes need a compile of their own, and say why."""
        reason = packed.symbolic[-1].graph.unmet_condition(sizes) if packed.symbolic else None
        if packed.attempts < MOST_ATTEMPTS:
            packed.attempts += 1
            try:
                return for_every_size(recording, self._symbols, sizes, self._options, _sharing)
            except NeedsSize as error:
                reason = str(error)
        if not self._has_warned:
            self._has_warned = True
            _warn(f"a graph is compiled again for each new size, because of {reason}")
        return None

    def _run_in_pytorch(self, reason: str, inputs: Sequence[Any]) -> Any:
        _warn_once(f"PyTorch runs a graph, as {reason}")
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
        if (packed := self._packed.pop(key, None)) and (packed.by_sizes or packed.symbolic):
            self._wasted += packed.calls < SETTLED_CALLS


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _warn(message: str) -> None:
    logging.getLogger("autotune").warning("autotune: %s", message)


_warn_once = cache(_warn)


def _is_watchable(given: Any) -> bool:
    """Return whether a `Stamp` would notice a change to the input's values."""
    is_plain = type(given) in (Tensor, nn.Parameter) and given.layout == torch.strided
    return is_plain and not given.is_nested and (given.is_cpu or given.is_cuda)


def _dynamic_sizes(given: Any) -> object:
    """Return what may differ between calls of a graph with dynamic shapes."""
    if isinstance(given, Tensor):
        return (given.shape, given.stride()) if given.layout == torch.strided else given.shape
    return given if isinstance(given, int | float) else None
