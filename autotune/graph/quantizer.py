"""The quantizer chooses each block's scale and zero point for the least squared error.

Its first candidate rounds to the nearest of levels that span the block, and the others differ a
little from that. The zero point is always a level, so a zero stays a zero.
"""

import numpy as np

from autotune.ops.quantization import Levels, shortened
from autotune.tensor import Array

# Each candidate cuts a block's range into so many steps more than the levels have.
_EXTRA_STEPS = {4: (0, -0.4, 0.4, 0.8, 1.2), 8: (0,)}
_CHUNK = 1 << 16  # So many weights are taken at a time, and stay in the cache.


def quantized(weight: Array, bits: int, block: int) -> Levels:
    """Quantize an (N, K) weight, all of whose values are finite."""
    n, k = weight.shape
    blocks = np.pad(weight, [(0, 0), (0, -k % block)]) if k % block else weight
    blocks = blocks.reshape(-1, block)
    levels = np.empty(blocks.shape, np.uint8)
    scales, zeros = np.empty((2, len(blocks)), np.float32)
    for start in range(0, len(blocks), _CHUNK // block):
        part = slice(start, start + _CHUNK // block)
        # NumPy is slow along a short axis, so each block becomes a column.
        columns = np.array(blocks[part].T, np.float32, order="C")
        levels[part].T[:], scales[part], zeros[part] = _fitted(columns, bits)
    return Levels(levels.reshape(n, -1, block), scales.reshape(n, -1), zeros.reshape(n, -1))


def _fitted(columns: Array, bits: int) -> tuple[Array, Array, Array]:
    """Return the levels, the scale and the zero point of each column."""
    top = 2**bits - 1
    low, high = columns.min(0, initial=0), columns.max(0, initial=0)
    largest = np.maximum(high, -low)
    unit = np.where(largest > 0, largest, 1)  # In these units no square overflows or vanishes.
    columns, low, span = columns / unit, low / unit, np.maximum(high / unit - low / unit, 1)

    def rounded(step: Array, zero: Array) -> Array:
        whole = np.rint(columns / step)
        return np.asarray(np.minimum(np.maximum(whole, -zero, out=whole), top - zero, out=whole))

    candidates = []
    for extra in _EXTRA_STEPS[bits]:
        zero = np.rint(-low / span * (top + extra) - extra / 2).clip(0, top)
        whole = rounded(span / (top + extra), zero)
        product, square = (np.einsum("kb,kb->b", whole, each) for each in (columns, whole))
        step = np.where(square > 0, product / np.maximum(square, 1), 1)  # by least squares
        candidates.append((step * product, step, zero))  # The error is Σ w² less the first.
    gains, steps, zeros = np.stack(candidates, 1)
    step, zero = (np.choose(gains.argmax(0), each) for each in (steps, zeros))
    return rounded(step, zero) + zero, shortened(step * largest, bits), zero
