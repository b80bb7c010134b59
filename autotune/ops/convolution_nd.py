"""This module describes 1D and 3D convolutions, and transposed ones of one to three dimensions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from autotune.errors import Error
from autotune.ops import arguments
from autotune.ops.convolution import LARGEST_STEP, PRECISIONS, Conv2d, conv2d
from autotune.ops.epilogue import ChainLike, Fusable, checked
from autotune.ops.geometry import Dimension, Geometry
from autotune.tensor import Array, Shape, Tensor

Sizes = int | Sequence[int]


@dataclass(frozen=True, repr=False)
class Convolution(Fusable):
    """A tuple of equal numbers is held as just one, and a layout only if it is channels-last."""

    axes: ClassVar[str]  # of the image
    is_transposed: ClassVar[bool] = False

    data: Shape
    weight: Shape
    stride: tuple[int, ...] = (1,)
    padding: tuple[int, ...] = (0,)  # before each axis, and then after each
    output_padding: tuple[int, ...] = (0,)
    dilation: tuple[int, ...] = (1,)
    groups: int = 1
    layout: str | None = None
    dtype: str = "float32"
    precision: str | None = None

    def spelled(self, name: str) -> tuple[int, ...]:
        """Return the field `name` in full, with a number for each axis or each side."""
        values: tuple[int, ...] = getattr(self, name)
        return values * (len(self.axes) * (2 if name == "padding" else 1) // len(values))

    @cached_property
    def geometry(self) -> Geometry:
        rank, is_last = len(self.axes), self.layout is not None
        sizes = self.data[1:-1] if is_last else self.data[2:]
        has_filters_last = is_last and not self.is_transposed
        if self.is_transposed:
            channels, filters, *taps = self.weight[0] // self.groups, *self.weight[1:]
        elif has_filters_last:
            *taps, channels, filters = *self.weight[:-1], self.weight[-1] // self.groups
        else:
            filters, channels, *taps = self.weight[0] // self.groups, *self.weight[1:]
        padding, dimensions = self.spelled("padding"), [Dimension()] * (3 - rank)
        steps = map(self.spelled, ("stride", "dilation", "output_padding"))
        for size, count, before, after, stride, dilation, extra in zip(
            sizes, taps, padding[:rank], padding[rank:], *steps, strict=True
        ):
            reach = (count - 1) * dilation - before - after
            last = (size - 1) * stride + reach + extra
            last = last if self.is_transposed else (size - 1 - reach) // stride
            dimensions.append(Dimension(size, last + 1, count, stride, dilation, before))
        counts = self.data[0], self.groups, channels, filters
        return Geometry(*counts, tuple(dimensions), is_last, self.is_transposed, has_filters_last)

    @property
    def channel_axis(self) -> int:
        return -1 if self.layout else -1 - len(self.axes)

    @property
    def main_inputs(self) -> dict[str, Tensor]:
        return {"data": Tensor(self.data, self.dtype), "weight": Tensor(self.weight, self.dtype)}

    @property
    def output(self) -> Tensor:
        return Tensor(self.geometry.output_shape(len(self.axes)), self.dtype)

    @property
    def flops(self) -> int:
        return self.geometry.flops

    @property
    def tolerance(self) -> float:
        return 1e-2 if self.precision == "tf32" else super().tolerance

    @property
    def former_keys(self) -> list[str]:
        """An exact convolution also uses the plain one's records, where their templates apply."""
        return [replace(self, precision=None).key] if self.precision == "exact" else []

    def main_reference(self, *arrays: Array) -> Array:
        return self.geometry.convolved(*arrays).reshape(self.output.shape)

    @classmethod
    def validated(
        cls,
        data: Any,
        weight: Any,
        groups: Any,
        layout: Any,
        steps: dict[str, Any],
        dtype: Any,
        precision: Any,
        **fused: Any,
    ) -> Self:
        first, last = f"NC{cls.axes}", f"N{cls.axes}C"
        layout = first if layout is None else arguments.one_of("layout", layout, [first, last])
        taps = ", ".join(f"K{axis}" for axis in cls.axes)
        weight_axes = f"F, C/groups, {taps}" if layout == first else f"{taps}, C/groups, F"
        weight_axes = f"C, F/groups, {taps}" if cls.is_transposed else weight_axes
        steps = {name: _shortest(name, given, len(cls.axes)) for name, given in steps.items()}
        workload = cls(
            arguments.shape("data", data, ", ".join(layout)),
            arguments.shape("weight", weight, weight_axes),
            **steps,
            groups=arguments.integer("groups", groups, minimum=1),
            layout=None if layout == first else layout,
            dtype=(dtype := arguments.dtype(dtype, arguments.FACTORS)),
            precision=arguments.precision(precision, dtype, PRECISIONS),
            **fused,
        )
        workload.check()
        return workload

    def check(self) -> None:
        g, channels = self.geometry, self.data[self.channel_axis]
        if g.groups * g.channels * g.filters * g.taps != self.main_inputs["weight"].size:
            raise Error(f"weight {self.weight} does not divide into groups={g.groups}")
        if g.groups * g.channels != channels:
            raise Error(
                f"data has {channels} channels, but weight {self.weight} with groups={g.groups} "
                f"takes {g.groups * g.channels}"
            )
        if min(each.outputs for each in g.dimensions) < 1:
            raise Error(
                f"weight {self.weight} with dilation {self.spelled('dilation')} leaves no output "
                f"of data {self.data} with padding {self.spelled('padding')}"
            )
        for extra, each in zip(
            self.spelled("output_padding")[::-1], g.dimensions[::-1], strict=False
        ):
            if extra >= max(each.stride, each.dilation):
                raise Error(f"output_padding must be below the stride or the dilation, not {extra}")


