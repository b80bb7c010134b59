import numpy as np
import pytest

from autotune import Error, Target, catalogue, ops
from autotune.templates import templates_for
from tests.kernels import scale

WORKLOADS = [
    ops.conv2d((2, 6, 9, 8), (4, 3, 3, 2), stride=(2, 1), padding=(0, 1, 2, 3), groups=2),
    ops.conv2d((1, 5, 5, 3), (3, 3, 3, 4), layout="NHWC", bias=True, activation="relu"),
    ops.dense((3, 4), (5, 4), bias=True, dtype=np.float16),
    ops.batch_matmul((2, 3, 4), (2, 5, 4)),
    ops.softmax((3, 4, 5), axis=1, log=True),
    ops.reduce((3, 4, 5), op="argmin", axis=(-1, 0), keepdims=True, dtype="int32"),
    ops.reduce((7,)),
]


@pytest.mark.parametrize("workload", WORKLOADS, ids=str)
def test_a_workload_survives_its_repr_and_its_json(workload):
    assert eval(repr(workload)) == workload == catalogue.from_json(workload.to_json())
    arrays = workload.make_inputs(np.random.default_rng(0))
    assert workload.reference(*arrays).shape == workload.output.shape


def test_spellings_of_one_workload_are_equal_and_the_epilogue_is_no_part_of_the_key():
    plain = ops.conv2d([1, 2, 5, 5], [2, 2, 3, 3], padding=1)
    assert {plain, ops.conv2d(np.array([1, 2, 5, 5]), (2, 2, 3, 3), padding=(1, 1))} == {plain}
    fused = ops.conv2d(plain.data, plain.weight, padding=1, bias=True, activation="relu")
    assert fused != plain and fused.key == plain.key
    assert ops.reduce((2, 3), axis=(1, -2)) == ops.reduce((2, 3))


def test_the_convolution_reference_on_an_example_worked_out_on_paper():
    workload = ops.conv2d((1, 1, 3, 3), (1, 1, 2, 2), stride=2, padding=(1, 0, 0, 1))
    image, taps = np.arange(1.0, 10).reshape(1, 1, 3, 3), np.array([[[[1.0, 10], [100, 1000]]]])
    assert workload.reference(image, taps).tolist() == [[[[2100, 300], [8754, 906]]]]
    assert workload.flops == 32


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ops.conv2d((1, 3, 8, 8), (4, 5, 3, 3)), "data has 3 channels"),
        (lambda: ops.conv2d((1, 3, 2, 2), (4, 3, 3, 3)), "does not fit"),
        (lambda: ops.conv2d((3, 8, 8), (4, 3, 3, 3)), r"needs the shape \(N, C, H, W\)"),
        (lambda: ops.conv2d((1, 4, 8, 8), (3, 2, 3, 3), groups=2), "do not divide"),
        (lambda: ops.conv2d((1, 3, 8, 8), (4, 3, 3, 3), stride=0), "at least 1"),
        (lambda: ops.conv2d((1, 3, 8, 8), (4, 3, 3, 3), padding=(1, 1, 1)), "1, 2 or 4"),
        (lambda: ops.conv2d((1, 3, 8, 8), (4, 3, 3, 3), padding="same"), "whole numbers"),
        (lambda: ops.dense((2, 3), (3, 4)), r"needs a weight \(N, 3\)"),
        (lambda: ops.dense((2, 3), (4, 3), bias=np.ones(4)), "True or False"),
        (lambda: ops.dense((2, 3), (4, 3), dtype="float64"), "not supported"),
        (lambda: ops.softmax((2, 0)), "at least 1"),
        (lambda: ops.softmax((2, 3), axis=2), "no axis 2"),
        (lambda: ops.reduce((2, 3), axis=(0, -2)), "none twice"),
        (lambda: ops.reduce((2, 3), op="summ"), "did you mean 'sum'"),
        (lambda: scale({"V": ["1\n#include <x>"]}), "plain words"),
        (lambda: scale({"V V": [1]}), "no C identifier"),
        (lambda: scale({"V": []}), "list of values"),
        (lambda: templates_for(ops.reduce((65536, 65536)), Target("cuda")), "the limit is"),
    ],
)
def test_what_is_impossible_is_refused_with_its_cause(make, cause):
    with pytest.raises(Error, match=cause):
        make()
