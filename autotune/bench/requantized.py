"""A requantized convolution takes int8 and gives int8, as it does in a quantized network.

That is the only form of int8 convolution for which the peers have a fast path.
"""

from dataclasses import replace

import numpy as np

from autotune.bench.comparison import Mismatch
from autotune.measure.mismatch import mismatch
from autotune.ops.convolution import Conv2d
from autotune.tensor import Array

SCALE = 2.0**-12  # This spreads the sums of a typical layer over the range of a byte.
EPILOGUE = (("mul", SCALE), ("quantize", 0.0))


def stands_in_for(workload: Conv2d) -> bool:
    forms = workload.without_epilogue(), replace(workload.without_epilogue(), epilogue=EPILOGUE)
    return workload.accumulator == "int32" and workload in forms


def for_peers(workload: Conv2d, arrays: list[Array]) -> tuple[Conv2d, list[Array], Mismatch]:
    """Return the workload that the peers compute, its inputs, and a check of their output.

    Without VNNI their fastest kernels saturate on full bytes, so their data has 7 bits.
    """
    workload, arrays = replace(workload, epilogue=EPILOGUE), [arrays[0] & 127, arrays[1]]
    expected = workload.reference(*arrays)

    def fault(output: Array) -> str | None:
        """Allow an error of one, since libraries round a tie either way."""
        errors = np.abs(output.astype(np.int32) - expected)
        return mismatch(np.where(errors <= 1, expected, output), expected, 0)

    return workload, arrays, fault
