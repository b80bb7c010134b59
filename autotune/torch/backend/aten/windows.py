"""These functions translate convolution and pooling."""

from collections.abc import Sequence
from typing import Any

from onnx_ir import Value

from autotune.errors import Error
from autotune.extent import NeedsSize, is_symbolic
from autotune.torch.backend.aten import UNREAD, translates
from autotune.torch.backend.writer import Writer, shape_of


@translates("convolution")
def _convolution(
    w: Writer,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    is_transposed: bool,
    output_padding: Any,
    groups: int,
) -> Value:
    rank = len(shape_of(weight)) - 2
    geometry = _geometry(rank, stride, padding) | {"dilations": _each(rank, dilation)}
    if is_transposed:
        geometry["output_padding"] = _each(rank, output_padding)
    kind = "ConvTranspose" if is_transposed else "Conv"
    return w.op(kind, x, weight, bias, group=groups, **geometry)


@translates("torchvision.deform_conv2d")
def _deformable(
    w: Writer, x: Value, weight: Value, offset: Value, mask: Value, *rest: Any
) -> Value:
    if len(rest) != 10:
        raise Error(UNREAD)
    bias, *steps, groups, offset_groups, has_mask = rest
    geometry = _geometry(2, steps[:2], steps[2:4]) | {"dilations": steps[4:]}
    inputs = x, weight, offset, bias, mask if has_mask else None
    return w.op("DeformConv", *inputs, group=groups, offset_group=offset_groups, **geometry)


@translates("max_pool2d_with_indices", "max_pool3d_with_indices")
def _max_pool(
    w: Writer, x: Value, taps: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Value:
    more = {"dilations": _each(_rank(w), dilation), "ceil_mode": int(ceil_mode)}
    return _pool(w, "MaxPool", x, taps, stride, padding, **more)


@translates("avg_pool2d", "avg_pool3d")
def _average_pool(
    w: Writer,
    x: Value,
    taps: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Value:
    if divisor is not None:
        raise Error("there is no kernel for divisor_override")
    more = {"ceil_mode": int(ceil_mode), "count_include_pad": int(counts_padding)}
    return _pool(w, "AveragePool", x, taps, stride, padding, **more)


@translates(*(f"{name}_pool{n}d" for name in ("_adaptive_avg", "adaptive_max") for n in (2, 3)))
def _adaptive_pool(w: Writer, x: Value, sizes: list[int]) -> Value:
    image = list(zip(shape_of(x)[-len(sizes) :], sizes, strict=True))
    if is_symbolic(image):
        raise NeedsSize("its windows depend on the image's size")
    if any(length % count for length, count in image):
        raise Error("there is no kernel for windows of several sizes")
    taps = [length // count for length, count in image]
    if max(taps) == 1:
        return x
    return _pool(w, "MaxPool" if "max" in w.kind else "AveragePool", x, taps, taps, 0)


def _pool(
    w: Writer, kind: str, x: Value, taps: Any, stride: Any, padding: Any, **more: Any
) -> Value:
    rank = _rank(w)
    geometry = _geometry(rank, stride or taps, padding) | {"kernel_shape": _each(rank, taps)}
    if len(shape_of(x)) == rank + 2:
        return w.op(kind, x, **geometry, **more)
    return w.op("Squeeze", w.op(kind, w.op("Unsqueeze", x, [0]), **geometry, **more), [0])


def _rank(w: Writer) -> int:
    return 3 if "3d" in w.kind else 2


def _geometry(rank: int, stride: Any, padding: Any) -> dict[str, Any]:
    return {"strides": _each(rank, stride), "pads": _each(rank, padding) * 2}


def _each(rank: int, sizes: int | Sequence[int]) -> list[int]:
    """One number stands for every axis."""
    listed = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    return listed * (rank // len(listed))
