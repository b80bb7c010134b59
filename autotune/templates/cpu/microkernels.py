"""The table of micro-kernels. kernels/cpu/microkernel.j2 has their signature and contract.

A row says how one instruction multiplies one type. The width and the number of the registers come
from the target, so the float32 row serves SSE, AVX2, AVX-512 and NEON alike.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from autotune.extent import is_symbolic
from autotune.target import Target
from autotune.templates.template import ceil_div, require_at_most


@dataclass(frozen=True)
class Microkernel:
    name: str
    a: str
    b: str
    accumulator: str
    runs_on: Callable[[Target], bool] = lambda target: True
    k_pack: int = 1  # So many neighbours along K share a word, which is the 32 bits of one lane.
    a_offset: int = 0  # An instruction that takes A unsigned has its sign bit's value added to it.
    scratch: int = 0  # The multiply-add needs so many vector registers of its own.
    # C that adds the products of `a` and `b` to `*acc`, under the preprocessor's condition for it.
    # Where no condition holds, portable C does so for float32 and for integers.
    instructions: Mapping[str, str] = field(default_factory=dict)

    @property
    def factor_bytes(self) -> int:
        return np.dtype(self.a).itemsize


FMA = Microkernel("fma", "float32", "float32", "float32")
VNNI = Microkernel(
    "vnni",
    *("int8", "int8", "int32"),
    runs_on=lambda target: target.has_vnni,
    k_pack=4,
    a_offset=128,
    instructions={
        "defined(__AVX512VL__) && LANES >= 8": (
            '__asm__("vpdpbusd %2, %1, %0" : "+v"(*acc) : "v"(a), "v"(b));'
        ),
        "defined(__AVX2__) && LANES == 8": (
            '__asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(*acc) : "x"(a), "x"(b));'
        ),
    },
)
# The factors are widened to int16, because vpmaddubsw, which multiplies bytes, saturates. If the
# two instructions were given apart, the compiler would reorder them and run out of registers.
VPMADDWD = Microkernel(
    "vpmaddwd",
    *("int8", "int8", "int32"),
    k_pack=2,
    scratch=1,
    instructions={
        "defined(__AVX512BW__) && defined(__AVX512VL__) || defined(__AVX2__) && LANES <= 8": (
            'accumulators t; __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"'
            ' : "+v"(*acc), "=&v"(t) : "v"(a), "v"(b));'
        ),
    },
)
# A product of two int8 fits int16, and sadalp adds each pair of those to an int32. It is volatile,
# or the compiler would move the loads of later steps ahead of it and run out of registers.
NEON_INT8 = Microkernel(
    "neon_int8",
    *("int8", "int8", "int32"),
    runs_on=lambda target: (target.vector_width, target.vector_registers) == (4, 32),
    k_pack=2,
    scratch=1,
    instructions={
        "defined(__aarch64__) && LANES == 4": (
            'accumulators t; __asm__ volatile("mul %1.8h, %2.8h, %3.8h\\n sadalp %0.4s, %1.8h"'
            ' : "+w"(*acc), "=&w"(t) : "w"(a), "w"(b));'
        ),
    },
)
MICROKERNELS = (FMA, VNNI, NEON_INT8, VPMADDWD)  # The first row that suits is used.


def microkernels_for(a: str, b: str, target: Target) -> list[Microkernel]:
    """Return the rows that multiply these dtypes on the target, the best first."""
    return [row for row in MICROKERNELS if (row.a, row.b) == (a, b) and row.runs_on(target)]


class Tile(NamedTuple):
    """A micro-kernel holds MR rows of NR columns of accumulators in registers."""

    mr: int
    nr_vectors: int

    def require_registers(self, target: Target, scratch: int = 0) -> None:
        """Rule out a tile that does not fit beside one row of B and one broadcast word of A."""
        used = (self.mr + 1) * self.nr_vectors + 1 + scratch
        require_at_most("vector registers", used, target.vector_registers)

    def heights(self, *counts: int) -> list[int]:
        """Return the heights of the tiles that share each of these numbers of rows evenly.

        Whole tiles and a short last one would be slower, since that one runs at half speed.
        """
        if is_symbolic(counts):
            return list(range(1, self.mr + 1))
        shares = [(rows, ceil_div(rows, self.mr)) for rows in counts]
        return sorted({mr for rows, n in shares for mr in (rows // n, ceil_div(rows, n))})
