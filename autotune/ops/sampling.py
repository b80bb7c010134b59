"""This module describes the sampling of an image at points that are given as data."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.errors import Error
from autotune.ops import arguments
from autotune.ops.workload import Workload
from autotune.tensor import Array, Shape, Tensor

TAPS = {"nearest": 1, "linear": 2, "cubic": 4}  # along each axis
PADDINGS = ("zeros", "border", "reflection")


@dataclass(frozen=True, repr=False)
class GridSample(Workload):
    """`data` is (batch, *image, channels), and each of its images is sampled at so many `points`.

    A point's coordinates run from -1 to 1, and that of the innermost axis comes first. As in ONNX
    Runtime, a position that is NaN, or 2^62 pixels away, is taken for -1.
    """

    op = "grid_sample"

    data: Shape
    points: int
    mode: str = "linear"
    padding: str = "zeros"
    align_corners: bool = False
    dtype: str = "float32"

    @property
    def image(self) -> Shape:
        return self.data[1:-1]

    @property
    def taps(self) -> int:
        return TAPS[self.mode]

    @property
    def inputs(self) -> dict[str, Tensor]:
        grid = Tensor((self.data[0], self.points, len(self.image)), "float32")
        return {"data": Tensor(self.data, self.dtype), "grid": grid}

    @property
    def output(self) -> Tensor:
        return Tensor((self.data[0], self.points, self.data[-1]), self.dtype)

    @property
    def flops(self) -> int:
        return 2 * int(self.taps ** len(self.image)) * self.output.size

    def reference(self, *arrays: Array) -> Array:
        data, grid = arrays
        axes = [self._taps(grid[..., -1 - n], length) for n, length in enumerate(self.image)]
        result, images = np.zeros(self.output.shape), np.arange(len(data))[:, None]
        for taps in itertools.product(*axes):
            pixels, weights = zip(*taps, strict=True)
            is_inside = (np.min(pixels, axis=0) >= 0)[..., None]
            values = np.where(is_inside, data[images, *pixels], 0)
            result += np.prod(weights, axis=0)[..., None] * values
        return result

    def _taps(self, coordinates: Array, length: int) -> list[tuple[Array, Array]]:
        """Return each tap's pixels, or -1 for zeros, and its weights. Positions are in float32."""
        shifted, edge = coordinates.astype(np.float32) + 1, 0 if self.align_corners else -0.5
        position = shifted / 2 * (length - 1) if self.align_corners else (shifted * length - 1) / 2
        position = np.where(abs(position) < 2.0**62, position, edge).astype(np.float64)
        nearest = np.rint(position) if self.mode == "nearest" else np.floor(position)
        taps, span = [], length - 1 - 2 * edge
        for tap in range(-((self.taps - 1) // 2), self.taps // 2 + 1):
            pixel, distance = nearest + tap, abs(position - nearest - tap)
            if self.padding == "reflection" and span:
                pixel = edge + span - abs(abs(pixel - edge) % (2 * span) - span)
            inside = np.clip(pixel, 0, length - 1)
            pixel = np.where(inside == pixel, pixel, -1) if self.padding == "zeros" else inside
            taps.append((pixel.astype(np.int64), self._weight(distance)))
        return taps

    def _weight(self, distance: Array) -> Array:
        """The cubic is Keys's, with a = -0.75."""
        if self.mode != "cubic":
            return 1 - distance if self.mode == "linear" else np.ones_like(distance)
        near, far = (
            np.polyval([1.25, -2.25, 0, 1], distance),
            np.polyval([-0.75, 3.75, -6, 3], distance),
        )
        return np.where(distance <= 1, near, far)


def grid_sample(
    data: Sequence[int],
    points: int,
    *,
    mode: str = "linear",
    padding: str = "zeros",
    align_corners: bool = False,
    dtype: str = "float32",
) -> GridSample:
    if not 3 <= len(shape := arguments.shape("data", data)) <= 5:
        raise Error(f"data needs a batch, one to three axes of an image and channels, not {shape}")
    return GridSample(
        shape,
        arguments.integer("points", points, minimum=1),
        arguments.one_of("mode", mode, TAPS),
        arguments.one_of("padding", padding, PADDINGS),
        arguments.flag("align_corners", align_corners),
        arguments.dtype(dtype),
    )
