"""The widths at which kernels/gpu/vector.j2 can move neighbouring elements."""

from autotune.tensor import Tensor

_WIDEST_LOAD = 16  # bytes


def vector_widths(tensor: Tensor, run: int) -> list[int]:
    """Those that keep every load aligned, in a tensor made of stretches of `run` elements."""
    return [n for n in (1, 2, 4, 8) if run % n == 0 and n * tensor.itemsize <= _WIDEST_LOAD]
