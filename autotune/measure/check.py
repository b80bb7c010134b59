"""Running a program so that a wrong result, a stray write or a missed output shows."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from autotune.devices.device import Buffer, Device
from autotune.devices.executable import Executable
from autotune.ops.workload import Workload
from autotune.tensor import Array, Tensor, is_float

GUARD_BYTES = 4096
OVERRUN = "it wrote outside"
_MODEL_TOLERANCE, _HALF_MODEL_TOLERANCE = 1e-3, 2e-2  # of each output's largest magnitude
# Each is NaN as a float of any width, so a stray read spoils the result. They differ, so that a
# stray read which is then written astray does not restore the very pattern it overwrites.
_INPUT_GUARD, _SCRATCH_GUARD, _OUTPUT_GUARD, _POISON = 0x7FF9, 0x7FFA, 0x7FFB, 0x7FFC
_UNWRITTEN = 0x7FFD  # no arithmetic makes this NaN anew


class Expected(NamedTuple):
    values: Array
    tensor: Tensor
    tolerance: float


@dataclass(frozen=True)
class Case:
    """Inputs with their right answer: all that a worker learns of a workload."""

    inputs: dict[str, Array]
    outputs: dict[str, Expected]
    scalars: frozenset[str] = frozenset()

    @property
    def expected(self) -> Array:
        """Of the first output, which is most often the only one. So are the next two."""
        return next(iter(self.outputs.values())).values

    @property
    def output(self) -> Tensor:
        return next(iter(self.outputs.values())).tensor

    @property
    def tolerance(self) -> float:
        return next(iter(self.outputs.values())).tolerance

    @property
    def in_place(self) -> list[str]:
        return [name for name in self.outputs if name in self.inputs]

    @property
    def nbytes(self) -> int:
        answers = sum(each.values.nbytes for each in self.outputs.values())
        return answers + sum(array.nbytes for array in self.inputs.values())

    @staticmethod
    def of(workload: Workload, seed: int = 0) -> "Case":
        return Case.with_inputs(workload, workload.make_inputs(np.random.default_rng(seed)))

    @staticmethod
    def of_layer(workload: Workload) -> "Case":
        """With sums near 1, as a network has them. An activation that levels off would otherwise
        keep a large sum's rounding, but not the magnitude that the tolerance goes by."""
        made = workload.make_inputs(np.random.default_rng(0))
        arrays = dict(zip(workload.inputs, made, strict=True))
        if "weight" in arrays and workload.accumulator == "float32":
            arrays["weight"] *= (2 * workload.output.size / workload.flops) ** 0.5
        return Case.with_inputs(workload, list(arrays.values()))

    @staticmethod
    def with_inputs(workload: Workload, arrays: list[Array]) -> "Case":
        inputs = dict(zip(workload.inputs, arrays, strict=True))
        answer, tolerances = workload.reference(*arrays), workload.tolerances
        answers = answer if len(tolerances) > 1 else [answer]
        outputs = {
            name: Expected(values, tensor, tolerances[name])
            for (name, tensor), values in zip(workload.outputs.items(), answers, strict=True)
        }
        return Case(inputs, outputs, frozenset(workload.scalars))


class Checker:
    """A case's buffers on a device, each between two guard zones."""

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
        """Undo what a run has done in place."""
        for name in self.case.in_place:
            self._outputs[name].restore()

    def check(self, executable: Executable) -> tuple[dict[str, Buffer], str | None]:
        """Run once. Returns the buffers for further runs, and what was wrong, if anything."""
        scratch, textures = {}, {}
        for name, tensor in executable.program.scratch.items():
            if tensor.scope == "global":
                scratch[name] = _Guarded(self._device, _poison(tensor), _SCRATCH_GUARD)
            else:  # an image has no neighbours to guard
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


def mismatch(
    actual: Array, expected: Array, tolerance: float, name: str = "out", before: Array | None = None
) -> str | None:
    """Where `actual` is wrong, in words; None if it is right. `before` is what the array held."""
    stored = actual
    if actual.dtype == "bfloat16":
        actual = actual.astype(np.float32)
    if is_float(actual.dtype):
        largest = np.abs(expected).max(where=np.isfinite(expected), initial=0)
        with np.errstate(invalid="ignore"):
            right = np.abs(actual - expected) <= tolerance * largest
        if not right.all():
            right |= (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    else:
        right = actual == expected
    if right.all():
        return None
    first = tuple(int(i) for i in np.unravel_index(np.argmin(right), actual.shape))
    count = f"{actual.size - np.count_nonzero(right)} of {actual.size} values are wrong"
    if before is not None and stored[first].tobytes() == before[first].tobytes():
        # On a CPU, a sum keeps the very bits of a NaN that goes into it.
        adds = ", or was added to without being an input" if np.isnan(actual[first]) else ""
        return f"{count}: {name}{list(first)} was never written{adds}"
    return f"{count}: {name}{list(first)} is {actual[first]:.7g}, not {expected[first]:.7g}"


def disagreement(expected: dict[str, Array], outputs: Any) -> str | None:
    """Where a model's output is wrong, in words. `outputs` is one array, or several."""
    arrays = [outputs] if isinstance(outputs, np.ndarray) else outputs
    if len(arrays) != len(expected):
        return f"there are {len(arrays)} outputs, not {len(expected)}"
    pairs = zip(expected.items(), arrays, strict=True)
    faults = (tensor_fault(name, array, wanted) for (name, wanted), array in pairs)
    return next(filter(None, faults), None)


def tensor_fault(name: str, actual: Array, expected: Array, is_half: bool = False) -> str | None:
    """Where a model's tensor is wrong, in words. `is_half` says that 16-bit floats made it."""
    if fault := misfit(name, actual, expected):
        return fault
    is_half = is_half or expected.itemsize == 2
    tolerance = _HALF_MODEL_TOLERANCE if is_half else _MODEL_TOLERANCE
    fault = mismatch(np.atleast_1d(actual), np.atleast_1d(expected), tolerance)
    return fault and f"{name}: {fault}"


def misfit(name: str, actual: Array, expected: Array) -> str | None:
    """How a tensor's shape or dtype is wrong, in words."""
    if (actual.shape, actual.dtype) == (expected.shape, expected.dtype):
        return None
    return f"{name} is {actual.dtype} {actual.shape}, not {expected.dtype} {expected.shape}"


class _Guarded:
    def __init__(self, device: Device, contents: Array, guard: int) -> None:
        self._device, self.contents = device, np.asarray(contents, order="C")
        nbytes, tail = contents.nbytes, contents.nbytes % GUARD_BYTES
        whole = device.allocate(GUARD_BYTES + nbytes + GUARD_BYTES)
        self.buffer = device.slice(whole, GUARD_BYTES, nbytes)
        # A slice must start on a boundary, so the rear one takes in the tail of the contents.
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
    """An output in which every value is wrong until the kernel has written it."""
    values, tensor, _ = expected
    if not tensor.is_float:
        return np.asarray(~values.astype(tensor.dtype))
    unwritten = _filled(tensor.nbytes, _UNWRITTEN).view(tensor.dtype).reshape(tensor.shape)
    unwritten[np.isnan(values)] = 0
    return unwritten
