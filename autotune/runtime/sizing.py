"""This module works out, for the sizes of one call, what a symbolic schedule leaves open."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from autotune.devices.device import Buffer, Device
from autotune.errors import Error
from autotune.extent import Sizes, evaluator, maximum, symbols_in
from autotune.runtime.schedule import Schedule
from autotune.runtime.tabulation import tabulator
from autotune.tensor import MAX_ELEMENTS, Tensor

_HEADROOM = 16  # The arena grows by this fraction more than is needed, as a decoder's will again.
_MOST_BLOCKS = 2**31 - 1, 65535, 65535  # along each axis of a GPU's grid


class Sizing:
    """A replay of a symbolic schedule is given `values` after the caller's buffers.

    Those are a slice of the arena for each offset, a scalar for each size parameter, and last the
    function that evaluates the grids. `positions` says where each stands.
    """

    def __init__(self, schedule: Schedule, device: Device, first_position: int) -> None:
        self._schedule, self._device = schedule, device
        held: dict[int, dict[Tensor, None]] = {}  # the different tensors at each offset
        for name, offset in schedule.offsets.items():
            held.setdefault(offset, {})[schedule.buffers[name]] = None
        # OpenCL does not let a kernel write to slices that overlap, so none is longer than needed.
        self._slices = {
            offset: maximum(*dict.fromkeys(each.nbytes for each in tensors), 1)
            for offset, tensors in held.items()
        }
        programs = [step.program for step in schedule.steps]
        self._scalars = list(dict.fromkeys(n for each in programs for n in each.sizes.values()))
        # The kernels say which type they take, since a CPU can run a GPU's kernels.
        dtypes = (dtype for each in programs if each.sizes for _, dtype in each.launches[0].scalars)
        self._scalar_type = np.dtype(next(dtypes, "int64")).type
        places = {offset: first_position + n for n, offset in enumerate(self._slices)}
        self.buffer_positions = {name: places[at] for name, at in schedule.offsets.items()}
        first_scalar = first_position + len(places)
        self.scalar_positions = {size: first_scalar + n for n, size in enumerate(self._scalars)}
        distinct = dict.fromkeys(schedule.buffers.values())  # Layers repeat, and algebra is slow.
        self._limits = {tensor.size: MAX_ELEMENTS for tensor in distinct}
        if not device.info.target.is_cpu:
            grids = {(each.grid, step.runs) for step in schedule.steps for each in step.launches}
            for grid, runs in grids:
                for blocks, most in zip(
                    (grid[0], grid[1] * runs, grid[2] * runs), _MOST_BLOCKS, strict=True
                ):
                    self._limits[blocks] = min(most, self._limits.get(blocks, most))
        self._limits = {size: most for size, most in self._limits.items() if symbols_in(size)}
        self.arena_bytes, self._arena = 0, None
        self._sizes: Sizes | None = None
        self._values: list[Any] = []
        self._made: dict[Any, Buffer] = {}  # Many slices and scalars serve the next size too.

    def values(self, sizes: Sizes) -> list[Buffer | Callable[[int], int]]:
        if sizes != self._sizes:
            self._sizes, self._values = None, []
            self._values, self._sizes = self._evaluated(sizes), sizes
        return self._values

    @cached_property
    def _table(self) -> Callable[[Sizes], Sizes]:
        grids = {n for step in self._schedule.steps for each in step.launches for n in each.grid}
        places = *self._slices, *self._slices.values(), self._schedule.arena_bytes
        return tabulator({*grids, *places, *self._scalars, *self._limits})

    def _evaluated(self, sizes: Sizes) -> list[Any]:
        # The table takes longer to make than one call does without it.
        device, evaluate = self._device, evaluator(self._table(sizes) if self._arena else sizes)
        for size, most in self._limits.items():
            if evaluate(size) > most:
                given = ", ".join(f"{name}={value}" for name, value in sizes.items())
                raise Error(f"with {given}, {size} is {evaluate(size):,}; the limit is {most:,}")
        if (needed := evaluate(self._schedule.arena_bytes)) > self.arena_bytes or not self._arena:
            device.require_no_capture()
            device.info.require_room("the model", [needed])
            nbytes = min(needed + needed // _HEADROOM + 1, device.info.max_buffer_bytes)
            self.arena_bytes, self._arena, self._made = 0, None, {}  # The old one goes first.
            self._arena, self.arena_bytes = device.allocate(nbytes), nbytes
        slices = [(evaluate(offset), evaluate(nbytes)) for offset, nbytes in self._slices.items()]
        wanted: list[Any] = [*slices, *map(evaluate, self._scalars)]
        self._made = {
            key: self._made.get(key) or self._buffer(key) for key in dict.fromkeys(wanted)
        }
        return [*map(self._made.__getitem__, wanted), evaluate]

    def _buffer(self, key: tuple[int, int] | int) -> Buffer:
        if isinstance(key, tuple):
            return self._device.slice(self._arena, *key)
        return self._device.scalar(self._scalar_type(key))
