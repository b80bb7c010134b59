import pytest

from autotune import ops
from autotune.target import Target
from autotune.templates import templates_for

DIRECT, DEPTHWISE = "conv2d_nchw.cuda", "depthwise_conv2d_nchw.cuda"


def template(workload, name, target="cuda"):
    return templates_for(workload, Target(target), name)[0]


@pytest.mark.parametrize(
    ("workload", "size"),
    [
        (ops.conv2d((1, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3), 79_027_200),
        (ops.conv2d((1, 64, 56, 56), (64, 64, 3, 3), padding=1), 90_316_800),
        (ops.conv2d((1, 512, 7, 7), (512, 512, 3, 3), padding=1), 844_800),
    ],
)
def test_the_direct_space_has_autotvms_size(workload, size):
    assert template(workload, DIRECT).space.size == size
