"""The operators. Each function describes a workload: what to compute, not how."""

from autotune.ops.convolution import conv2d
from autotune.ops.products import batch_matmul, dense
from autotune.ops.reductions import reduce, softmax
from autotune.ops.user_kernel import custom

__all__ = ["batch_matmul", "conv2d", "custom", "dense", "reduce", "softmax"]
