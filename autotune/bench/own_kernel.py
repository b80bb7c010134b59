"""A user's kernel can be a benchmark too. No library has it, so it has no peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from autotune.bench.comparison import Comparison
from autotune.bench.results import Result
from autotune.bench.timing import Contender
from autotune.dispatch import Kernel
from autotune.measure.case import Case
from autotune.measure.mismatch import mismatch
from autotune.measure.timing import restoring
from autotune.ops.user.kernel import Custom
from autotune.tensor import Array


def series_of(workload: Custom) -> dict[str, Any]:
    """Identify the series without the source, so that a slowing edit shows as a regression."""
    edited = ("source", "headers", "options")
    return {name: value for name, value in workload.to_json().items() if name not in edited}


def own_comparison(result: Result, kernel: Kernel, case: Case) -> Comparison:
    device = kernel.device
    inputs = {
        name: value if name in case.scalars else device.to_device(value)
        for name, value in case.inputs.items()
    }
    out = [device.empty(each.tensor) for name, each in case.outputs.items() if name not in inputs]
    enqueue = partial(kernel, *inputs.values(), out=out)

    def restore() -> None:
        for name in case.in_place:
            device.write(device.buffer_of(inputs[name]), case.inputs[name])

    def outputs() -> list[Array]:
        restore()
        given = enqueue()
        arrays = [np.empty(*each.tensor) for each in case.outputs.values()]
        for array, on_device in zip(arrays, given if arrays[1:] else [given], strict=True):
            device.read(device.buffer_of(on_device), array)
        return arrays

    def fault(arrays: list[Array]) -> str | None:
        pairs = zip(arrays, case.outputs.items(), strict=True)
        faults = (mismatch(got, each.values, each.tolerance, name) for got, (name, each) in pairs)
        return next(filter(None, faults), None)

    time: Callable[[int], float] = partial(device.time, enqueue)
    ours = Contender("", outputs, restoring(time, restore) if case.in_place else time)
    return Comparison(result, ours, fault)
