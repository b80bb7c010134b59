"""Buffers share one allocation, the arena. Two overlap only if their lifetimes do not."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from autotune.extent import is_symbolic, magnitude, maximum

ALIGNMENT = 4096  # Every device can slice a buffer at a multiple of this.


class Lifetime(NamedTuple):
    nbytes: int
    steps: range


def place(buffers: Mapping[str, Lifetime]) -> tuple[dict[str, int], int]:
    """Return each offset and the arena's size. The largest go first, each as low as it fits."""
    if is_symbolic([each.nbytes for each in buffers.values()]):
        return place_in_slots(buffers)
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


def place_in_slots(buffers: Mapping[str, Lifetime]) -> tuple[dict[str, int], int]:
    """Symbolic sizes have no fixed order, so buffers that are never live together share a slot.

    A slot is as large as its largest buffer is at the sizes of a call.
    """
    slots: list[tuple[set[int], list[str]]] = []  # the steps at which each is taken, and by what
    for name in sorted(buffers, key=lambda name: -magnitude(buffers[name].nbytes)):
        steps = buffers[name].steps
        if not (slot := next((each for each in slots if each[0].isdisjoint(steps)), None)):
            slots.append(slot := (set(), []))
        slot[0].update(steps)
        slot[1].append(name)
    offsets, size = dict[str, int](), 0
    for _, names in slots:
        offsets |= dict.fromkeys(names, size)
        largest = maximum(*dict.fromkeys(buffers[name].nbytes for name in names), 1)
        size += (largest + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
    return offsets, size
