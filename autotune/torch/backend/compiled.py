"""A partition is a run of supported operators, compiled to a schedule on PyTorch's tensors."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, fx

from autotune import devices
from autotune.devices.device import Buffer
from autotune.dispatch.advice import notify_untuned
from autotune.graph.fusion.exact import protect
from autotune.graph.linking import Linker
from autotune.graph.lowering import lower
from autotune.torch.backend.explanation import Explanation
from autotune.torch.backend.options import Options
from autotune.torch.backend.recording import Recording, module_path
from autotune.torch.backend.translation import Translation
from autotune.torch.tensors import as_array, beside_pytorch

_HINT = (
    "found = autotune.torch.explain(compiled, *inputs); "
    "autotune.tune(found.workloads, found.target, trials=600)"
)


class Partition:
    def __init__(
        self,
        recording: Recording,
        nodes: Sequence[fx.Node],
        views: Collection[fx.Node],
        outputs: Sequence[fx.Node],
        options: Options,
        constants: dict[str, dict[str, Buffer]],
    ) -> None:
        translation = Translation(recording, nodes, views)
        self.inputs = translation.inputs
        self._input_orders = [recording.layouts[node].order for node in self.inputs]
        self._outputs = [recording.layouts[node] for node in outputs]
        self._output_orders = [layout.order for layout in self._outputs]
        self._place = self._outputs[0].device
        target, info = options.device_for(self._place)
        self._device = devices.open_device(info)
        network = lower(translation.finish(outputs), target, options.precision)
        # Even a graph's last results may be compared next: Dynamo can split a model at any call.
        protect(network, target, [view.buffer for view in network.outputs.values()])

        shared = constants.setdefault(info.id, {})
        linker = Linker(target, info, options.sources, options.require, constants=shared)
        hint = f"{_HINT}, on a model compiled without require"
        self._executor = linker.executor(lambda: network, hint)
        steps = self._executor.schedule.steps
        origins = [step.origin for step in steps]
        self.explanation = Explanation(1, [step.workload for step in steps], origins, target)
        paths = {node.name: module_path(node) for node in nodes}
        for step in steps:
            self.explanation.modules.append(next((paths[n] for n in step.nodes if n in paths), ""))
        if {"adapted", "default"} & {*origins}:
            notify_untuned("some of the model's steps are untuned", _HINT)

    def run(self, *tensors: Tensor) -> list[Tensor]:
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for shape, strides, dtype, device in self._outputs
        ]
        with beside_pytorch(self._device, self._place):
            inputs = self._as_buffers(tensors, self._input_orders)
            self._executor.run_into(inputs, self._as_buffers(results, self._output_orders))
        return results

    def _as_buffers(self, tensors: Sequence[Tensor], orders: list[list[int]]) -> list[Buffer]:
        arrays = [as_array(x.permute(order)) for x, order in zip(tensors, orders, strict=True)]
        return arrays if self._place.type == "cpu" else list(map(self._device.buffer_of, arrays))
