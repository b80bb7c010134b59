"""Every activation, and chains with second tensors, behind each kind of main sum."""

import numpy as np
import pytest

from autotune import Error, Target, build, ops
from autotune.ops.functions import ACTIVATIONS
from autotune.templates import templates_for
from tests.draws import draws
from tests.support import CPU, GPU, fault

# Each at -2, 0.5 and 7.
EXPECTED = {
    "relu": [0, 0.5, 7],
    "relu6": [0, 0.5, 6],
    "leaky_relu": [-0.02, 0.5, 7],
    "gelu": [-0.04550026, 0.34573123, 7],
    "gelu_tanh": [-0.04540231, 0.34571401, 7],
    "silu": [-0.23840584, 0.31122967, 6.99362264],
    "sigmoid": [0.11920292, 0.62245933, 0.99908895],
    "tanh": [-0.96402758, 0.46211716, 0.99999834],
    "hardsigmoid": [1 / 6, 7 / 12, 1],
    "hardswish": [-1 / 3, 7 / 24, 7],
}
LAYERS = {
    "convolution": lambda **fused: ops.conv2d((1, 3, 6, 7), (10, 3, 3, 3), padding=1, **fused),
    "depthwise": lambda **fused: ops.conv2d((1, 4, 6, 7), (4, 1, 3, 3), groups=4, **fused),
    "dense": lambda **fused: ops.dense((9, 5), (11, 5), **fused),
}


@pytest.mark.parametrize("target", [CPU, pytest.param(GPU, marks=pytest.mark.slow)])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_is_accurate_stays_finite_and_keeps_nan(activation, target):
    large = np.geomspace(10, 3e38, 40)
    values = [-2, 0.5, 7, np.nan, *np.linspace(-9, 9, 721), *large, *-large, 1e-6, -1e-20]
    values = np.array(values, np.float32)
    workload = ops.dense((1, 1), (len(values), 1), activation=activation)
    arrays = np.ones((1, 1), np.float32), values[:, None]
    [result] = build(workload, target)(*arrays)
    np.testing.assert_allclose(result[:3], EXPECTED[activation], atol=1e-6, rtol=1e-6)
    np.testing.assert_allclose(result, workload.reference(*arrays)[0], atol=2e-6, rtol=2e-6)
    assert np.isnan(result[3]) and np.isfinite(np.delete(result, 3)).all()


@pytest.mark.slow
@pytest.mark.parametrize("target", [CPU, GPU])
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_behind_each_layer(activation, layer, target):
    assert fault(LAYERS[layer](bias=True, activation=activation), target) is None


def test_the_order_of_a_chain_on_an_example_worked_out_on_paper():
    chain = [("mul", "per_channel"), ("add", "per_element"), ("leaky_relu", 0.5)]
    workload = ops.dense((1, 1), (2, 1), bias=True, epilogue=chain, activation="relu6")
    assert list(workload.inputs) == ["data", "weight", "bias", "operand1", "operand2"]
    arrays = [
        np.array(each, np.float32) for each in ([[2]], [[1], [3]], [1, -2], [-1, 2], [[4, 1]])
    ]
    assert workload.reference(*arrays).tolist() == [[1, 6]]
    assert build(workload, CPU)(*arrays).tolist() == [[1, 6]]


@pytest.mark.parametrize(
    ("epilogue", "cause"),
    [
        ("relu", "takes a list"),
        (["rleu"], "did you mean 'relu'"),
        (["add"], "add takes 1 of"),
        ([("add", "residual")], "add takes 1 of"),
        ([("mul", float("inf"))], "a finite number"),
        ([("mul", "1); evil(")], "a finite number"),
        ([("relu", 1)], "relu takes 0"),
    ],
)
def test_a_senseless_chain_is_refused(epilogue, cause):
    with pytest.raises(Error, match=cause):
        ops.dense((2, 3), (4, 3), epilogue=epilogue)


def test_packed_weights_are_constants_and_the_rest_temporaries():
    workload = ops.conv2d((1, 8, 12, 12), (8, 8, 3, 3))
    [template] = templates_for(workload, Target("cuda"), "conv2d_winograd.gpu")
    plan = template.checked_plan(template.default)
    assert (set(plan.constants), set(plan.temporaries)) == ({"filters"}, {"patches", "products"})


@pytest.mark.parametrize("target", [CPU, "cuda -arch=sm_90"])
def test_rendered_source_has_120_columns(target):
    for template, config in draws(target, seed=1, count=1):
        for line in template.program(config).source.splitlines():
            assert len(line.partition("//")[0]) <= 120, (template.name, line)
