"""Every template against NumPy, on drawn shapes and configs."""

import pytest

from autotune import devices
from autotune.templates import template_classes
from tests.draws import draws, template_names
from tests.support import CPU, GPU, fault
from tests.units import UNIT_TEMPLATES

WIDE_CPU = f"{CPU} -vector_width=16"
NARROW_CPU = f"{CPU} -vector_width=8 -compute_units=6"
NARROWEST_CPU = f"{CPU} -vector_width=4 -max_shared_memory_per_block=32768"


def cases(*targets):
    return [(each, name) for each in targets for name in template_names(each)]


def assert_right(target, name, seed, count):
    resolved, _ = devices.require_device(target)  # the knobs depend on the host's vectors
    for template, config in draws(resolved, seed, count, [name]):
        assert fault(template.workload, target, name, config) is None, (template.workload, config)


@pytest.mark.parametrize(("target", "name"), cases(NARROW_CPU, GPU, "llvm"))
def test_a_few_draws(target, name):
    assert_right(target, name, seed=0, count=2)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "name"), cases(WIDE_CPU, NARROWEST_CPU, NARROW_CPU, GPU))
def test_more_draws(target, name):
    assert_right(target, name, seed=f"more {target}", count=4)


def test_the_draws_reach_every_template():
    reached = {*template_names(CPU), *template_names("cuda -arch=sm_90"), "custom", "function"}
    reached |= {*UNIT_TEMPLATES}  # They are drawn in test_units.py.
    assert reached == {name for name, each in template_classes().items() if not each.library}
