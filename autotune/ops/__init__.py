"""Each operator is a function that describes a workload: what to compute, not how."""

from autotune.ops.convolution import (
    conv1d,
    conv1d_transpose,
    conv2d,
    conv2d_transpose,
    conv3d,
    conv3d_transpose,
)
from autotune.ops.cost_volume import correlation
from autotune.ops.deformable import deformable_conv2d
from autotune.ops.products import batch_matmul, dense
from autotune.ops.reductions import reduce, softmax
from autotune.ops.scaled_attention import attention
from autotune.ops.user.arguments import custom

__all__ = [
    "attention",
    "batch_matmul",
    "conv1d",
    "conv1d_transpose",
    "conv2d",
    "conv2d_transpose",
    "conv3d",
    "conv3d_transpose",
    "correlation",
    "custom",
    "deformable_conv2d",
    "dense",
    "reduce",
    "softmax",
]
