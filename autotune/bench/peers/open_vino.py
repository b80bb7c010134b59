"""OpenVINO is a peer on the CPU, for whole networks and int8 convolutions."""

import sys
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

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
    core = openvino.Core()
    model = core.read_model(network.file())
    model.reshape({port: inputs[port.any_name].shape for port in model.inputs})
    request = _compiled(core, model, info).create_infer_request()
    used = {port.any_name: inputs[port.any_name] for port in model.inputs}

    def call() -> Any:
        return request.infer(used, share_inputs=True).to_tuple()

    return {"OpenVINO": on_host(VERSION, call, call)}


def session(network: Network, info: DeviceInfo) -> Session:
    """Open the network with dynamic shapes.

    Two requests take turns, so that each can read a cache where the other wrote it, with no copy.
    """
    core = openvino.Core()
    compiled = _compiled(core, core.read_model(network.file()), info)
    requests = cycle([compiled.create_infer_request() for _ in range(2)])

    def call(feed: Feed) -> Any:
        return next(requests).infer(feed, share_inputs=True, share_outputs=True).to_tuple()

    return call


def _compiled(core: Any, model: Any, info: DeviceInfo) -> Any:
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # By default it takes bfloat16 where the CPU has that.
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": info.target.compute_units,
    }
    return core.compile_model(model, "CPU", settings)
