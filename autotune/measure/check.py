"""The checker runs a program so that a wrong result, a stray write or a missed output shows."""

import numpy as np

from autotune.devices.device import Buffer, Device
from autotune.devices.executable import Executable
from autotune.measure.case import Case, Expected
from autotune.measure.mismatch import mismatch
from autotune.tensor import Array, Tensor

GUARD_BYTES = 4096
OVERRUN = "it wrote outside"
# Each pattern is NaN as a float of any width, so a stray read spoils the result. They differ, so
# that copying one guard zone over another is noticed too.
_INPUT_GUARD, _SCRATCH_GUARD, _OUTPUT_GUARD, _POISON = 0x7FF9, 0x7FFA, 0x7FFB, 0x7FFC
_UNWRITTEN = 0x7FFD  # No arithmetic produces this NaN.


class Checker:
    """The checker holds a case's buffers on a device, each between two guard zones."""

    def __init__(self, device: Device, case: Case) -> None:
        self._device, self.case = device, case
        self._scalars = {name: device.scalar(case.inputs[name].flat[0]) for name in case.scalars}
        self._inputs = {
            name: _Guarded(device, array, _INPUT_GUARD)
            for name, array in case.inputs.items()
            if name not in case.scalars and name not in case.outputs
        }
        self._outputs = {
            name: _Guarded(
                device, case.inputs[name] if name in case.inputs else _unlike(each), _OUTPUT_GUARD
            )
            for name, each in case.outputs.items()
        }

    def restore(self) -> None:
        """Restore the inputs that a run has changed in place."""
        for name in self.case.in_place:
            self._outputs[name].restore()

    def check(self, executable: Executable) -> tuple[dict[str, Buffer], str | None]:
        """Run the program once. Return the buffers for further runs, and any fault."""
        scratch, textures = {}, {}
        for name, tensor in executable.program.scratch.items():
            if tensor.scope == "global":
                scratch[name] = _Guarded(self._device, _poison(tensor), _SCRATCH_GUARD)
            else:  # An image has no neighbouring memory to guard.
                textures[name] = self._device.allocate_for(tensor)
                self._device.write(textures[name], _poison(tensor))
        guarded = {**self._inputs, **scratch, **self._outputs}
        buffers = self._scalars | textures | {name: each.buffer for name, each in guarded.items()}
        for each in self._outputs.values():
            each.reset()
        executable.pack(buffers)
        executable.run(buffers)

        faults = [f"{OVERRUN} {name}" for name, each in guarded.items() if each.overrun()]
        changed = [name for name, each in self._inputs.items() if each.changed()]
        faults += [f"it changed the input {name}, which is not an output" for name in changed]
        if faults:
            for each in self._inputs.values():
                each.reset()
            return buffers, faults[0]
        return buffers, next(filter(None, map(self._mismatch, self._outputs)), None)

    def _mismatch(self, name: str) -> str | None:
        guarded, (values, _, tolerance) = self._outputs[name], self.case.outputs[name]
        return mismatch(guarded.read(), values, tolerance, name, before=guarded.contents)


class _Guarded:
    def __init__(self, device: Device, contents: Array, guard: int) -> None:
        self._device, self.contents = device, np.asarray(contents, order="C")
        nbytes, tail = contents.nbytes, contents.nbytes % GUARD_BYTES
        whole = device.allocate(GUARD_BYTES + nbytes + GUARD_BYTES)
        self.buffer = device.slice(whole, GUARD_BYTES, nbytes)
        # A slice must be aligned, so the rear zone also covers the tail of the contents.
        rear = device.slice(whole, GUARD_BYTES + nbytes - tail, tail + GUARD_BYTES)
        self._zones = [
            (device.slice(whole, 0, GUARD_BYTES), _filled(GUARD_BYTES, guard)),
            (rear, _filled(tail + GUARD_BYTES, guard)),
        ]
        self.reset()

    def reset(self) -> None:
        for zone, pattern in self._zones:
            self._device.write(zone, pattern)
        self.restore()

    def restore(self) -> None:
        self._device.write(self.buffer, self.contents)

    def read(self) -> Array:
        return self._read(self.buffer, like=self.contents)

    def changed(self) -> bool:
        now, before = (a.reshape(-1).view(np.uint8) for a in (self.read(), self.contents))
        return not np.array_equal(now, before)

    def overrun(self) -> bool:
        return any(
            (self._read(zone, like=pattern) != pattern)[-GUARD_BYTES:].any()
            for zone, pattern in self._zones
        )

    def _read(self, buffer: Buffer, like: Array) -> Array:
        array = np.empty_like(like)
        self._device.read(buffer, array)
        return array


def _filled(nbytes: int, pattern: int) -> Array:
    return np.full(nbytes // 2 + 1, pattern, np.uint16).view(np.uint8)[:nbytes]


def _poison(tensor: Tensor) -> Array:
    return _filled(tensor.nbytes, _POISON).view(tensor.dtype).reshape(tensor.shape)


def _unlike(expected: Expected) -> Array:
    """Return the initial contents of an output, in which every value is wrong."""
    values, tensor, _ = expected
    if not tensor.is_float:
        return np.asarray(~values.astype(tensor.dtype))
    unwritten = _filled(tensor.nbytes, _UNWRITTEN).view(tensor.dtype).reshape(tensor.shape)
    unwritten[np.isnan(values)] = 0
    return unwritten
