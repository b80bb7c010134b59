"""This module describes convolutions of one to three dimensions, forward and transposed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

from autotune.errors import Error
from autotune.extent import is_at_least, is_symbolic
from autotune.ops import arguments
from autotune.ops.epilogue import ACCUMULATORS, ChainLike, Fusable, checked
from autotune.ops.geometry import Dimension, Geometry
from autotune.ops.precision import TOLERANCES, checked_precision
from autotune.tensor import Array, Shape, Tensor

LARGEST_STEP = 16384  # This keeps a padded coordinate far inside 32 bits.
Sizes = int | Sequence[int]


@dataclass(frozen=True, repr=False)
class Convolution(Fusable):
    """This class validates and computes every convolution, through its `geometry`.

    Keys are made from the fields, so each has one normal form: `shortest` gives that of a tuple,
    and a channels-first layout is left at the field's default.
    """

    axes: ClassVar[str]  # of the image
    dtypes: ClassVar[tuple[str, ...]] = arguments.FACTORS
    is_transposed: ClassVar[bool] = False
    main_narrowable = ("data", "out")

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

    @property
    def is_channels_last(self) -> bool:
        return self.layout == f"N{self.axes}C"

    @cached_property
    def geometry(self) -> Geometry:
        rank, is_last = len(self.axes), self.is_channels_last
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
    def group_channels(self) -> int:
        """One filter reads this many input channels."""
        return self.geometry.channels

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.group_channels == 1

    @property
    def has_fixed_taps(self) -> bool:
        """Whether the weight can be packed before the sizes are known.

        The padding of a transposed convolution decides which taps go together.
        """
        return not is_symbolic(self.weight, self.padding if self.is_transposed else ())

    @property
    def channel_axis(self) -> int:
        return -1 if self.is_channels_last else -1 - len(self.axes)

    @property
    def main_inputs(self) -> dict[str, Tensor]:
        data = Tensor(self.data, self.stored_as("data", self.dtype))
        return {"data": data, "weight": Tensor(self.weight, self.dtype)}

    @property
    def output(self) -> Tensor:
        return Tensor(self.geometry.output_shape(len(self.axes)), self.stored(self.dtype))

    @property
    def accumulator(self) -> str:
        return ACCUMULATORS[self.dtype]

    @property
    def flops(self) -> int:
        return self.geometry.flops

    @property
    def tolerance(self) -> float:
        return max(super().tolerance, TOLERANCES[self.precision or "exact"])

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
        steps: dict[str, Any],
        groups: Any,
        layout: Any,
        dtype: Any,
        precision: Any = None,
        fused: tuple[Any, Any, Any] = (False, None, ()),
    ) -> Self:
        """Check what a caller passed. `fused` is the bias, the activation and the epilogue."""
        first, last = f"NC{cls.axes}", f"N{cls.axes}C"
        layout = first if layout is None else arguments.one_of("layout", layout, [first, last])
        taps = ", ".join(f"K{axis}" for axis in cls.axes)
        weight_axes = f"F, C/groups, {taps}" if layout == first else f"{taps}, C/groups, F"
        weight_axes = f"C, F/groups, {taps}" if cls.is_transposed else weight_axes
        steps = {name: cls._step(name, given) for name, given in steps.items()}
        workload = cls(
            arguments.shape("data", data, ", ".join(layout)),
            arguments.shape("weight", weight, weight_axes),
            **steps,
            groups=arguments.integer("groups", groups, minimum=1),
            layout=cls.layout if layout == first else layout,
            dtype=(dtype := arguments.dtype(dtype, cls.dtypes)),
            precision=checked_precision(precision, dtype, has_winograd=True),
            **checked(*fused, dtype),
        )
        workload._check_channels()
        workload._check_window()
        return workload

    @classmethod
    def _step(cls, name: str, given: Any) -> tuple[int, ...]:
        """Check a stride, a padding or a dilation, and return its normal form."""
        values = arguments.integers(name, given, minimum=0 if "padding" in name else 1)
        rank = len(cls.axes)
        *fewer, most = sorted({1, rank, 2 * rank if name == "padding" else rank})
        if len(values) not in (*fewer, most):
            counts = f"{', '.join(map(str, fewer))} or {most} numbers" if fewer else "one number"
            raise Error(f"{name} takes {counts}, not {values}")
        if large := [each for each in values if is_at_least(each, LARGEST_STEP + 1)]:
            raise Error(f"{name} can be at most {LARGEST_STEP}, not {max(large)}")
        # Conv2d's defaults are spelled out, and so are its values.
        if len(getattr(cls, name)) == most:
            return values * (most // len(values))
        return shortest(values, rank)

    def _check_channels(self) -> None:
        g, channels = self.geometry, self.data[self.channel_axis]
        taken = self.weight[0] if self.is_transposed else g.groups * g.channels
        given = f"weight {self.weight} with groups={g.groups}"
        if taken != channels:
            raise Error(f"data has {channels} channels, but {given} takes {taken}")
        shared_out = self.weight[-1 if g.has_filters_last else 0]
        if shared_out % g.groups:
            what = "channels" if self.is_transposed else "filters"
            raise Error(f"{given} has {shared_out} {what}, which do not divide into the groups")

    def _check_window(self) -> None:
        dimensions = self.geometry.dimensions[-len(self.axes) :]
        if any(is_at_least(0, each.outputs) for each in dimensions):
            kernel, image = _by(d.taps for d in dimensions), _by(d.inputs for d in dimensions)
            raise Error(
                f"a {kernel} kernel with dilation {self.spelled('dilation')} does not fit a "
                f"{image} image with padding {self.spelled('padding')}, and leaves no output"
            )
        for extra, each in zip(self.spelled("output_padding"), dimensions, strict=True):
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
        fused = bias, activation, epilogue
        return cls.validated(data, weight, steps, groups, layout, dtype, precision, fused)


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
        """Apply a transposed convolution to `data` (N, C, *image) by `weight` (C, F/groups, *taps).

        With layout "NWC", "NHWC" or "NDHWC" the data is (N, *image, C); the weight stays as it is.
        `padding` is cut off the result, and `output_padding` is added at its far edges.
        """
        steps = {"stride": stride, "padding": padding, "dilation": dilation}
        steps["output_padding"] = output_padding
        fused = bias, activation, epilogue
        return cls.validated(data, weight, steps, groups, layout, dtype, precision, fused)


class ConvSizes(NamedTuple):
    """These are the extents of a `Conv2d`, for templates that know only two dimensions."""

    batch: int
    channels: int
    height: int
    width: int
    filters: int
    kernel_height: int
    kernel_width: int
    out_height: int
    out_width: int


@dataclass(frozen=True, repr=False)
class Conv2d(Forward):
    """Its stored form is older than that of the others: it holds each tuple and layout in full."""

    op, axes = "conv2d", "HW"
    dtypes = (*arguments.FACTORS, "int8")
    spelled_out = (
        "bias",
        "activation",
        "stride",
        "padding",
        "dilation",
        "groups",
        "layout",
        "dtype",
    )

    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0, 0, 0)  # top, left, bottom, right
    dilation: tuple[int, ...] = (1, 1)
    layout: str = "NCHW"

    @cached_property
    def sizes(self) -> ConvSizes:
        g, (_, y, x) = self.geometry, self.geometry.dimensions
        image = g.batch, g.groups * g.channels, y.inputs, x.inputs
        return ConvSizes(*image, g.groups * g.filters, y.taps, x.taps, y.outputs, x.outputs)


class Conv1d(Forward):
    op, axes = "conv1d", "W"

    @cached_property
    def computed_as(self) -> Conv2d:
        """A signal is an image of one row."""
        data, weight, (left, right) = list(self.data), list(self.weight), self.spelled("padding")
        data.insert(1 if self.layout else 2, 1)
        weight.insert(0 if self.layout else 2, 1)
        steps = {"stride": (1, *self.stride), "dilation": (1, *self.dilation)}
        steps["padding"] = 0, left, 0, right
        options = self.groups, "NHWC" if self.layout else "NCHW", self.dtype, self.precision
        fused = self.bias, self.activation, self.epilogue
        return replace(Conv2d.validated(data, weight, steps, *options, fused), narrow=self.narrow)


class Conv3d(Forward):
    op, axes = "conv3d", "DHW"


class Conv1dTranspose(Transposed):
    op, axes = "conv1d_transpose", "W"


class Conv2dTranspose(Transposed):
    op, axes = "conv2d_transpose", "HW"


class Conv3dTranspose(Transposed):
    op, axes = "conv3d_transpose", "DHW"


def conv2d(
    data: Sequence[int],
    weight: Sequence[int],
    *,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str = "NCHW",
    bias: bool = False,
    activation: str | None = None,
    epilogue: ChainLike = (),
    dtype: str = "float32",
    precision: str | None = None,
) -> Conv2d:
    """Convolve `data` (N, C, H, W) with `weight` (F, C/groups, KH, KW).

    With layout "NHWC" they are (N, H, W, C) and (KH, KW, C/groups, F).
    `padding` is n, (h, w) or (top, left, bottom, right). int8 accumulates in int32.
    With `precision="exact"` an output depends on its own window alone: Winograd is ruled out.
    """
    steps = {"stride": stride, "padding": padding, "dilation": dilation}
    fused = bias, activation, epilogue
    return Conv2d.validated(data, weight, steps, groups, layout, dtype, precision, fused)


conv1d, conv3d = Conv1d.of, Conv3d.of
conv1d_transpose = Conv1dTranspose.of
conv2d_transpose = Conv2dTranspose.of
conv3d_transpose = Conv3dTranspose.of


def shortest(values: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """Return the first number, or those of one side, if the rest only repeat them."""
    lengths = (1, rank, len(values))
    return next(values[:n] for n in lengths if values[:n] * (len(values) // n) == values)


def _by(sizes: Iterable[int]) -> str:
    return "×".join(map(str, sizes))
