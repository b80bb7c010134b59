"""ONNX Runtime gets a workload's weights as constants, so that it packs them once as we do."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from autotune.bench.peers import qlinear_conv
from autotune.bench.timing import Contender, on_host
from autotune.bench.traffic import Session
from autotune.bench.zoo import Network
from autotune.devices import Device, DeviceInfo
from autotune.errors import DeviceError, Error
from autotune.ops.convolution import Convolution, Transposed
from autotune.ops.deformable import DeformableConv2d
from autotune.ops.epilogue import Fusable
from autotune.ops.products import BatchMatmul, Dense
from autotune.ops.reductions import Reduce, Softmax
from autotune.ops.workload import Workload
from autotune.tensor import Array

VERSION = onnxruntime.__version__

_OPSET, _IR_VERSION = 20, 9
_ARG_REDUCERS = {"argmax": "ArgMax", "argmin": "ArgMin"}
_ACTIVATIONS = {
    name.lower().replace("leaky", "leaky_"): name
    for name in ("Relu", "LeakyRelu", "Gelu", "Sigmoid", "Tanh", "HardSwish")
}
_STEPS = {"strides": "stride", "dilations": "dilation", "pads": "padding"}
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def contenders(workload: Workload, arrays: list[Array], device: Device) -> dict[str, Contender]:
    threads = device.info.target.compute_units
    if quantized := qlinear_conv.model(workload, arrays):
        out = np.empty(workload.output.shape, np.uint8)
        run = _bound(quantized, threads, {"data": arrays[0].view(np.uint8)}, out)
        return {"ONNX Runtime": on_host(VERSION, run, lambda: qlinear_conv.signed(run()))}
    inputs = dict(zip(workload.inputs, arrays, strict=True))
    constants = {name: inputs.pop(name) for name in workload.inputs if name != "data"}
    if isinstance(workload, BatchMatmul):  # It multiplies two activations.
        inputs, constants = inputs | constants, {}
    if workload.accumulator == "int32":
        # Its quick path takes unsigned data. Without VNNI, signed weights would then saturate.
        inputs["data"], constants["zero"] = _unsigned(inputs["data"]), np.array(128, np.uint8)
        if not device.info.target.has_vnni:
            constants["weight"] = _unsigned(constants["weight"])
    nodes = _nodes(workload, constants)
    if not nodes:
        return {}
    out = np.empty(*workload.output)
    graph = helper.make_graph(
        nodes,
        workload.op,
        [_described(name, array) for name, array in inputs.items()],
        [_described(nodes[-1].output[0], out)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
    run = _bound(model.SerializeToString(), threads, inputs, out)
    return {"ONNX Runtime": on_host(VERSION, run, run)}


def _bound(model: bytes, threads: int, inputs: dict[str, Array], out: Array) -> Callable[[], Array]:
    """Return a call with bound arrays, which avoids copying inputs and allocating the output."""
    session = onnxruntime.InferenceSession(model, _options(threads), [_CPU])
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(a) for name, a in inputs.items()}
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    [output] = session.get_outputs()
    binding.bind_output(output.name, "cpu", 0, out.dtype, out.shape, out.ctypes.data)

    def call(kept_alive: object = values) -> Array:
        session.run_with_iobinding(binding)
        return out

    return call


def network_contenders(
    network: Network, inputs: dict[str, Array], info: DeviceInfo
) -> dict[str, Contender]:
    """Open the network on the CPU or CUDA. It is told the sizes, so that it can fold shapes."""
    options = _options(info.target.compute_units if info.target.is_cpu else 0)
    for described in onnx.load(network.file(), load_external_data=False).graph.input:
        for axis, size in enumerate(described.type.tensor_type.shape.dim):
            if size.dim_param and described.name in inputs:
                fixed = inputs[described.name].shape[axis]
                options.add_free_dimension_override_by_name(size.dim_param, fixed)
    call = partial(_opened(network, info, options).run, None, inputs)
    return {"ONNX Runtime": on_host(VERSION, call, call)}


def session(network: Network, info: DeviceInfo) -> Session:
    """Open the network with dynamic shapes. On a CPU, `run` copies neither inputs nor outputs."""
    options = _options(info.target.compute_units if info.target.is_cpu else 0)
    return partial(_opened(network, info, options).run, None)


def reference_session(network: Network) -> Session:
    return partial(onnxruntime.InferenceSession(network.file(), _options(), [_CPU]).run, None)


def _opened(network: Network, info: DeviceInfo, options: Any) -> Any:
    provider = _CPU if info.target.is_cpu else _CUDA
    settings = (
        {"device_id": info.id.partition(":")[2], "use_tf32": "0"} if provider == _CUDA else {}
    )
    opened = onnxruntime.InferenceSession(network.file(), options, [(provider, settings)])
    if provider not in opened.get_providers():  # It has fallen back on the CPU.
        raise DeviceError("this build of ONNX Runtime cannot use CUDA")
    return opened


def reference_outputs(network: Network, inputs: dict[str, Array]) -> dict[str, Array]:
    try:
        session = onnxruntime.InferenceSession(network.file(), _options(), [_CPU])
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(None, inputs), strict=True))
    except Exception as error:  # ONNX Runtime's errors have no other base class.
        raise Error(f"ONNX Runtime cannot run it, so it cannot be checked: {error}") from None


def _options(threads: int = 0) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Its errors arrive as exceptions.
    return options


def _unsigned(array: Array) -> Array:
    return array.view(np.uint8) ^ np.uint8(128)


def _described(name: str, array: Array) -> Any:
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, element, array.shape)


def _nodes(workload: Workload, constants: dict[str, Array]) -> list[Any]:
    """Return the graph's nodes, or none if ONNX lacks the operator. This may add to `constants`."""
    nodes: list[Any] = []

    def add(operator: str, *operands: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, operands, [f"y{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    if isinstance(workload, Fusable) and (
        workload.epilogue or workload.activation not in (None, *_ACTIVATIONS)
    ):
        return []
    if workload.accumulator == "int32" and (
        workload != workload.without_epilogue() or not isinstance(workload, Dense)
    ):
        return []
    if isinstance(workload, Convolution):
        data, rank, is_last = "data", len(workload.data) - 2, workload.channel_axis == -1
        steps = {key: workload.spelled(name) for key, name in _STEPS.items()}
        if is_transposed := isinstance(workload, Transposed):
            steps["output_padding"] = workload.spelled("output_padding")
        elif is_last:
            constants["weight"] = np.moveaxis(constants["weight"], (-1, -2), (0, 1))
        if is_last:
            data = add("Transpose", data, perm=(0, rank + 1, *range(1, rank + 1)))
        operator = "ConvTranspose" if is_transposed else "Conv"
        out = add(operator, data, *constants, group=workload.groups, **steps)
        out = add(_ACTIVATIONS[workload.activation], out) if workload.activation else out
        if is_last:
            add("Transpose", out, perm=(0, *range(2, rank + 2), 1))
    elif isinstance(workload, DeformableConv2d):
        steps = {key: workload.undeformed.spelled(name) for key, name in _STEPS.items()}
        optional = [name if name in constants else "" for name in ("bias", "mask")]
        groups = {"group": workload.groups, "offset_group": workload.offset_groups}
        out = add("DeformConv", "data", "weight", "offset", *optional, **groups, **steps)
        if workload.activation:
            add(_ACTIVATIONS[workload.activation], out)
    elif workload.accumulator == "int32":
        constants["weight"] = constants["weight"].T
        zeros = ["zero", "zero"] if constants["weight"].dtype == np.uint8 else ["zero"]
        add("MatMulInteger", "data", "weight", *zeros)
    elif isinstance(workload, Dense):
        out = add("Gemm", *workload.inputs, transB=1)
        if workload.activation:
            add(_ACTIVATIONS[workload.activation], out)
    elif isinstance(workload, BatchMatmul):
        add("MatMul", "data", add("Transpose", "weight", perm=(0, 2, 1)))  # It fuses the two.
    elif isinstance(workload, Softmax):
        add("LogSoftmax" if workload.log else "Softmax", "data", axis=workload.axis)
    elif isinstance(workload, Reduce) and workload.finds_index and len(workload.axes) == 1:
        operator = _ARG_REDUCERS[workload.reducer]
        add(operator, "data", axis=workload.axes[0], keepdims=workload.keepdims)
    elif isinstance(workload, Reduce) and workload.output.dtype == workload.dtype:
        constants["axes"] = np.array(workload.axes, np.int64)
        add(f"Reduce{workload.reducer.title()}", "data", "axes", keepdims=workload.keepdims)
    return nodes
