"""A weight of a few bits has a scale and a zero point for each block of neighbours along K.

An (N, K) weight is one array of words, (panels, blocks, rows, 16), which every kernel reads in
place. A panel is 16 of the N outputs, side by side. The first rows of a block are its header, and
each word of the others holds a few levels along K, the first in its lowest bits. A level is
unsigned, and stands for (level - zero point) × scale.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from autotune.errors import Error
from autotune.ops import arguments
from autotune.tensor import Array, Shape, Tensor

PANEL = 16  # Its words fill a cache line, and the widest vector.
BITS = (2, 4, 8)
BLOCKS = (16, 32, 64, 128, 256)
# The zero point is half the number of levels, or is in the scale's lowest bits, or has its own row.
MIDDLE, IN_SCALE, APART = ZERO_POINTS = "middle", "in_scale", "apart"
_SCALE_ERROR = 2.0**-20  # This is what four bits of a float's significand are worth.


class Levels(NamedTuple):
    """This is a weight before it is packed. K has been padded to whole blocks."""

    levels: Array  # uint8, (N, blocks, block)
    scales: Array  # float32, (N, blocks)
    zeros: Array  # the same

    def widened(self) -> Array:
        """Return the (N, K) weight that it stands for, in float64."""
        zeros, scales = (each[..., None].astype(np.float64) for each in (self.zeros, self.scales))
        return np.asarray((self.levels - zeros) * scales).reshape(len(scales), -1)


class Quantization(NamedTuple):
    bits: int
    block: int
    zero_points: str

    @staticmethod
    def holding(weight: Levels, bits: int) -> "Quantization":
        """Return the smallest form that changes no scale by more than a millionth."""
        zeros, scales = weight.zeros, weight.scales
        is_whole = ((zeros == np.rint(zeros)) & (zeros >= 0) & (zeros < 2**bits)).all()
        if (zeros == 2 ** (bits - 1)).all():
            form = MIDDLE
        elif is_whole and np.allclose(shortened(scales, bits), scales, _SCALE_ERROR, 0):
            form = IN_SCALE
        else:
            form = APART
        return Quantization(bits, weight.levels.shape[-1], form)

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def header_rows(self) -> int:
        return 2 if self.zero_points == APART else 1

    def tensor(self, shape: Shape) -> Tensor:
        """Return the array that holds a weight of this (N, K)."""
        n, k = shape
        rows = self.header_rows + self.block // self.per_word
        return Tensor((-(-n // PANEL), -(-k // self.block), rows, PANEL), "int32")

    def packed(self, weight: Levels) -> Array:
        levels, scales, zeros = weight
        header = [scales.view(np.int32)]
        if self.zero_points == IN_SCALE:
            header = [shortened(scales, self.bits).view(np.int32) | zeros.astype(np.int32)]
        elif self.zero_points == APART:
            header.append(zeros.view(np.int32))
        per_byte = 8 // self.bits
        octets = sum(levels[..., n::per_byte] << n * self.bits for n in range(per_byte))
        words = np.ascontiguousarray(octets).view(np.int32)
        rows = np.concatenate([np.stack(header, -1), words], -1)
        rows = np.pad(rows, [(0, -len(rows) % PANEL), (0, 0), (0, 0)])
        return np.ascontiguousarray(np.moveaxis(rows.reshape(-1, PANEL, *rows.shape[1:]), 1, -1))

    def widened(self, packed: Array, shape: Shape) -> Array:
        """Return the (N, K) weight that `packed` stands for, in float64."""
        rows = np.moveaxis(packed.astype(np.int32), -1, 1).reshape(-1, *packed.shape[1:3])
        scales, zeros = rows[..., 0], np.full(rows.shape[:2], 2 ** (self.bits - 1))
        if self.zero_points == IN_SCALE:
            scales, zeros = scales & -(2**self.bits), scales % 2**self.bits
        elif self.zero_points == APART:
            zeros = rows[..., 1].view(np.float32)
        octets = np.ascontiguousarray(rows[..., self.header_rows :]).view(np.uint8)
        weight = Levels(unpacked(octets, self.bits), scales.view(np.float32), zeros)
        return weight.widened()[: shape[0], : shape[1]]

    def random(self, shape: Shape, random: np.random.Generator) -> Array:
        """Return a packed weight whose values are about 1. Its padding is drawn too."""
        blocks, count = (shape[0], self.tensor(shape).shape[1]), 2**self.bits
        levels = random.integers(count, size=(*blocks, self.block), dtype=np.uint8)
        scales = random.standard_normal(blocks, np.float32) * (3 / count)
        return self.packed(Levels(levels, scales, random.random(blocks, np.float32) * (count - 1)))


def checked_quantization(given: Sequence[Any]) -> Quantization:
    bits, block, zero_points = given
    if bits not in BITS or block not in BLOCKS:
        raise Error(f"a weight has one of {BITS} bits, in blocks of one of {BLOCKS}; not {given}")
    form = arguments.one_of("zero_points", zero_points, ZERO_POINTS)
    return Quantization(int(bits), int(block), form)


def shortened(scales: Array, bits: int) -> Array:
    """Round float32 scales so that their lowest bits are free for a zero point."""
    return np.asarray((scales.view(np.int32) + 2 ** (bits - 1)) & -(2**bits)).view(np.float32)


def unpacked(octets: Array, bits: int) -> Array:
    """Split each byte along the last axis into its levels, the lowest bits first."""
    levels = [octets >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return np.stack(levels, -1).reshape(*octets.shape[:-1], -1)
