import math

from autotune import Target, ops
from autotune.search.features import plan_features
from autotune.templates import templates_for


def test_the_launch_that_stages_tiles_is_described_and_not_a_wider_helper():
    target, shape = Target("cuda -model=a100"), (1, 12, 1024, 64)
    workload = ops.attention(shape, shape, shape, causal=True)
    [template] = templates_for(workload, target, "attention.gpu")
    plan = template.plan(template.default)
    main, helper = plan.launches
    assert helper.blocks > main.blocks
    assert plan_features(plan, workload, target)["plan blocks"] == math.log2(1 + main.blocks)
