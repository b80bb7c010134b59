"""This pass stores a tensor between layers in bfloat16, on a CPU whose products round to that.

It costs no accuracy where every reader would round the tensor anyway. The result of a layer that
has little arithmetic for each output is also narrowed for residual sums, pools and depthwise
layers, since memory is what those wait for. Whatever a norm or a softmax reads stays in float32,
and so does a transformer's residual stream.

No choice depends on a tensor's size, so an error that was measured at one size holds at others.
"""

import math
from functools import cache, partial
from typing import Any

from autotune.errors import Error
from autotune.extent import at, is_at_least, symbols_in
from autotune.graph.network import Call, Network
from autotune.ops.convolution import Convolution
from autotune.ops.elementwise import Elementwise
from autotune.ops.epilogue import Fusable
from autotune.ops.narrowing import Narrowable
from autotune.ops.pooling import Pool
from autotune.ops.products import Dense, Product
from autotune.ops.scaled_attention import StridedAttention
from autotune.ops.separable import SeparableConv2d
from autotune.ops.workload import Workload
from autotune.target import Target
from autotune.templates import Template, templates_for

_SHORT_SUM = 192  # A matrix unit adds up so many products in less time than their result travels.
_SHORT_ROW = 7  # So few neighbours, such as a pixel's colours, are rounded without vectors.
_TYPICAL_SIZE = 64  # for a symbol


def narrow_storage(network: Network, target: Target) -> None:
    if target.is_cpu and any(_may_round(call.workload) for call in network.calls):
        _Narrowing(network, target).run()


class _Narrowing:
    def __init__(self, network: Network, target: Target) -> None:
        self._network, self._leader = network, cache(partial(_leader, target=target))

    def run(self) -> None:
        """Readers are settled first, since a copy can read bfloat16 if it writes that."""
        network, readers, narrow = self._network, self._network.readers(), {}
        for writer in reversed(network.calls):
            if None in readers[writer.output]:
                continue
            uses = {call: _names(call, writer.output) for call in readers[writer.output] if call}
            if self._pays(writer, uses) and self._narrow({writer: ["out"], **uses}):
                narrow[writer.output] = network.buffers[writer.output]._replace(dtype="bfloat16")
        network.buffers = network.buffers | narrow
        network.values = {
            name: view._replace(dtype="bfloat16") if view.buffer in narrow else view
            for name, view in network.values.items()
        }

    def _pays(self, writer: Call, uses: dict[Call, list[str]]) -> bool:
        if _has_short_rows(writer.workload):
            return False
        reads = [(call.workload, name) for call, names in uses.items() for name in names]
        lossy = [each for each in reads if not self._rounds_input(*each)]
        if not lossy:
            return True
        waits = _has_short_sums(writer.workload) and self._rounds(writer.workload)
        return waits and all(self._tolerates(*each) for each in lossy)

    def _rounds(self, workload: Workload) -> bool:
        leader = self._leader(workload, _TYPICAL_SIZE) if _may_round(workload) else None
        return leader is not None and leader.precision == "bfloat16"

    def _rounds_input(self, workload: Workload, name: str) -> bool:
        if isinstance(workload, StridedAttention) and name == "query":
            # It is rounded after it is scaled, which only a power of two leaves the same.
            return math.frexp(workload.scale)[0] == 0.5 and self._rounds(workload)
        if isinstance(workload, Fusable):
            return name in workload.main_inputs and self._rounds(workload)
        return _only_selects(workload) and workload.output.dtype == "bfloat16"

    def _tolerates(self, workload: Workload, name: str) -> bool:
        if isinstance(workload, Fusable) and name in workload.operands:
            return self._rounds(workload)
        is_depthwise = isinstance(workload, Convolution) and workload.is_depthwise
        return is_depthwise or isinstance(workload, Pool | SeparableConv2d)

    def _narrow(self, names: dict[Call, list[str]]) -> bool:
        """Narrow these tensors of each call, unless a call would lose its best template."""
        narrowed: dict[Call, Workload] = {}
        for call, chosen in names.items():
            workload = call.workload
            if not isinstance(workload, Narrowable) or not workload.can_narrow(*chosen):
                return False
            narrowed[call] = workload.narrowed(*chosen)
            # With symbols, a decoder's single row has a kernel of its own.
            has_thin = isinstance(workload, Product | StridedAttention)
            for size in [_TYPICAL_SIZE, 1] if has_thin else [_TYPICAL_SIZE]:
                before, after = self._leader(workload, size), self._leader(narrowed[call], size)
                if not before or type(before) is not type(after):
                    return False
        for call, workload in narrowed.items():
            call.workload = workload
        return True


def _leader(workload: Workload, size: int, target: Target) -> Template[Any] | None:
    """Return the template that is used without records, if every symbol has this size."""
    try:
        offered = {each.name for each in templates_for(workload, target)}
        sized = at(workload, dict.fromkeys(symbols_in(workload), size))
        return next((t for t in templates_for(sized, target) if t.name in offered), None)
    except Error:  # Scheduling reports a workload that has no kernel.
        return None


def _names(call: Call, buffer: str) -> list[str]:
    given = zip(call.workload.inputs, call.arguments, strict=True)
    return [name for name, each in given if each == buffer]


def _may_round(workload: Workload) -> bool:
    return getattr(workload, "precision", None) == "bfloat16"


def _only_selects(workload: Workload) -> bool:
    """Rounding the input of a copy or a maximum is the same as rounding its output."""
    if isinstance(workload, Pool):
        return workload.reducer == "max"
    return isinstance(workload, Elementwise) and not workload.steps


def _has_short_rows(workload: Workload) -> bool:
    tensors = workload.operands if isinstance(workload, Elementwise) else [workload.output]
    return any(is_at_least(_SHORT_ROW, each.shape[-1]) for each in tensors)


def _has_short_sums(workload: Workload) -> bool:
    if isinstance(workload, Convolution):
        return is_at_least(_SHORT_SUM, workload.geometry.channels * workload.geometry.taps)
    return isinstance(workload, Dense) and is_at_least(_SHORT_SUM, workload.sizes.k)
