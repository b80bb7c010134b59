"""These functions translate what makes a tensor from sizes. At fixed sizes those are constants."""

from typing import Any

import torch
from onnx_ir import Value

from autotune.errors import Error
from autotune.extent import Extent
from autotune.torch.backend.aten import UNREAD, translates
from autotune.torch.backend.recording import FILLS
from autotune.torch.backend.writer import Writer, shape_of

_SEEN_IN_THE_RESULT = {"dtype", "layout", "device", "memory_format"}


def _require_plain(pin_memory: bool | None = None, **others: Any) -> None:
    if pin_memory or others.keys() - _SEEN_IN_THE_RESULT:
        raise Error(UNREAD)


@translates(*FILLS, "zeros", "ones", "full", "empty", "scalar_tensor")
def _fill(w: Writer, *given: Any, **options: Any) -> Value:
    _require_plain(**options)
    fill = given[-1] if "full" in w.kind or "scalar" in w.kind else int("ones" in w.kind)
    return w.expand(w.cast(fill), w.result.shape)


@translates("arange")
def _arange(w: Writer, *bounds: Any, **options: Any) -> Value:
    _require_plain(**options)
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if not isinstance(start, int | Extent) or not isinstance(step, int):
        raise Error("there is no kernel that counts in such steps")
    limits = start, start + w.result.shape[0] * step, step
    counted = w.op("Range", *map(w.whole_numbers, limits))
    return w.cast(w.typed(counted, w.result._replace(dtype=torch.int64)))


@translates("tril", "triu")
def _triangle(w: Writer, x: Value, diagonal: int) -> Value:
    return w.op("Trilu", x, w.whole_numbers(diagonal), upper=int(w.kind == "triu"))


@translates("repeat")
def _repeat(w: Writer, x: Value, counts: list[int]) -> Value:
    shape = (*[1] * (len(counts) - len(shape_of(x))), *shape_of(x))
    return w.op("Tile", w.reshape(x, shape), counts)