class Forward(Convolution):
    @classmethod
    def of(
        cls,
        data: Sequence[int],
        weight: Sequence[int],
        *,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        layout: str | None = None,
        bias: bool = False,
        activation: str | None = None,
        epilogue: ChainLike = (),
        dtype: str = "float32",
        precision: str | None = None,
    ) -> Self:
        """Convolve `data` (N, C, *image) with `weight` (F, C/groups, *taps).

        With layout "NWC" or "NDHWC" they are (N, *image, C) and (*taps, C/groups, F).
        `padding` is n, a number for each axis, or those before each axis and then those after.
        """
        steps = {"stride": stride, "padding": padding, "dilation": dilation}
        fused = checked(bias, activation, epilogue)
        return cls.validated(data, weight, groups, layout, steps, dtype, precision, **fused)


class Transposed(Convolution):
    is_transposed = True

    @classmethod
    def of(
        cls,
        data: Sequence[int],
        weight: Sequence[int],
        *,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        layout: str | None = None,
        bias: bool = False,
        activation: str | None = None,
        epilogue: ChainLike = (),
        dtype: str = "float32",
        precision: str | None = None,
    ) -> Self:
        """This is transposed: `data` is (N, C, *image), and `weight` is (C, F/groups, *taps).

        With layout "NWC", "NHWC" or "NDHWC" the data is (N, *image, C); the weight stays as it is.
        `padding` is cut off the result, and `output_padding` is added at its far edges.
        """
        steps = {"stride": stride, "padding": padding, "dilation": dilation}
        steps["output_padding"] = output_padding
        fused = checked(bias, activation, epilogue)
        return cls.validated(data, weight, groups, layout, steps, dtype, precision, **fused)


class Conv1d(Forward):
    op, axes = "conv1d", "W"

    @cached_property
    def computed_as(self) -> Conv2d:
        """A signal is an image of one row."""
        data, weight, (left, right) = list(self.data), list(self.weight), self.spelled("padding")
        data.insert(1 if self.layout else 2, 1)
        weight.insert(0 if self.layout else 2, 1)
        return conv2d(
            data,
            weight,
            stride=(1, *self.stride),
            padding=(0, left, 0, right),
            dilation=(1, *self.dilation),
            groups=self.groups,
            layout="NHWC" if self.layout else "NCHW",
            bias=self.bias,
            activation=self.activation,
            epilogue=self.epilogue,
            dtype=self.dtype,
            precision=self.precision,
        )


class Conv3d(Forward):
    op, axes = "conv3d", "DHW"


class Conv1dTranspose(Transposed):
    op, axes = "conv1d_transpose", "W"


class Conv2dTranspose(Transposed):
    op, axes = "conv2d_transpose", "HW"


class Conv3dTranspose(Transposed):
    op, axes = "conv3d_transpose", "DHW"


conv1d, conv3d = Conv1d.of, Conv3d.of
conv1d_transpose = Conv1dTranspose.of
conv2d_transpose = Conv2dTranspose.of
conv3d_transpose = Conv3dTranspose.of


def _shortest(name: str, given: Any, rank: int) -> tuple[int, ...]:
    values = arguments.integers(name, given, minimum=0 if "padding" in name else 1)
    counts = sorted({1, rank, 2 * rank if name == "padding" else rank})
    if len(values) not in counts:
        raise Error(f"{name} takes {' or '.join(map(str, counts))} numbers, not {values}")
    if max(values) > LARGEST_STEP:
        raise Error(f"{name} can be at most {LARGEST_STEP}, not {max(values)}")
    return next(values[:n] for n in counts if values[:n] * (len(values) // n) == values)
