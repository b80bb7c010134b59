"""ONNX's own operator test cases, wherever they fit our operators."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node

import autotune
from autotune import ops
from autotune.measure.check import mismatch
from tests.support import CPU, GPU

REDUCERS = {f"Reduce{name.title()}": name for name in ("sum", "mean", "prod", "max", "min")}
REDUCERS |= {"ArgMax": "argmax", "ArgMin": "argmin"}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):  # some cases overflow on purpose
        return [case for case in node.collect_testcases(None) if len(case.model.graph.node) == 1]


def workload_of(operator, attributes, inputs):
    """None for a case that asks for what our operators do not do."""
    data = inputs[0]
    if data.dtype != np.float32 or not data.size or attributes.get("select_last_index"):
        return None
    if operator == "Conv":
        if "auto_pad" in attributes:
            return None
        steps = {"stride": attributes.get("strides", 1), "padding": attributes.get("pads", 0)}
        return ops.conv2d(data.shape, inputs[1].shape, **steps)
    if operator in ("Softmax", "LogSoftmax"):
        return ops.softmax(data.shape, axis=attributes.get("axis", -1), log=operator != "Softmax")
    if operator.startswith("Arg"):
        axis = attributes.get("axis", 0)
    else:
        axis = (inputs[1].tolist() if len(inputs) > 1 else attributes.get("axes")) or None
    if axis is None and attributes.get("noop_with_empty_axes"):
        return None
    keepdims = attributes.get("keepdims", 1)
    return ops.reduce(data.shape, op=REDUCERS[operator], axis=axis, keepdims=keepdims)


@pytest.mark.slow
@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("operator", ["Conv", "Softmax", "LogSoftmax", *REDUCERS])
def test_onnx_agrees(cases, operator, target):
    checked = 0
    for case in cases:
        [step] = case.model.graph.node
        if step.op_type == operator:
            attributes = {a.name: onnx.helper.get_attribute_value(a) for a in step.attribute}
            [(inputs, [expected])] = case.data_sets
            if workload := workload_of(operator, attributes, inputs):
                actual = autotune.build(workload, target)(*inputs[: len(workload.inputs)])
                assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), case.name
                assert mismatch(actual, np.asarray(expected), 1e-5) is None, case.name
                checked += 1
    assert checked >= 5
