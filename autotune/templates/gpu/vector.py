"""This module finds the widths at which kernels/gpu/vector.j2 can move neighbouring elements."""

from autotune.tensor import Tensor

_WIDEST_LOAD = 16  # bytes


def vector_widths(tensor: Tensor, run: int) -> list[int]:
    """Return the widths that keep every load aligned, where elements come in runs of `run`."""
    return [n for n in (1, 2, 4, 8) if run % n == 0 and n * tensor.itemsize <= _WIDEST_LOAD]
