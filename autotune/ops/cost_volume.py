"""FlowNet's correlation compares two images at each pixel, for a square of displacements."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.errors import Error
from autotune.ops import arguments
from autotune.ops.convolution import LARGEST_STEP
from autotune.ops.epilogue import ChainLike, Fusable, checked
from autotune.tensor import Array, Shape, Tensor


@dataclass(frozen=True, repr=False)
class Correlation(Fusable):
    op = "correlation"

    data: Shape
    kernel_size: int = 1
    max_displacement: int = 4
    stride1: int = 1
    stride2: int = 1
    padding: int = 4
    multiply: bool = True
    dtype: str = "float32"

    @property
    def shifts(self) -> int:
        """There are this many displacements along one axis."""
        return self.max_displacement // self.stride2 * 2 + 1

    @property
    def first_shift(self) -> int:
        """At its first shift, the first output's window starts here in the padded `other`."""
        return self.max_displacement % self.stride2

    @property
    def terms(self) -> int:
        """One output is the mean of this many terms."""
        return self.data[1] * self.kernel_size**2

    @property
    def channel_axis(self) -> int:
        return -3

    @property
    def main_inputs(self) -> dict[str, Tensor]:
        return dict.fromkeys(["data", "other"], Tensor(self.data, self.dtype))

    @property
    def output(self) -> Tensor:
        lost = 2 * (self.max_displacement - self.padding) + self.kernel_size
        image = ((size - lost) // self.stride1 + 1 for size in self.data[2:])
        return Tensor((self.data[0], self.shifts**2, *image), self.dtype)

    @property
    def flops(self) -> int:
        return 2 * self.output.size * self.terms

    def main_reference(self, *arrays: Array) -> Array:
        data, other = (np.pad(each, [(0, 0)] * 2 + [(self.padding,) * 2] * 2) for each in arrays)
        (batch, _, rows, columns), step = self.output.shape, self.stride1
        out = np.zeros((batch, self.shifts, self.shifts, rows, columns))

        def pixels(image: Array, top: int, left: int) -> Array:
            return image[..., top::step, left::step][..., :rows, :columns]

        for y, x, i, j in np.ndindex(self.shifts, self.shifts, *[self.kernel_size] * 2):
            a = pixels(data, self.max_displacement + i, self.max_displacement + j)
            b = pixels(other, *(self.first_shift + np.multiply((y, x), self.stride2) + (i, j)))
            out[:, y, x] += (a * b if self.multiply else abs(a - b)).sum(axis=1)
        return out.reshape(self.output.shape) / self.terms


def correlation(
    data: Sequence[int],
    *,
    kernel_size: int = 1,
    max_displacement: int = 4,
    stride1: int = 1,
    stride2: int = 1,
    padding: int = 4,
    multiply: bool = True,
    activation: str | None = None,
    epilogue: ChainLike = (),
    dtype: str = "float32",
) -> Correlation:
    """Correlate two images of shape `data` (N, C, H, W). The result has a channel for each shift.

    Windows lie `stride1` apart, and their shifts `stride2`. Each output is the mean of the
    products in two windows, or without `multiply` of their absolute differences.
    """
    workload = Correlation(
        arguments.shape("data", data, "N, C, H, W"),
        _step("kernel_size", kernel_size, minimum=1),
        _step("max_displacement", max_displacement, minimum=0),
        _step("stride1", stride1, minimum=1),
        _step("stride2", stride2, minimum=1),
        _step("padding", padding, minimum=0),
        arguments.flag("multiply", multiply),
        arguments.dtype(dtype, arguments.FACTORS),
        **checked(activation=activation, epilogue=epilogue),
    )
    if workload.kernel_size % 2 == 0:
        raise Error(f"kernel_size must be odd, not {workload.kernel_size}")
    if min(workload.output.shape) < 1:
        raise Error(
            f"max_displacement={workload.max_displacement} with kernel_size={workload.kernel_size} "
            f"leaves no output of data {workload.data} with padding={workload.padding}"
        )
    return workload


def _step(name: str, given: int, minimum: int) -> int:
    if (value := arguments.integer(name, given, minimum)) > LARGEST_STEP:
        raise Error(f"{name} can be at most {LARGEST_STEP}, not {value}")
    return value
