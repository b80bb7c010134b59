"""Resize is lowered one axis at a time, with indices and weights computed at compile time.

Sizes and places are in float32, as in ONNX Runtime and PyTorch. The scale 0.7 is stored as a
little less, so exact arithmetic would make 6 pixels of 10 where they make 7.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from autotune.errors import Error
from autotune.graph.budget import require_table
from autotune.graph.builder import Builder
from autotune.graph.node import Node
from autotune.graph.nodes import lowers, shapes
from autotune.tensor import MAX_ELEMENTS, Array, Shape
from autotune.view import View

_TIE = 1e-6  # ONNX Runtime takes a place this near to a half for a tie
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5 - _TIE),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


class _Stretch(NamedTuple):
    length: int
    outputs: int
    scale: np.float32


def _stretches(node: Node) -> list[_Stretch]:
    """Return what the node does to each axis."""
    shape = node.tensor(0).shape
    axes = [node.axis(each) for each in node.attribute("axes", range(len(shape)))]
    scales = node.numbers(1, "scales") if node.opset < 11 else node.numbers(2)
    given, lengths = scales or node.numbers(3), np.array([shape[a] for a in axes], np.float32)
    if len(given) != len(axes) or not all(0 < each <= MAX_ELEMENTS for each in given):
        raise Error(f"it needs a positive scale or size for each of {len(axes)} axes")
    if not all(shape):
        raise Error("its input is empty")
    factors = np.array(given, np.float32) / (1 if scales else lengths)
    counts = lengths * factors if scales else np.array(given)
    policy = node.attribute("keep_aspect_ratio_policy", "stretch")
    if policy != "stretch" and not scales:
        factors[:] = factors.min() if policy == "not_larger" else factors.max()
        counts = (lengths * factors).astype(float) + 0.5
    stretches = [_Stretch(length, length, np.float32(1)) for length in shape]
    for axis, count, factor in zip(axes, counts, factors, strict=True):
        if factor != 1:  # float32 does not hold every length
            stretches[axis] = _Stretch(shape[axis], int(count), factor)
    return stretches


@shapes("Resize", "Upsample")
def _shape(node: Node) -> Shape | None:
    factors = node.inputs[1:] if node.opset < 11 else node.inputs[2:]
    if any(value is not None and value.const_value is None for value in factors):
        return None
    return tuple(each.outputs for each in _stretches(node))


@lowers("Resize", "Upsample")
def _resize(b: Builder, node: Node, x: View, *_: View) -> View:
    stretches, mode = _stretches(node), node.attribute("mode", "nearest")
    if node.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Error("it has the coordinate_transformation_mode tf_crop_and_resize")
    if node.result().shape == x.shape:  # both runtimes copy, whatever the scales
        return x
    is_smoothed = mode != "nearest" and node.attribute("antialias")
    # The innermost axis is the slowest to take along, so it goes first, while there is least of it.
    for axis, stretch in reversed(list(enumerate(stretches))):
        # With antialias, both runtimes also leave alone each axis that keeps its length.
        if stretch.scale == 1 or (is_smoothed and stretch.outputs == stretch.length):
            continue
        require_table(64 * max(stretch.length, stretch.outputs))
        places = _places(node, *stretch).astype(float)
        if mode == "nearest":
            indices, weights = _rounding(node, stretch)(places)[:, None], []
        else:
            indices, shares = _filter(node, places, stretch.length, float(stretch.scale))
            weights = [b.constant(shares.astype(np.float32))]
        indices = indices.clip(0, stretch.length - 1).astype(np.int64)
        x = b.take(x, axis, b.constant(indices), *weights)
    return x


def _rounding(node: Node, stretch: _Stretch) -> Callable[[Array], Array]:
    if node.opset < 11:
        return np.ceil if stretch.scale < 1 else np.floor
    return _ROUNDINGS[node.attribute("nearest_mode", "round_prefer_floor")]


def _places(node: Node, length: int, count: int, scale: np.float32) -> Array:
    """Return where each output lies in the input."""
    outputs = np.arange(count, dtype=np.float32)
    centred = (outputs + 0.5) / scale - 0.5
    default = "asymmetric" if node.opset < 11 else "half_pixel"
    match mode := node.attribute("coordinate_transformation_mode", default):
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
