"""A kernel that takes its sizes at run time must be right at each, with a config from any other."""

import pytest

from tests.support import CPU
from tests.symbolic import WORKLOADS, assert_right_at_drawn_sizes


def _marked(name):
    """Most convolutions take seconds to compile."""
    is_slow = "conv" in WORKLOADS[name].op and name != "depthwise"
    return pytest.param(name, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize("name", list(map(_marked, WORKLOADS)))
def test_a_few_sizes(name):
    assert_right_at_drawn_sizes(WORKLOADS[name], "llvm", seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("target", [f"{CPU} -vector_width=16 -compute_units=6"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_more_sizes(name, target):
    assert_right_at_drawn_sizes(WORKLOADS[name], target, seed=1, sizes=8)
