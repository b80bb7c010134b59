"""Buffers share one allocation, the arena. Two overlap only if their lifetimes do not."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

ALIGNMENT = 4096  # Every device can slice a buffer at a multiple of this.


class Lifetime(NamedTuple):
    nbytes: int
    steps: range


def place(buffers: Mapping[str, Lifetime]) -> tuple[dict[str, int], int]:
    """Return each offset and the arena's size. The largest go first, each as low as it fits."""
    offsets, size = {}, 0
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)  # the spans in use at each step
    for name, (nbytes, steps) in sorted(buffers.items(), key=lambda item: -item[1].nbytes):
        offset, length = 0, nbytes + -nbytes % ALIGNMENT
        for start, end in sorted({span for step in steps for span in taken[step]}):
            if offset + length <= start:
                break
            offset = max(offset, end)
        for step in steps:
            taken[step].append((offset, offset + length))
        offsets[name], size = offset, max(size, offset + length)
    return offsets, size
