"""Nodes of old operator sets. ONNX Runtime runs none from before 7."""

import numpy as np
import pytest

import autotune
from tests.graph.networks import compiler, lowered, model
from tests.graph.test_folding import folded

X = np.random.default_rng(0).standard_normal((3, 3, 3, 3), np.float32)
ROW, SQUARE = X[0, 0, 0], X[1, 1]


@pytest.mark.parametrize(
    ("node", "operand", "wanted"),
    [
        ("Add <broadcast = 1, axis = 1>", ROW, X + ROW[:, None, None]),
        ("Mul <broadcast = 1, axis = 0>", SQUARE, X * SQUARE[:, :, None, None]),
        ("Sub <broadcast = 1>", SQUARE, X - SQUARE),
        ("PRelu", ROW, np.where(X < 0, X * ROW[:, None, None], X)),
    ],
)
def test_the_second_operand_lines_up_from_the_axis(node, operand, wanted):
    body = f"(float[] y) {{ y = {node} (x, operand) }}"
    network = compiler(model(f"(float[3,3,3,3] x) => {body}", 6, operand=operand)).network({})
    [call] = network.calls
    result = call.workload.reference(X, network.weights[call.arguments[1]])
    assert np.array_equal(result, wanted.ravel())
    assert np.array_equal(*folded(model(f"() => {body}", 6, x=X, operand=operand)), wanted)


@pytest.mark.parametrize(
    "node", ["Dropout <TEST> (x)", "BatchNormalization <TEST> (x, s, s, s, s)"]
)
def test_a_node_that_trains_by_default_must_say_that_it_does_not(node):
    def network(attribute):
        graph = f"(float[2, 3] x) => (float[] y) {{ y = {node.replace('<TEST>', attribute)} }}"
        return compiler(model(graph, 6, s=np.ones(3, np.float32))).network({})

    assert network("<is_test = 1>").calls
    with pytest.raises(autotune.Error, match="export the model with operator set 7 or later"):
        network("")


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (7, "BatchNormalization <spatial = 0> (x, s, s, s, variance)"),
        (7, 'Upsample <mode = "linear", scales = [1.0, 2.0, 1.5]> (x)'),
        (9, "Scatter <axis = 2> (x, places, updates)"),
        (10, "Resize(x, scales)"),  # ONNX's version converter makes it take other pixels.
    ],
)
def test_a_node_keeps_the_meaning_of_its_operator_set(opset, node):
    weights = {"s": (4, 5), "variance": (4, 5), "scales": np.float32([1, 0.6, 0.5])}
    weights |= {"places": np.ones((1, 4, 1), np.int64), "updates": (1, 4, 1)}
    lowered(model(f"(float[1, 4, 5] x) => (float[] y) {{ y = {node} }}", opset, **weights))
