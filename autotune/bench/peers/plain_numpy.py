"""NumPy is a peer for GEMMs, softmax and reductions."""

from collections.abc import Callable

import numpy as np

from autotune.bench.timing import Contender, on_host
from autotune.devices import Device
from autotune.ops.products import Product
from autotune.ops.reductions import Reduce, Softmax
from autotune.ops.workload import Workload
from autotune.tensor import Array


def contenders(workload: Workload, arrays: list[Array], device: Device) -> dict[str, Contender]:
    call = _function(workload, arrays, out=np.empty(*workload.output))
    return {"NumPy": on_host(np.__version__, call, call)} if call else {}


def _function(workload: Workload, arrays: list[Array], out: Array) -> Callable[[], Array] | None:
    if (
        isinstance(workload, Product)
        and workload.activation in (None, "relu")
        and not workload.epilogue
        and workload.dtype != "int8"
    ):
        return lambda: _product(workload, out, *arrays)
    if isinstance(workload, Softmax):
        return lambda: _softmax(workload, out, arrays[0])
    if isinstance(workload, Reduce) and not (workload.finds_index and _several(workload.axis)):
        reducer = getattr(np, workload.reducer)
        axis = workload.axis if _several(workload.axis) else workload.axis and workload.axis[0]
        return lambda: reducer(arrays[0], axis, out=out, keepdims=workload.keepdims)
    return None


def _several(axes: tuple[int, ...] | None) -> bool:
    return axes is not None and len(axes) > 1


def _product(workload: Product, out: Array, data: Array, weight: Array, *bias: Array) -> Array:
    np.matmul(data, weight.mT, out=out)
    if bias:
        out += bias[0]
    return np.maximum(out, 0, out=out) if workload.activation else out


def _softmax(workload: Softmax, out: Array, data: Array) -> Array:
    np.subtract(data, data.max(workload.axis, keepdims=True), out=out)
    if workload.log:
        out -= np.log(np.exp(out).sum(workload.axis, keepdims=True))
    else:
        out /= np.exp(out, out=out).sum(workload.axis, keepdims=True)
    return out
