import numpy as np
import pytest

from autotune.measure.mismatch import mismatch
from tests.kernels import scale
from tests.support import CPU, fault

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("actual", "expected", "is_right"),
    [
        ([100.0, 0.009], [100, 0], True),
        ([100.0, 0.011], [100, 0], False),
        ([NAN, -INF, 1.0], [NAN, -INF, 1], True),
        ([NAN, 1.0], [1, 1], False),
        ([INF, 2.0], [INF, 1], False),
        ([100000, 1], [100000, 0], False),
    ],
)
def test_the_tolerance_is_a_share_of_the_largest_finite_value(actual, expected, is_right):
    assert (mismatch(np.array(actual), np.array(expected), 1e-4) is None) == is_right


def test_an_output_that_was_never_written_is_wrong_even_where_zero_is_right():
    idle = scale(
        source="__kernel void scale(__global float *x, __global float *y) {}",
        reference=np.zeros_like,
    )
    assert fault(idle, CPU).startswith("1024 of 1024 values are wrong")


def test_a_write_before_the_output_is_seen():
    assert fault(scale(fault="if (i == 0) y[-1] = 0;"), CPU) == "it wrote outside out"
