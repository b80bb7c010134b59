"""Resize is lowered one axis at a time, with tables of indices and weights.

They are constants, but for a symbolic axis each call computes them in the same arithmetic.

Sizes and places are in float32, as in ONNX Runtime and PyTorch. The scale 0.7 is stored as a
little less, so exact arithmetic would make 6 pixels of 10 where they make 7.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from autotune.errors import Error
from autotune.extent import NeedsSize, is_positive, is_symbolic, magnitude, maximum
from autotune.graph.budget import require_table
from autotune.graph.builder import Builder
from autotune.graph.node import Node
from autotune.graph.nodes import lowers, shapes
from autotune.graph.nodes.elementwise import cast
from autotune.graph.nodes.signs import selected
from autotune.tensor import MAX_ELEMENTS, Array, Shape
from autotune.view import View

_TIE = 1e-6  # ONNX Runtime takes a place this near to a half for a tie
_FINEST_SCALE = 64  # A symbolic length is scaled by a multiple of one in so many,
_LONGEST = 2**24 // _FINEST_SCALE  # which float32 does exactly up to this size.
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5 - _TIE),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


class _Stretch(NamedTuple):
    length: int
    outputs: int
    scale: np.float32 | None  # None where it is the ratio of two symbolic sizes


def _stretches(node: Node) -> list[_Stretch]:
    """Return what the node does to each axis."""
    shape = node.tensor(0).shape
    axes = [node.axis(each) for each in node.attribute("axes", range(len(shape)))]
    scales = node.numbers(1, "scales") if node.opset < 11 else node.numbers(2)
    given = scales or node.numbers(3)
    if len(given) != len(axes) or not all(is_symbolic(n) or 0 < n <= MAX_ELEMENTS for n in given):
        raise Error(f"it needs a positive scale or size for each of {len(axes)} axes")
    if not all(shape):
        raise Error("its input is empty")
    stretch = _by_scale if scales else _to_size
    changes = {axis: stretch(shape[axis], each) for axis, each in zip(axes, given, strict=True)}
    policy = node.attribute("keep_aspect_ratio_policy", "stretch")
    if policy != "stretch" and not scales:
        if is_symbolic(changes):
            raise NeedsSize("it keeps the aspect ratio of a symbolic image")
        factors = np.array([each.scale for each in changes.values()])
        factor = factors.min() if policy == "not_larger" else factors.max()
        for axis in axes:
            count = int(float(np.float32(shape[axis]) * factor) + 0.5)
            changes[axis] = _Stretch(shape[axis], count, factor)
    stretches = [_Stretch(length, length, np.float32(1)) for length in shape]
    for axis, change in changes.items():
        if change.scale != 1:  # float32 does not hold every length
            stretches[axis] = change
            if is_symbolic(change):
                _assume_usual(node, change)
    return stretches


def _by_scale(length: int, given: float) -> _Stretch:
    scale = np.float32(given)
    if not is_symbolic(length):
        return _Stretch(length, int(np.float32(length) * scale), scale)
    numerator, denominator = scale.as_integer_ratio()
    if denominator > _FINEST_SCALE:
        raise NeedsSize(f"its scale {scale} gives sizes that depend on rounding")
    return _Stretch(length, length * numerator // denominator, scale)


def _to_size(length: int, outputs: int) -> _Stretch:
    if not is_symbolic(length, outputs):
        return _Stretch(length, outputs, np.float32(outputs) / np.float32(length))
    is_whole = not is_symbolic(factor := outputs // length) and factor * length == outputs
    return _Stretch(length, outputs, np.float32(factor) if is_whole else None)


def _assume_usual(node: Node, stretch: _Stretch) -> None:
    """Leave out the sizes that are empty, that float32 rounds, or that a scale does not change."""
    length, outputs, scale = stretch
    for size in length, outputs:
        node.assume_at_least(size, 1)
        node.assume_at_least(_LONGEST, size)
    if scale is not None and scale > 1:
        node.assume_at_least(outputs, length + 1)


@shapes("Resize", "Upsample")
def _shape(node: Node) -> Shape | None:
    factors = node.inputs[1:] if node.opset < 11 else node.inputs[2:]
    if any(v is not None and v.const_value is None and "extents" not in v.meta for v in factors):
        return None
    return tuple(each.outputs for each in _stretches(node))


@lowers("Resize", "Upsample")
def _resize(b: Builder, node: Node, x: View, *_: View) -> View:
    if node.attribute("mode", "nearest") == "nearest":
        return selected(b, partial(_resized, b, node), x)
    return _resized(b, node, x)


def _resized(b: Builder, node: Node, x: View) -> View:
    stretches, mode = _stretches(node), node.attribute("mode", "nearest")
    if node.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Error("it has the coordinate_transformation_mode tf_crop_and_resize")
    if node.result().shape == x.shape:  # both runtimes copy, whatever the scales
        return x
    is_smoothed, dtype = mode != "nearest" and node.attribute("antialias"), x.dtype
    if mode == "linear" and not is_smoothed and dtype in ("int8", "uint8"):
        x = cast(b, x, "float32")  # ONNX Runtime too interpolates floats, and drops the fraction.
    # With antialias, both runtimes also leave alone each axis that keeps its length.
    changed = [
        (axis, stretch)
        for axis, stretch in enumerate(stretches)
        if stretch.scale != 1 and not (is_smoothed and stretch.outputs == stretch.length)
    ]
    # The innermost axis is the slowest to take along, so it goes first, while there is least of it.
    for axis, stretch in reversed(changed):
        is_enlarged = magnitude(stretch.outputs) >= magnitude(stretch.length)
        if axis == changed[0][0] and is_enlarged and node.outputs[0].is_graph_output():
            x = b.dense(x)  # An output needs ONNX's order, and a smaller tensor is copied sooner.
        if is_symbolic(stretch):
            x = b.take(x, axis, *_computed_tables(b, node, stretch))
            continue
        assert stretch.scale is not None
        require_table(64 * max(stretch.length, stretch.outputs))
        places = _places(node, stretch.length, stretch.outputs, stretch.scale).astype(float)
        if mode == "nearest":
            indices, weights = _ROUNDINGS[_rounding(node, stretch)](places)[:, None], []
        else:
            indices, shares = _filter(node, places, stretch.length, float(stretch.scale))
            weights = [b.constant(shares.astype(np.float32))]
        indices = indices.clip(0, stretch.length - 1).astype(np.int64)
        x = b.take(x, axis, b.constant(indices), *weights)
    return cast(b, x, dtype)


def _rounding(node: Node, stretch: _Stretch) -> str:
    if node.opset < 11:
        return "ceil" if stretch.scale is not None and stretch.scale < 1 else "floor"
    return str(node.attribute("nearest_mode", "round_prefer_floor"))


def _coordinates(node: Node) -> str:
    default = "asymmetric" if node.opset < 11 else "half_pixel"
    return str(node.attribute("coordinate_transformation_mode", default))


def _places(node: Node, length: int, count: int, scale: np.float32) -> Array:
    """Return where each output lies in the input."""
    outputs = np.arange(count, dtype=np.float32)
    centred = (outputs + 0.5) / scale - 0.5
    match mode := _coordinates(node):
        case "half_pixel":
            return centred
        case "pytorch_half_pixel":
            return centred * (count > 1)
        case "half_pixel_symmetric":
            offset = length / 2 * (1 - count / (scale * length))
            return np.array(offset + (outputs.astype(float) + 0.5) / scale - 0.5, np.float32)
        case "align_corners":
            return outputs * (length - 1) / (count - 1 or 1)
        case "asymmetric":
            return outputs / scale
        case "tf_half_pixel_for_nn":
            return (outputs + 0.5) / scale
    raise Error(f"it has the coordinate_transformation_mode {mode}")


def _filter(node: Node, places: Array, length: int, scale: float) -> tuple[Array, Array]:
    """Return the indices around each place, and their weights."""
    is_cubic = node.attribute("mode") == "cubic"
    narrowing = min(scale, 1) if node.attribute("antialias") else 1
    if not is_cubic and not node.attribute("antialias"):
        # The values are the same without this, but the runtimes' taps decide where a NaN goes.
        places = places.clip(0, length - 1)
    reach = math.ceil((2 if is_cubic else 1) / narrowing)
    indices = np.floor(places)[:, None] + np.arange(1 - reach, reach + 1)
    d, a = np.abs(indices - places[:, None]) * narrowing, node.attribute("cubic_coeff_a", -0.75)
    if is_cubic:
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        weights = np.select([d <= 1, d < 2], [near, far])
    else:
        weights = np.maximum(1 - d, 0)
    if node.attribute("exclude_outside"):
        weights = weights * ((indices >= 0) & (indices < length))
    return indices, weights / weights.sum(axis=1, keepdims=True)


def _computed_tables(b: Builder, node: Node, stretch: _Stretch) -> list[View]:
    """Return the indices, and for a linear filter the weights, as the results of steps."""
    mode, last = node.attribute("mode", "nearest"), stretch.length - 1
    if mode == "cubic" or (mode != "nearest" and node.attribute("antialias")):
        raise NeedsSize("along a symbolic axis it is only nearest, or linear without antialias")
    places = b.apply("min", b.apply("max", _computed_places(b, node, stretch), 0), last)
    below = b.apply("floor", places)
    fraction = b.apply("sub", places, below)
    if mode == "nearest":
        if (rounding := _rounding(node, stretch)) in ("floor", "ceil"):
            return [cast(b, b.apply(rounding, places), "int64")]
        tie = _TIE if rounding == "round_prefer_floor" else -_TIE
        is_up = b.apply("less", tie, b.apply("sub", fraction, 0.5), dtype="bool")
        return [cast(b, b.apply("where", is_up, b.apply("add", below, 1), below), "int64")]
    taps = b.constant(np.array([0, 1], np.float32))
    weights = b.apply("abs", b.apply("sub", b.apply("sub", 1, taps), fraction))
    if stretch.scale is None:  # Where the sizes turn out equal, no NaN may reach a neighbour.
        differ = is_positive(abs(stretch.outputs - stretch.length))
        is_resized = b.apply("nonzero", b.arange(1, differ), dtype="bool")
        taps, weights = b.apply("mul", taps, differ), b.apply("where", is_resized, weights, 0.5)
    return [cast(b, b.apply("min", b.apply("add", below, taps), last), "int64"), weights]


def _computed_places(b: Builder, node: Node, stretch: _Stretch) -> View:
    """Compute what `_places` does, as a column."""
    (length, count, scale), mode = stretch, _coordinates(node)
    is_exact = scale is not None and math.frexp(scale)[0] == 0.5 and mode != "align_corners"
    if not (is_exact or b.target.is_cpu or b.target.kind.attribute("dialect") != "opencl"):
        raise NeedsSize("OpenCL's division may round a place to another pixel")
    outputs = cast(b, b.places((count, 1), 0), "float32")
    if mode == "align_corners":
        return b.apply("div", b.apply("mul", outputs, length - 1), maximum(count - 1, 1))
    if scale is None:
        divisor: View | float = b.apply("div", cast(b, b.arange(1, count), "float32"), length)
    else:
        divisor = float(scale)
    if mode == "asymmetric":
        return b.apply("div", outputs, divisor)
    if mode not in ("half_pixel", "pytorch_half_pixel"):
        raise NeedsSize(f"it has the coordinate_transformation_mode {mode} on a symbolic axis")
    centred = b.apply("sub", b.apply("div", b.apply("add", outputs, 0.5), divisor), 0.5)
    return centred if mode == "half_pixel" else b.apply("mul", centred, is_positive(count - 1))
