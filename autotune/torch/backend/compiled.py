"""A partition is a run of supported operators, compiled to a schedule on PyTorch's tensors."""

from collections.abc import Collection, Sequence
from weakref import WeakSet

import torch
from torch import Tensor, fx

from autotune import devices
from autotune.devices.device import Buffer
from autotune.dispatch.advice import notify_untuned
from autotune.extent import NeedsSize, Sizes, at, evaluator
from autotune.forking import new_lock
from autotune.graph.lowering import finish, unfinished
from autotune.runtime.executor import NO_SIZES
from autotune.torch.backend.autocast import with_autocast
from autotune.torch.backend.explanation import Explanation
from autotune.torch.backend.in_place import InPlaceLinker, gemvs_of_inputs
from autotune.torch.backend.options import Options
from autotune.torch.backend.recording import Layout, Recording, module_path
from autotune.torch.backend.translation import Translation
from autotune.torch.backend.writer import held_as
from autotune.torch.tensors import as_array, beside_pytorch

_HINT = (
    "found = autotune.torch.explain(compiled, *inputs); "
    "autotune.tune(found.workloads, found.target, trials=600)"
)

# These are the living partitions, by device. Dynamo makes several graphs of one module, so a new
# partition looks among them for its packed weights, which are named after their contents.
Sharing = dict[str, "WeakSet[Partition]"]
_sharing_lock = new_lock()


class Partition:
    def __init__(
        self,
        recording: Recording,
        nodes: Sequence[fx.Node],
        views: Collection[fx.Node],
        outputs: Sequence[fx.Node],
        options: Options,
        sharing: Sharing,
    ) -> None:
        translation = Translation(recording, nodes, views)
        self.inputs = translation.inputs
        self._input_orders = [_permutation(recording.layouts[node]) for node in self.inputs]
        self._outputs = [recording.layouts[node] for node in outputs]
        self._held_outputs = [each._replace(dtype=held_as(each.dtype)) for each in self._outputs]
        dtypes = {recording.layouts[node].dtype for node in (*self.inputs, *outputs)}
        self._converts = any(held_as(each) != each for each in dtypes)
        self._output_orders = list(map(_permutation, self._outputs))
        self._place = self._outputs[0].device
        target, info = options.device_for(self._place)
        self._device = devices.open_device(info)
        network = unfinished(translation.finish(outputs), target)
        # Even a graph's last results may be compared next: Dynamo can split a model at any call.
        compared = [view.buffer for view in network.outputs.values()]
        numerics = with_autocast(options.numerics, recording, nodes)
        finish(network, target, numerics, compared)
        self._is_autocast = bool(numerics.layers)
        network.example = recording.example
        for extent, reason in network.conditions.items():
            if at(extent, recording.example) < 0:
                raise NeedsSize(reason)

        with _sharing_lock:
            others = sharing.setdefault(info.id, WeakSet())
            shared = {name: x for each in others for name, x in each._constants.items()}
        linker = InPlaceLinker(target, info, options.sources, options.require, constants=shared)
        gemvs = gemvs_of_inputs(network) if target.kind.name == "llvm" else []
        linker.unpacked, weights = {c.workload for c in gemvs}, {c.arguments[1] for c in gemvs}
        self._streamed = [n for n, x in enumerate(network.inputs.values()) if x.buffer in weights]
        hint = f"{_HINT}, on a model compiled without require"
        self._executor = linker.executor(lambda: network, hint)
        schedule = self._executor.schedule
        self._constants: dict[str, Buffer] = {name: shared[name] for name in schedule.constants}
        with _sharing_lock:
            others.add(self)
        self.conditions, self._target = schedule.conditions, target
        self._paths = {node.name: module_path(node) for node in nodes}
        if {"adapted", "default"} & {step.origin for step in schedule.steps}:
            notify_untuned("some of the model's steps are untuned", _HINT)

    def explanation(self, sizes: Sizes) -> Explanation:
        """The workloads have these sizes in the place of symbols, so that they can be tuned."""
        explanation, paths = Explanation(1, target=self._target), self._paths
        explanation.is_autocast = self._is_autocast
        for step in self._executor.schedule.steps:
            if at(step.runs, sizes):
                explanation.workloads.append(at(step.workload, sizes))
                explanation.origins.append(step.origin)
                explanation.modules.append(next((paths[n] for n in step.nodes if n in paths), ""))
        return explanation

    def run(self, *tensors: Tensor, sizes: Sizes = NO_SIZES) -> list[Tensor]:
        if not self._converts:
            return self._run(tensors, sizes)
        results = self._run([each.to(held_as(each.dtype)) for each in tensors], sizes)
        return [x.to(layout.dtype) for x, layout in zip(results, self._outputs, strict=True)]

    def _run(self, tensors: Sequence[Tensor], sizes: Sizes) -> list[Tensor]:
        size = evaluator(sizes)
        results = [
            torch.empty_strided([*map(size, shape)], [*map(size, steps)], dtype=dtype, device=place)
            for shape, steps, dtype, place in self._held_outputs
        ]
        with beside_pytorch(self._device, self._place):
            inputs = self._as_buffers(tensors, self._input_orders)
            # A weight that is mapped from a safetensors file may start at any byte. A GEMV's loads
            # allow that, but the executor would copy such an array.
            for position in self._streamed:
                inputs[position] = self._device.mirror(inputs[position], copy=False)
            self._executor.run_into(inputs, self._as_buffers(results, self._output_orders), sizes)
        return results

    def _as_buffers(self, tensors: Sequence[Tensor], orders: list[list[int]]) -> list[Buffer]:
        pairs = zip(tensors, orders, strict=True)
        arrays = [as_array(x.permute(order) if order else x) for x, order in pairs]
        return arrays if self._place.type == "cpu" else list(map(self._device.buffer_of, arrays))


def _permutation(layout: Layout) -> list[int]:
    """Return the order of the axes in memory, or nothing if it is row-major."""
    return [] if layout.order == sorted(layout.order) else layout.order
