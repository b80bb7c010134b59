"""AArch64's rows in plain C. Where the processor has them, as under qemu, the bits are the same."""

import re
from random import Random

import numpy as np
import pytest

from autotune import Target, build, devices, ops
from autotune.templates import templates_for
from tests import symbolic
from tests.support import assembly
from tests.templates.test_units import PRODUCTS, case_that_rounds_alike, fault

EMULATED = "llvm -emulate=1 -vector_width=4 -vector_registers=32 -vnni=0 -amx=0 -dotprod=1 -bf16=1"
BF16, INT8 = {"precision": "bfloat16"}, {"dtype": "int8"}
# Each has an odd number of words along K, and of rows in some tile.
LAYERS = {
    "dense": (ops.dense((11, 74), (21, 74), **BF16), "dense_bfloat16.cpu"),
    "narrow NHWC": (
        ops.conv2d((1, 3, 5, 14), (3, 2, 14, 18), layout="NHWC", **BF16).narrowed("data", "out"),
        "conv2d_bfloat16.cpu",
    ),
    "NCHW": (ops.conv2d((1, 9, 3, 7), (10, 9, 3, 3), padding=1, **BF16), "conv2d_bfloat16.cpu"),
    "attention": (ops.attention(*[(1, 1, 13, 10)] * 3, **BF16), "attention_bfloat16.cpu"),
    "int8": (ops.dense((11, 74), (21, 74), **INT8), "dense_int8.cpu"),
    "int8 GEMV": (ops.dense((2, 74), (21, 74), **INT8), "dense_int8_thin.cpu"),
}


def targets():
    host = devices.require_device("llvm")[0]
    return [EMULATED, *["llvm"] * ({"dotprod", "bf16"} <= host.units)]


def default_kernel(workload, target, name):
    """Reading the shipped logs would take long under qemu."""
    config = templates_for(workload, devices.require_device(target)[0], name)[0].default
    return build(workload, target, template=name, config=config)


@pytest.mark.parametrize(
    "case", [pytest.param(each, marks=[pytest.mark.slow] * (each != "dense")) for each in LAYERS]
)
def test_a_layer_agrees_with_a_reference_that_rounds_alike(case):
    workload, name = LAYERS[case]
    checked, results = case_that_rounds_alike(workload.computed_as), []
    for target in targets():
        kernel = default_kernel(workload, target, name)
        assert bool(re.search("bfmmla %|sdot %", kernel.source)) == (target == "llvm")
        assert fault(workload.computed_as, target, name, kernel.config, checked) is None
        results.append(kernel(*workload.make_inputs(np.random.default_rng(0))).tobytes())
    assert results == results[:1] * len(results)


@pytest.mark.slow
def test_symbolic_sizes():
    workload = ops.batch_matmul((1, symbolic.N, 5 * symbolic.P), (1, 19, 5 * symbolic.P), **BF16)
    (target, info), random = devices.require_device(targets()[-1]), Random(0)
    template = templates_for(workload, target, "batch_matmul_bfloat16.cpu")[0]
    program = template.program(symbolic.drawn_config(template, workload, random))
    for sizes in [symbolic.drawn_sizes(workload, random) for _ in range(6)]:
        assert symbolic.fault_at(workload, program, sizes, target, info) is None, sizes


def test_bfmmla_rounds_its_sums_to_odd():
    largest = 2.0**128 - 2.0**120  # of bfloat16
    sums = [
        ([1, 2**-30], 1 + 2**-23),
        ([1, -(2**-30)], 1 - 2**-24),
        ([-1, 0, -3 * 2**-24], -1 - 2**-23),
        ([1, 0, 2**-22], 1 + 2**-22),
        ([1, 0, 2**-30, 2**-30, -1], 2**-23),  # Each pair is added up first.
        ([2**-125, -1.5 * 2**-126], 0),
        ([largest, 2**120 - 2**112, 2**112 - 2**104, 1.5 * 2**103], np.finfo(np.float32).max),
        ([largest, 2**120], np.inf),
    ]
    rows = [[*terms, *[0] * (5 - len(terms))] for terms, _ in sums]
    data = np.array(rows + [[0, 0, 0, 0, each[0]] for each in PRODUCTS], np.float32)
    weight = np.array([[1] * 5] * len(sums) + [[each[1]] * 5 for each in PRODUCTS], np.float32)
    weight[len(sums) :, :4] = 0
    expected = np.array([total for _, total in sums] + [each[2] for each in PRODUCTS], np.float32)
    workload = ops.dense(data.shape, weight.shape, **BF16)
    for target in targets():
        out = default_kernel(workload, target, "dense_bfloat16.cpu")(data, weight)
        np.testing.assert_array_equal(out.diagonal(), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "workload",
    [
        ops.dense((60, 512), (64, 512), **BF16),
        ops.conv2d((1, 12, 12, 64), (3, 3, 64, 64), padding=1, layout="NHWC", **BF16),
    ],
    ids=["dense", "conv2d"],
)
def test_the_main_loop_of_bfmmla(workload):
    target = Target("llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-v1")
    template = templates_for(workload, target)[0]
    code = assembly(template)
    loop = max(re.split(r"\n\.LBB|\n\t(?:b\.|cbn?z)", code), key=lambda run: run.count("bfmmla"))
    products = re.findall(r"bfmmla\s+(v\d+)", loop)
    assert len(set(products)) == 24 and not re.search("Spill|Reload", loop)
    # Pairing the rows and the columns is all the other work on vectors.
    assert len(re.findall(r"\n\t(?!bfmmla)\w+\s+\{? ?v\d", loop)) <= len(products) * 11 / 24
