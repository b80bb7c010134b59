"""Direct convolution on a CPU, of any rank, direction and dtype, as an implicit GEMM.

A row of A is the window of one output pixel, and a column of B is one filter. No im2col matrix is
made: a task packs the padded patch of the image under its block, and the micro-kernel walks the
windows in there. A block lies within one slice of the depth, and skips the taps in its padding.
"""

import math
from functools import cached_property
from typing import NamedTuple

from autotune.extent import is_at_least, is_symbolic, magnitude, minimum
from autotune.ops.convolution import Conv2d, Conv3d, Convolution, Transposed
from autotune.ops.geometry import Dimension, Geometry
from autotune.plan import Plan
from autotune.space import Config, Space
from autotune.templates.cpu.gemm import BlockedGemm, Blocking, Runs
from autotune.templates.cpu.microkernels import AMX_SIDE
from autotune.templates.cpu.sizes import evenly, pieces, rounded_up, spread
from autotune.templates.gemm import GemmSpec
from autotune.templates.template import ceil_div


class Phases(NamedTuple):
    """A transposed convolution of stride s is s forward ones, whose outputs are interleaved.

    Each of those is a phase, and has its own share of the taps. A tap is one position in the
    filter's window. A forward convolution has one phase, with all its taps in one bundle.
    """

    phases: int
    window: Dimension  # This forward convolution reads all that the phases do.
    bundle: int  # One call of the micro-kernel takes this many taps. Each phase has whole bundles.
    tap_step: int  # from one tap of a phase to the next
    window_step: int  # the same in the window

    @staticmethod
    def of(d: Dimension, is_transposed: bool) -> "Phases":
        if not is_transposed:
            return Phases(1, d, d.taps, 1, 1)
        common = math.gcd(d.stride, d.dilation)
        tap_step = d.stride // common
        nearest, furthest = ((t * d.dilation - d.before) // d.stride for t in (0, d.taps - 1))
        window = Dimension(d.inputs, ceil_div(d.outputs, d.stride), furthest - nearest + 1)
        bundle = 1 if d.taps % tap_step else d.taps // tap_step
        window_step = -d.dilation // common
        return Phases(d.stride, window._replace(before=furthest), bundle, tap_step, window_step)


class PatchAxis(NamedTuple):
    """A patch is a task's copy of all the pixels that its block of outputs reads.

    Along one axis, it has `runs` runs of `length` inputs, which are `stride` apart in the image.
    """

    blocks: int
    outputs: int  # of one block
    runs: int
    length: int
    stride: int
    dilation: int
    output_step: int  # in the patch, from one output's window to the next
    tap_step: int

    @staticmethod
    def of(d: Dimension, most: int, unit: int = 1) -> "PatchAxis":
        """Take the whole span that a block reads, or a run for each tap if that is less."""
        outputs = evenly(d.outputs, most)
        if unit > 1:
            outputs = minimum(rounded_up(outputs, unit), d.outputs)
        blocks = ceil_div(d.outputs, outputs)
        span = d._replace(outputs=outputs).reach
        typical = max(magnitude(outputs), 2) if is_symbolic(outputs) else outputs
        if d._replace(outputs=typical).reach <= d.taps * typical:
            return PatchAxis(blocks, outputs, 1, span, 1, d.dilation, d.stride, d.dilation)
        return PatchAxis.in_runs(d, outputs)

    @staticmethod
    def in_runs(d: Dimension, outputs: int) -> "PatchAxis":
        blocks = ceil_div(d.outputs, outputs)
        return PatchAxis(blocks, outputs, d.taps, outputs, d.stride, d.dilation, 1, outputs)

    @property
    def size(self) -> int:
        return self.runs * self.length

    def source(self, index: str) -> str:
        """Return C for how far into the image a place in the patch lies."""
        if self.runs == 1:
            return f"(long){index} * {self.stride}"
        length = f"(long){self.length}"
        return f"{index} / {length} * {self.dilation} + {index} % {length} * {self.stride}"


class PatchStrides(NamedTuple):
    """These strides count words. A patch keeps the image's layout, but for AMX it is NHWC."""

    slice: int
    channel: int
    row: int
    column: int

    @staticmethod
    def of(words: int, rows: int, columns: int, is_channels_last: bool) -> "PatchStrides":
        if is_channels_last:
            pixel = spread(words)
            return PatchStrides(rows * columns * pixel, 1, columns * pixel, pixel)
        plane = spread(rows * columns)
        return PatchStrides(words * plane, plane, columns, 1)


class ImplicitGemm(BlockedGemm[Convolution]):
    """Its subclasses below only name it for each operator. `file` calls the macro-kernel."""

    file = "cpu/convolution.cl.j2"
    packs_words = True

    def applies_to_symbols(self) -> bool:
        return self.workload.has_fixed_taps and self.applies()

    @cached_property
    def geometry(self) -> Geometry:
        """Return the workload's geometry, but with the pixels of a plain 1×1 in one long row."""
        g = self.workload.geometry
        if not self._is_pointwise:
            return g
        batch = 1 if g.is_channels_last else g.batch
        pixels = g.batch * g.input_pixels // batch
        dimensions = Dimension(), Dimension(), Dimension(pixels, pixels)
        return g._replace(batch=batch, dimensions=dimensions)

    @property
    def _is_pointwise(self) -> bool:
        g = self.workload.geometry
        z, y, x = g.dimensions
        is_pointwise = all(d == Dimension(d.inputs, d.inputs, dilation=d.dilation) for d in (y, x))
        return not g.is_transposed and z == Dimension() and is_pointwise

    @property
    def words(self) -> int:
        """A pixel's channels are packed into this many words."""
        return self.microkernel.words(self.geometry.channels)

    @property
    def phases(self) -> list[Phases]:
        """These are the phases down the image, and those across it."""
        return [Phases.of(d, self.geometry.is_transposed) for d in self.geometry.dimensions[1:]]

    @cached_property
    def gemm(self) -> GemmSpec:
        """Each group of each output slice is one problem. K has the taps of every phase."""
        g = self.geometry
        m = math.prod(each.window.outputs for each in self.phases)
        n, k = g.filters, self.words * g.taps
        batch = g.batch * g.groups * g.dimensions[0].outputs
        return GemmSpec(batch, m, n, k, self.types, self.packed(k, n, g.groups))

    def knobs(self) -> Space:
        return self.shared_knobs(self.words * math.prod(each.bundle for each in self.phases))

    def plan(self, config: Config) -> Plan:
        """Cut the output pixels into blocks of MC, and size a task's patch and accumulators."""
        g, words, lanes, tile = self.geometry, self.words, self.lanes, self.tile(config)
        z, (y, x), row = g.dimensions[0], self.phases, self.microkernel
        down, across = self.patch_axes(config["block"])
        strides = planes = PatchStrides.of(words, down.size, across.size, g.is_channels_last)
        line_rows, planes_size, spare, is_in_place = across.outputs, 0, 0, False
        if row.is_amx:
            strides = PatchStrides.of(words * row.pieces, down.size, across.size, True)
            is_matrix = self._is_pointwise and g.is_channels_last and g.groups == 1
            if is_in_place := is_matrix and self.reads_in_place(g.channels, tile):
                strides = PatchStrides(across.size * words, 1, across.size * words, words)
            line_rows = self.line_rows(down, across)
            planes_size = 0 if g.is_channels_last else ceil_div(planes.slice, lanes) + 1
            spare = across.output_step * strides.column  # The last tile reads 16 rows too.
        slices = ceil_div(z.taps, Phases.of(z, g.is_transposed).tap_step)
        chunk, joined = row.step(g.channels), self.joined_taps(across)
        kc = evenly(words // chunk, config["depth"] // (y.bundle * x.bundle * chunk)) * chunk
        c_size = (down.outputs * line_rows * x.phases + lanes) * tile.nr_vectors
        interleaves = self._interleaves(down)
        line_size = (across.outputs * x.phases + lanes) * tile.nr_vectors if interleaves else 0
        heights = pieces(y.window.outputs, down.outputs)
        widths = pieces(x.window.outputs, across.outputs)
        if g.is_transposed and not interleaves and g.dimensions[2].outputs % x.phases != 0:
            widths += [widths[-1] - 1] if widths[-1] != 1 else []  # The later phases end sooner.
        next_reads, advance = self._next_reads(down, across)
        patch_size = ceil_div(slices * strides.slice, lanes) + 1 + spare
        blocking = Blocking(
            blocks=self.gemm.batch * down.blocks * across.blocks,
            mc=[height * width for height in heights for width in widths],
            kc=kc,
            passes=ceil_div(words, kc) * slices * g.taps // (z.taps * y.bundle * x.bundle),
            work=c_size + line_size + planes_size + patch_size,
            next_reads=next_reads,
        )
        patch = {"down": down, "across": across, "strides": strides, "advance": advance}
        sizes = {"g": g, "y": y, "x": x, "c_size": c_size, "line_size": line_size}
        sizes["interleaves"] = interleaves
        patch |= {"planes": planes, "planes_size": planes_size, "is_in_place": is_in_place}
        steps = {"chunk": chunk, "joined": joined, "step": chunk * joined, "low": words}
        return self.assemble(
            self.gemm, config, blocking, **patch, **sizes, **steps, line_rows=line_rows
        )

    def _interleaves(self, down: PatchAxis) -> bool:
        """Return whether the phases of a transposed convolution wait to be stored together.

        They need not if each has taps, and its pixels lie evenly spaced with their channels last.
        """
        g = self.geometry
        if not g.is_transposed:
            return False
        have_taps = all(
            d.taps >= d.stride and math.gcd(d.stride, d.dilation) == 1 for d in g.dimensions[1:]
        )
        is_line = g.is_channels_last and 1 in (down.outputs, self.phases[0].window.outputs)
        return not (is_line and have_taps) or self.microkernel.is_amx

    def patch_axes(self, block: int) -> tuple[PatchAxis, PatchAxis]:
        y, x = (each.window for each in self.phases)
        unit = AMX_SIDE if self.microkernel.is_amx else 1
        down, across = PatchAxis.of(y, block // x.outputs), PatchAxis.of(x, block, unit)
        if self.microkernel.is_amx and is_at_least(AMX_SIDE // 2, x.outputs):
            # Short lines share a tile only if no rows of the patch lie between them.
            down = PatchAxis.in_runs(y, down.outputs) if y.stride > 1 else down
            across = across._replace(length=rounded_up(across.length, across.output_step))
        return down, across

    @staticmethod
    def line_rows(down: PatchAxis, across: PatchAxis) -> int:
        """Count the rows of A that AMX multiplies for each line of a block.

        Either each line starts a new tile, or the tiles run on through the patch's margins.
        """
        whole_tiles = rounded_up(across.outputs, AMX_SIDE)
        line = down.output_step * across.size
        if line % across.output_step != 0:
            return whole_tiles
        return minimum(whole_tiles, line // across.output_step)

    def joined_taps(self, across: PatchAxis) -> int:
        """Count the taps in one step of AMX. With few channels, it takes neighbours across."""
        taps, most = self.phases[1].bundle, AMX_SIDE // self.words
        is_run = across.runs == across.dilation == 1 and not self.geometry.is_transposed
        fitting = [n for n in range(1, most + 1) if taps % n == 0]
        return max(fitting, default=1) if self.microkernel.is_amx and is_run else 1

    def _next_reads(self, down: PatchAxis, across: PatchAxis) -> tuple[Runs, int]:
        """Return what only the next block reads, and how many pixels further on that starts."""
        g, (y, x) = self.geometry, (each.window for each in self.phases)
        is_deep = g.dimensions[0].inputs != 1  # Then the next block is in the next slice.
        if magnitude(across.blocks) > 1:
            fresh = across.outputs * x.stride
        else:
            fresh = (down.size if is_deep else down.outputs * y.stride) * x.inputs
        advance = y.inputs * x.inputs if is_deep else fresh + max(y.taps - y.stride, 0) * x.inputs
        per_word = 4 // self.data_bytes
        if g.is_channels_last:
            return Runs(1, fresh * g.data_strides.pixel // per_word), advance
        return Runs(g.channels, fresh // per_word, g.input_pixels // per_word), advance


class DirectConv2d(ImplicitGemm):
    name = "conv2d_direct.cpu"
    computes = Conv2d

    def applies(self) -> bool:
        return super().applies() and not self.workload.is_depthwise


class Int8Conv2d(ImplicitGemm):
    name = "conv2d_int8.cpu"
    computes = Conv2d
    accumulator = "int32"


class DirectConv3d(ImplicitGemm):
    name = "conv3d_direct.cpu"
    computes = Conv3d


class DirectTransposed(ImplicitGemm):
    name = "conv_transpose.cpu"
    computes = Transposed
