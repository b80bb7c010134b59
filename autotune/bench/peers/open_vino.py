"""OpenVINO is a peer on the CPU, for whole networks and int8 convolutions."""

import copy
import sys
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import onnx
from onnx import helper

from autotune.bench.peers import qlinear_conv
from autotune.bench.timing import Contender, on_host
from autotune.bench.traffic import Feed, Session
from autotune.bench.zoo import Network
from autotune.devices import Device, DeviceInfo
from autotune.ops.workload import Workload
from autotune.tensor import Array

# Importing OpenVINO reports to its makers, unless this module of theirs cannot be imported.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
import openvino  # noqa: E402

VERSION = openvino.__version__

_SWITCH = "use_cache_branch"


def contenders(workload: Workload, arrays: list[Array], device: Device) -> dict[str, Contender]:
    if not (quantized := qlinear_conv.model(workload, arrays, spelled_out=True)):
        return {}
    core = openvino.Core()
    request = _compiled(core, core.read_model(quantized), device.info).create_infer_request()
    request.set_input_tensor(openvino.Tensor(arrays[0].view(np.uint8)))
    call = partial(request.infer, share_outputs=True)
    return {"OpenVINO": on_host(VERSION, call, lambda: qlinear_conv.signed(call()[0]))}


def network_contenders(
    network: Network, inputs: dict[str, Array], info: DeviceInfo
) -> dict[str, Contender]:
    return {"OpenVINO": _network(network, inputs, info, "f32")}


def lowered_contenders(
    network: Network, inputs: dict[str, Array], info: DeviceInfo
) -> dict[str, Contender]:
    """By default OpenVINO takes 16 bits where the processor has units for them."""
    if (precision := _default_precision()) == "f32":
        return {}
    return {f"OpenVINO {precision}": _network(network, inputs, info, precision)}


def _default_precision() -> str:
    return str(openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name())


def _network(
    network: Network, inputs: dict[str, Array], info: DeviceInfo, precision: str
) -> Contender:
    core = openvino.Core()
    model = core.read_model(network.file())
    model.reshape({port: inputs[port.any_name].shape for port in model.inputs})
    request = _compiled(core, model, info, precision).create_infer_request()
    used = {port.any_name: inputs[port.any_name] for port in model.inputs}

    def call() -> Any:
        return request.infer(used, share_inputs=True).to_tuple()

    return on_host(VERSION, call, call)


def session(network: Network, info: DeviceInfo) -> Session:
    """Open the network with dynamic shapes.

    OpenVINO refuses the If of a merged decoder, so it gets each branch as a model of its own.
    """
    core, proto = openvino.Core(), onnx.load(network.file(), load_external_data=False)
    if all(each.name != _SWITCH for each in proto.graph.input):
        return _session(_compiled(core, core.read_model(network.file()), info))
    branches = [
        _session(_compiled(core, core.read_model(_branch(proto, name)), info))
        for name in ("else_branch", "then_branch")
    ]
    return lambda feed: branches[int(feed[_SWITCH].item())](feed)


def _session(compiled: Any) -> Session:
    """Two requests take turns, so that each reads a cache where the other wrote it, uncopied."""
    requests = cycle([compiled.create_infer_request() for _ in range(2)])
    names = [port.any_name for port in compiled.inputs]

    def call(feed: Feed) -> Any:
        inputs = [feed[name] for name in names]
        return next(requests).infer(inputs, share_inputs=True, share_outputs=True).to_tuple()

    return call


def _branch(merged: Any, name: str) -> bytes:
    """Return the model with one branch in the place of its If."""
    model = copy.deepcopy(merged)
    del model.graph.node[:]
    for node in merged.graph.node:
        if node.op_type != "If" or node.input[0] != _SWITCH:
            model.graph.node.append(node)
            continue
        branch = helper.get_node_attr_value(node, name)
        model.graph.initializer.extend(branch.initializer)
        model.graph.node.extend(branch.node)
        model.graph.node.extend(
            helper.make_node("Identity", [inner.name], [outer])
            for inner, outer in zip(branch.output, node.output, strict=True)
            if inner.name != outer
        )
    return bytes(model.SerializeToString())


def _compiled(core: Any, model: Any, info: DeviceInfo, precision: str = "f32") -> Any:
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": info.target.compute_units,
    }
    return core.compile_model(model, "CPU", settings)
