"""The templates on a CPU's units, emulated on any processor and for real where it has them."""

from dataclasses import replace
from random import Random

import ml_dtypes
import numpy as np
import pytest

from autotune import Error, devices
from autotune.devices.executable import Executable
from autotune.measure.case import Case
from autotune.measure.check import Checker
from autotune.templates import template_classes, templates_for
from tests import draws
from tests.units import EMULATED_AMX, EMULATED_BF16, UNIT_TEMPLATES

EMULATED = {"amx": EMULATED_AMX, "bf16": EMULATED_BF16}


def precisions(name):
    if "int8" in name:
        return [None]
    return ["bfloat16", "bf16x3"] if UNIT_TEMPLATES[name] == "amx" else ["bfloat16"]


ROWS = [(name, precision) for name in UNIT_TEMPLATES for precision in precisions(name)]


def targets(name):
    has_it = UNIT_TEMPLATES[name] in devices.require_device("llvm")[0].units
    return [EMULATED[UNIT_TEMPLATES[name]], *["llvm"] * has_it]


def rounded(array, precision):
    high = array.astype(ml_dtypes.bfloat16).astype(np.float32)
    return high if precision == "bfloat16" else high + rounded(array - high, "bfloat16")


def case_that_rounds_alike(workload):
    case = Case.of(workload)
    if not workload.precision:
        return case
    factors = {"data", "weight", "key", "value"} & case.inputs.keys()
    arrays = case.inputs | {
        name: rounded(case.inputs[name].astype(np.float32), workload.precision) for name in factors
    }
    # bf16x3 leaves out the product of the low pieces, which is 2 ** -16 of the whole at most.
    tolerance = 2e-6 if workload.precision == "bfloat16" else 2e-5
    if "query" in arrays:
        scale = np.float32(workload.scale)
        query = rounded(arrays["query"].astype(np.float32) * scale, workload.precision)
        arrays["query"] = query.astype(np.float64) / scale
        # The weights are rounded too, at a scale that depends on the blocks.
        tolerance = 2**-8 if workload.precision == "bfloat16" else 2e-5
    tolerance += 2**-8 * ("out" in workload.narrow)
    values = workload.reference(*arrays.values())
    return replace(
        case, outputs={"out": case.outputs["out"]._replace(values=values, tolerance=tolerance)}
    )


def fault(workload, target, name, config=None, case=None):
    target, info = devices.require_device(target)
    template = templates_for(workload, target, name)[0]
    device = devices.open_device(info)
    executable = Executable(device, template.program(config or template.default), target)
    return Checker(device, case or case_that_rounds_alike(workload)).check(executable)[1]


def _wide_conv2d(random):
    """This has channels for several steps of AMX, and lines of any length beside its 16 rows."""
    pick = random.choice
    channels, filters = pick([3, 32, 40, 64, 128, 150]), pick([16, 21, 40])
    image, taps = (pick([3, 7, 9]), pick([7, 14, 16, 37])), pick([(1, 1), (1, 1), (3, 3), (2, 5)])
    steps = {"stride": pick([1, 1, 2]), "padding": taps[0] // 2, **draws._epilogue(random)}
    if random.random() < 0.3:
        return draws.ops.conv2d((1, channels, *image), (filters, channels, *taps), **steps)
    shapes = (pick([1, 2]), *image, channels), (*taps, channels, filters)
    return draws.ops.conv2d(*shapes, layout="NHWC", **steps)


MAKERS = [draws._conv2d, _wide_conv2d, draws._product, draws.convolution, draws.attention]
MAKERS += [draws._attention, draws.int8]


def drawn(name, precision, target, random):
    """Return a workload that the template takes, and a config for it."""
    while True:
        try:
            workload = random.choice(MAKERS)(random).computed_as
            if precision is None and workload.op == "conv2d" and not workload.epilogue:
                workload = replace(workload, dtype="int8", precision=None, activation=None)
            if precision and workload.dtype == "float32":
                workload = replace(workload, precision=precision)
                narrowable = sorted(workload.narrowable) if precision == "bfloat16" else []
                workload = workload.narrowed(*(n for n in narrowable if random.random() < 0.4))
            template = templates_for(workload, target, name)[0]
        except Error:
            continue
        if template.precision == precision and workload.flops <= 20 * draws.MAX_FLOPS:
            return workload, random.choice([template.default, draws._config(template, random)])


def assert_right(name, precision, seed, count):
    for target in targets(name):
        random, resolved = Random(f"{name} {seed}"), devices.require_device(target)[0]
        for _ in range(count):
            workload, config = drawn(name, precision, resolved, random)
            assert fault(workload, target, name, config) is None, (target, workload, config)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "precision"), ROWS)
def test_draws_agree_with_a_reference_that_rounds_alike(name, precision):
    assert_right(name, precision, seed=0, count=2)
