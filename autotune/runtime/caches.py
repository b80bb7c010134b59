"""This module lets a decoder append to its caches, where it would otherwise copy them each token.

Once a call is given the very arrays that an earlier one returned, its caches get room to grow, and
are returned as views of longer buffers. The next such call writes only the new rows. Views of one
buffer are read-only, so that no result can change through another.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autotune.extent import Sizes
from autotune.plan import KEPT, ROOM
from autotune.runtime.executor import Executor
from autotune.tensor import Array, Tensor

_LEAST_ROOM = 64  # rows


class Caches:
    def __init__(self, executor: Executor) -> None:
        self._executor, schedule = executor, executor.schedule
        inputs, outputs = list(schedule.inputs), list(schedule.outputs)
        self._places = [(inputs.index(a), outputs.index(b), axis) for a, b, axis in schedule.caches]
        # This holds the latest caches of each sequence, by the id of the first.
        self._latest: dict[int, list[Callable[[], Array | None]]] = {}

    def remember(self, outputs: Sequence[Any]) -> None:
        first, *others = (outputs[position] for _, position, _ in self._places)
        latest, key = self._latest, id(first)
        forget = weakref.ref(first, lambda _: latest.pop(key, None))
        latest[key] = [forget, *map(weakref.ref, others)]

    def are_fed_back(self, inputs: Sequence[Any]) -> bool:
        """This is true only once for any arrays, since two sequences cannot append to one past."""
        found = self._latest.pop(id(inputs[self._places[0][0]]), ())
        pairs = zip(found, self._places, strict=False)
        return bool(found) and all(held() is inputs[position] for held, (position, _, _) in pairs)

    def run(self, inputs: list[Array], tensors: list[Tensor], sizes: Sizes) -> list[Array]:
        """Run on inputs that `are_fed_back`, and return the outputs."""
        position, number, axis = self._places[0]
        past, length = inputs[position], tensors[number].shape[axis]
        is_kept = past.base is not None and past.base.shape[axis] >= length
        capacity = past.base.shape[axis] if is_kept else length + max(length // 4, _LEAST_ROOM)  # type: ignore[union-attr]
        buffers: dict[int, Array] = {}
        for position, number, axis in self._places:
            shape, dtype = tensors[number]
            if is_kept:
                buffers[number], inputs[position] = inputs[position].base, np.empty(0, dtype)  # type: ignore[assignment]
            else:
                buffers[number] = np.empty((*shape[:axis], capacity, *shape[axis + 1 :]), dtype)
        outputs = [
            buffers[n] if n in buffers else np.empty(*each) for n, each in enumerate(tensors)
        ]
        placed = {**sizes, ROOM: capacity - length, KEPT: int(is_kept)}
        self._executor.run_into(inputs, outputs, placed)
        for _, number, axis in self._places:
            outputs[number] = outputs[number][(*[slice(None)] * axis, slice(length))]
            outputs[number].flags.writeable = False
        return outputs
