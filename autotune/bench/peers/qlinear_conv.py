"""This module writes a requantized convolution as a model for ONNX Runtime and OpenVINO."""

from dataclasses import replace
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from autotune.bench.requantized import EPILOGUE, SCALE
from autotune.ops.convolution import Conv2d
from autotune.ops.workload import Workload
from autotune.tensor import Array


def model(workload: Workload, arrays: list[Array], *, spelled_out: bool = False) -> bytes | None:
    """Return the model, or None for any other workload. The data must not be negative.

    The model's input, "data", and its output are uint8, as the libraries' quick paths want.
    `spelled_out` gives the QDQ form, the only one that OpenVINO keeps in int8 after a transpose.
    """
    if not isinstance(workload, Conv2d) or workload != replace(
        workload.without_epilogue(), epilogue=EPILOGUE
    ):
        return None
    is_last = workload.layout == "NHWC"
    constants = {
        "data_scale": np.float32(0.5),
        "data_zero": np.uint8(0),
        "weight": arrays[1].transpose(3, 2, 0, 1) if is_last else arrays[1],
        "weight_scale": np.float32(SCALE),
        "weight_zero": np.int8(0),
        "scale": np.float32(0.5),
        "zero": np.uint8(128),
    }
    steps = {"strides": workload.stride, "dilations": workload.dilation, "pads": workload.padding}
    nodes: list[NodeProto] = []

    def add(operator: str, *operands: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, operands, [f"y{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    out = add("DequantizeLinear", "data", "data_scale", "data_zero") if spelled_out else "data"
    if is_last:  # Each library cancels the transposes against its own change of layout.
        out = add("Transpose", out, perm=(0, 3, 1, 2))
    if spelled_out:
        weight = add("DequantizeLinear", "weight", "weight_scale", "weight_zero")
        out = add("Conv", out, weight, group=workload.groups, **steps)
        out = add("QuantizeLinear", out, "scale", "zero")
    else:
        out = add("QLinearConv", out, *constants, group=workload.groups, **steps)
    if is_last:
        out = add("Transpose", out, perm=(0, 2, 3, 1))
    graph = helper.make_graph(
        nodes,
        "requantized",
        [helper.make_tensor_value_info("data", TensorProto.UINT8, workload.data)],
        [helper.make_tensor_value_info(out, TensorProto.UINT8, workload.output.shape)],
        [numpy_helper.from_array(np.asarray(each), name) for name, each in constants.items()],
    )
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    return bytes(proto.SerializeToString())


def signed(out: Array) -> Array:
    return (out ^ np.uint8(128)).view(np.int8)
