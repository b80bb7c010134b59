"""Attention as kernels compute it: on operands that lie anywhere in their buffers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from autotune.errors import Error
from autotune.ops import arguments
from autotune.ops.elementwise import Operand
from autotune.ops.epilogue import ChainLike, Fusable, checked, is_number
from autotune.tensor import Array, Tensor

_SCORES_AT_ONCE = 1 << 22  # in the reference


class AttentionSizes(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int
    size: int  # of a query and a key
    value_size: int


class Rows(NamedTuple):
    """Where in a flat buffer the rows of an operand start. Each row is contiguous."""

    buffer_size: int
    offset: int
    batch_stride: int
    head_stride: int
    row_stride: int


@dataclass(frozen=True, repr=False)
class StridedAttention(Fusable):
    """The output is (batch, queries, heads, value_size), as the next projection reads it.

    Weights of zero still multiply the values, so a NaN among those reaches the result.
    """

    op = "strided_attention"

    sizes: AttentionSizes
    rows: tuple[Rows, ...]  # of the query, the key, the value and, if there is one, the mask
    scale: float = 1.0
    zeroes_nan: bool = False  # a query's weights are zeros wherever the softmax gives NaN
    causal: bool = False  # query i sees the keys up to i
    group: int = 1  # consecutive heads that share their keys and values
    heads_first: bool = False  # the output is (batch, heads, queries, value_size) instead
    dtype: str = "float32"
    zeroes_masked: bool = True  # a query whose every score is -inf has weights of zero, not NaN

    def bare(self) -> Self:
        """What becomes of a masked query has no bearing on the best config."""
        return replace(super().bare(), zeroes_masked=True)

    @property
    def main_inputs(self) -> dict[str, Tensor]:
        named = zip(("query", "key", "value", "mask"), self.rows, strict=False)
        return {name: Tensor((rows.buffer_size,), self.dtype) for name, rows in named}

    @property
    def output(self) -> Tensor:
        s = self.sizes
        middle = (s.heads, s.queries) if self.heads_first else (s.queries, s.heads)
        return Tensor((s.batch, *middle, s.value_size), self.dtype)

    @property
    def out_rows(self) -> Rows:
        s, size = self.sizes, self.output.size
        strides = (s.queries, 1) if self.heads_first else (1, s.heads)
        return Rows(size, 0, size // s.batch, *(n * s.value_size for n in strides))

    @property
    def flops(self) -> int:
        s, diagonal = self.sizes, min(self.sizes.queries, self.sizes.keys)
        hidden = diagonal * s.keys - math.comb(diagonal + 1, 2) if self.causal else 0
        return 2 * s.batch * s.heads * (s.queries * s.keys - hidden) * (s.size + s.value_size)

    @property
    def windows(self) -> list[Operand]:
        """Each input as (batch, groups, heads of a group, rows, columns)."""
        s, windows = self.sizes, []
        shapes = (s.queries, s.size), (s.keys, s.size), (s.keys, s.value_size), (s.queries, s.keys)
        for name, rows, shape in zip(self.main_inputs, self.rows, shapes, strict=False):
            heads = (1, 0) if name in ("key", "value") else (self.group, 1)
            strides = rows.batch_stride, *(n * rows.head_stride for n in heads), rows.row_stride, 1
            axes = zip((s.batch, s.heads // self.group, self.group, *shape), strides, strict=True)
            windows.append(Operand(self.dtype, rows.buffer_size, rows.offset, tuple(axes)))
        return windows

    def main_reference(self, *arrays: Array) -> Array:
        query, key, value, *mask = map(Operand.read, self.windows, arrays)
        s, pieces = self.sizes, []
        step = max(_SCORES_AT_ONCE // (s.batch * s.heads * s.keys), 1)
        for first in range(0, s.queries, step):
            rows = slice(first, first + step)
            scores = self.scale * query[..., rows, :] @ key.mT + sum(m[..., rows, :] for m in mask)
            if self.causal:
                scores[..., np.arange(s.keys) > np.arange(s.queries)[rows, None]] = -np.inf
            with np.errstate(invalid="ignore"):
                powers = np.exp(scores - (top := scores.max(axis=-1, keepdims=True)))
                weights = powers / powers.sum(axis=-1, keepdims=True)
            if self.zeroes_masked:
                weights = np.where(top == -np.inf, 0, weights)
            pieces.append((np.nan_to_num(weights) if self.zeroes_nan else weights) @ value)
        result = np.concatenate(pieces, axis=-2).reshape(*s[:3], s.value_size)
        return result if self.heads_first else result.transpose(0, 2, 1, 3)

    def __repr__(self) -> str:
        s, kind = self.sizes, ", masked" * (len(self.rows) == 4) + ", causal" * self.causal
        return f"attention({s.batch}×{s.heads} heads of {s.size}; {s.queries}×{s.keys}{kind})"


def strided_attention(
    sizes: Sequence[int],
    rows: Sequence[Sequence[int]],
    *,
    scale: float = 1.0,
    zeroes_nan: bool = False,
    zeroes_masked: bool = True,
    causal: bool = False,
    group: int = 1,
    heads_first: bool = False,
    activation: str | None = None,
    epilogue: ChainLike = (),
    dtype: str = "float32",
) -> StridedAttention:
    if not is_number(scale) or len(rows) not in (3, 4):
        raise Error("attention takes three or four operands, and a finite scale")
    workload = StridedAttention(
        AttentionSizes(*arguments.integers("sizes", sizes, minimum=1)),
        tuple(Rows(*arguments.integers("rows", each)) for each in rows),
        float(scale),
        arguments.flag("zeroes_nan", zeroes_nan),
        arguments.flag("causal", causal),
        arguments.integer("group", group, minimum=1),
        arguments.flag("heads_first", heads_first),
        arguments.dtype(dtype, arguments.FACTORS),
        arguments.flag("zeroes_masked", zeroes_masked),
        **checked(activation=activation, epilogue=epilogue),
    )
    if workload.sizes.heads % workload.group:
        raise Error(f"{workload.sizes.heads} heads do not divide into groups of {group}")
    for window in workload.windows:
        window.check()
    return workload
