"""The GEMM that dense, batch_matmul and the convolutions lower to, on every class of device.

A template describes its workload as a `GemmSpec`, and its kernel file says where the elements of
A and B lie. From there on, cpu/gemm.py and gpu/gemm.py know nothing of the operator.
"""

from collections.abc import Mapping
from typing import NamedTuple

from autotune.ops.epilogue import Fusable
from autotune.tensor import Tensor


class GemmTypes(NamedTuple):
    a: str
    b: str
    accumulator: str
    output: str  # after the epilogue

    @staticmethod
    def of(workload: Fusable) -> "GemmTypes":
        factors = workload.main_inputs
        a, b = factors["data"].dtype, factors["weight"].dtype
        return GemmTypes(a, b, workload.accumulator, workload.output.dtype)


class GemmSpec(NamedTuple):
    """For each of `batch` problems, C (M × N) is A (M × K) times B (K × N).

    K counts words. A word is one factor, or for int8 a few neighbours along K (VNNI packing).
    """

    batch: int
    m: int
    n: int
    k: int
    types: GemmTypes
    # These operands are made from the weight alone, so a constant weight is packed only once.
    constants: Mapping[str, Tensor]
