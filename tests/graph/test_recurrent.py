"""LSTM, GRU and RNN, against ONNX Runtime."""

import numpy as np
import pytest

import autotune
from autotune.measure.mismatch import disagreement
from autotune.ops.recurrence import recurrence
from tests.graph.networks import ANY_GPU, compiler, expected, inputs_for, lowered, model
from tests.support import GPU, fault

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
BOTH = 'direction = "bidirectional"'


def layer(kind, attributes="", steps=5, batch=3, lengths=None, peepholes=False):
    """`lengths` is a list of constants, or "fed"."""
    ways, gates, is_lstm = 1 + (BOTH in attributes), 6 * GATES[kind], kind == "LSTM"
    inputs = f"float[{steps}, {batch}, 4] x, float[{ways}, {batch}, 6] h"
    inputs += f", float[{ways}, {batch}, 6] c" * is_lstm + f", int32[{batch}] n" * (
        lengths == "fed"
    )
    results = ["y", "last", "memory"][: 2 + is_lstm]
    operands = ["x, w, r, b", "n" if lengths else '""', "h", *["c"] * is_lstm, *["p"] * peepholes]
    graph = f"""({inputs}) => ({", ".join(f"float[] {name}" for name in results)}) {{
        {", ".join(results)} = {kind} <hidden_size = 6 {attributes and ","} {attributes}>
            ({", ".join(operands)})
    }}"""
    weights = {"w": (ways, gates, 4), "r": (ways, gates, 6), "b": (ways, 2 * gates)}
    weights |= {"p": (ways, 18)} if peepholes else {}
    weights |= {"n": np.int32(lengths)} if isinstance(lengths, list) else {}
    return model(graph, **weights)


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("attributes", ["", 'direction = "reverse"', f"{BOTH}, clip = 0.3"])
@pytest.mark.parametrize("lengths", [None, [5, 0, 2]])
def test_directions_clips_and_lengths(kind, attributes, lengths):
    lowered(layer(kind, attributes, lengths=lengths))


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("GRU", f"{BOTH}, linear_before_reset = 1"),
        ("LSTM", "input_forget = 1"),
        ("LSTM", 'activations = ["HardSigmoid", "Softsign", "Relu"]'),
        ("LSTM", 'activations = ["Sigmoid", "Elu", "LeakyRelu"], activation_alpha = [0.5]'),
        (
            "LSTM",
            'activations = ["HardSigmoid", "ScaledTanh", "Affine"],'
            "activation_alpha = [0.3, 2.0, 0.5], activation_beta = [0.4, 0.7, 0.1]",
        ),
        ("GRU", 'activations = ["Sigmoid", "Softplus"]'),
        ("RNN", f'{BOTH}, activations = ["Relu", "Relu"]'),
    ],
)
def test_other_cells_and_activations(kind, attributes):
    lowered(layer(kind, attributes, peepholes=kind == "LSTM"))


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        (f'{BOTH}, activations = ["Sigmoid", "Tanh", "Sigmoid", "Relu"]', "the same activations"),
        ('activations = ["Sigmoid", "ThresholdedRelu"]', "the activation 'thresholdedrelu'"),
        ("clip = -1.0", "a positive number"),
    ],
)
def test_a_form_without_a_kernel_is_refused(attributes, reason):
    with pytest.raises(autotune.Error, match=reason):
        compiler(layer("GRU", attributes)).network({})


@pytest.mark.parametrize("target", ["llvm -model=any", ANY_GPU])
def test_a_layer_is_one_gemm_and_one_loop(target):
    calls = lowered(layer("LSTM", BOTH, steps=40), target)
    assert [c.workload.op for c in calls if c.workload.op != "elementwise"] == [
        "dense",
        "recurrence",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_gpu_takes_states_that_outgrow_its_shared_memory(cell):
    workload = recurrence(cell, (3, 2, 70), direction="bidirectional")
    small, config = GPU.replace("32768", "1024"), {"threads": 32, "unroll": 4}
    assert fault(workload, small, "recurrence.gpu", config) is None


@pytest.mark.slow
def test_a_layer_takes_any_steps_batch_and_lengths():
    proto = layer("LSTM", BOTH, "steps", "batch", lengths="fed")
    compiled = autotune.compile(proto, "llvm")
    assert compiled._schedule.example
    for steps, lengths in (1, [1]), (300, [300, 7, 0, 299, 150]):
        state = (2, len(lengths), 6), "float32"
        inputs = inputs_for({"x": ((steps, len(lengths), 4), "float32"), "h": state, "c": state})
        inputs["n"] = np.int32(lengths)
        assert disagreement(expected(proto, inputs), compiled(**inputs)) is None
    for length in -1, 301:
        with pytest.raises(autotune.Error, match="out of range"):
            compiled(**inputs | {"n": np.int32([length] * 5)})
