"""A dilated convolution on a CPU, as a GEMM for each tap, so that no padding is multiplied.

Where the dilation is near the size of the image, most of each window is padding. A tap joins a
rectangle of the image to a rectangle of the output, and the micro-kernel reads its rows in place.
"""

import math
from functools import cached_property

from autotune.extent import is_at_least, is_symbolic
from autotune.ops.convolution import Conv2d
from autotune.ops.geometry import Dimension
from autotune.plan import Plan
from autotune.space import Config, Space
from autotune.templates.cpu.gemm import BlockedGemm, Blocking, Runs
from autotune.templates.cpu.sizes import evenly
from autotune.templates.gemm import GemmSpec
from autotune.templates.template import ceil_div

_MOST_USEFUL = 0.9  # If more of the windows than this is in the image, the padded patch is faster.
_FEWEST_CHANNELS = 32  # With fewer, a tile's accumulators take longer to move than to compute.
_LONGEST_ROW = 512  # The accumulators of a longer one leave the cache.
_AHEAD_OF_DIRECT = 12


def _outputs_of_taps(d: Dimension) -> list[int]:
    """Count for each tap the outputs that it joins to a real input."""
    return [len(range(d.outputs)[d.joined(tap, False)[1]]) for tap in range(d.taps)]


class DilatedConv2d(BlockedGemm[Conv2d]):
    name = "conv2d_dilated.cpu"
    computes = Conv2d
    file = "cpu/conv2d_dilated.cl.j2"

    def applies(self) -> bool:
        conv = self.workload
        is_padded = not all(is_at_least(0, each) for each in conv.padding)
        return super().applies() and conv.dilation != (1, 1) and is_padded and conv.groups == 1

    def applies_to_symbols(self) -> bool:
        """A signal of any length may be far too long for a block, which has whole rows."""
        conv = self.workload
        return conv.has_fixed_taps and conv.sizes.height != 1 and self.applies()

    @property
    def priority(self) -> int:
        g = self.workload.geometry
        useful = math.prod(sum(_outputs_of_taps(d)) / (d.taps * d.outputs) for d in g.dimensions)
        most = _MOST_USEFUL if g.is_channels_last and g.channels >= _FEWEST_CHANNELS else 0.5
        return _AHEAD_OF_DIRECT if useful <= most and g.dimensions[2].outputs <= _LONGEST_ROW else 5

    @cached_property
    def gemm(self) -> GemmSpec:
        g = self.workload.geometry
        n, k = g.filters, g.channels * g.taps
        return GemmSpec(g.batch, g.output_pixels, n, k, self.types, self.packed(k, n))

    def knobs(self) -> Space:
        return self.shared_knobs(self.workload.geometry.channels)

    def preferred(self) -> Config:
        return super().preferred() | {"depth": 256, "prefetch": 1}

    def plan(self, config: Config) -> Plan:
        """A block is whole rows of the output, and the macro-kernel takes one row at a time."""
        g, tile = self.workload.geometry, self.tile(config)
        _, y, x = g.dimensions
        rows, kc = (
            evenly(y.outputs, config["block"] // x.outputs),
            evenly(g.channels, config["depth"]),
        )
        widths = [] if is_symbolic(x) else sorted(set(_outputs_of_taps(x)) - {0}, reverse=True)
        blocking = Blocking(
            blocks=g.batch * ceil_div(y.outputs, rows),
            gemms=rows,
            mc=widths or [x.outputs],
            kc=kc,
            passes=g.taps * rows * ceil_div(g.channels, kc),
            work=(self.panels(tile) * rows * x.outputs + self.lanes) * tile.nr_vectors,
            next_reads=Runs(0, 0),
        )
        return self.assemble(self.gemm, config, blocking, g=g, rows=rows)
