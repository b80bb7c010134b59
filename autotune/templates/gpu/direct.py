"""AutoTVM's direct NCHW convolutions both use exact tiles, staged in shared memory."""

import math
from abc import abstractmethod
from typing import Any, NamedTuple

from autotune.extent import is_symbolic
from autotune.ops.convolution import Conv2d
from autotune.ops.geometry import Geometry
from autotune.plan import Launch, Plan
from autotune.space import Config, Split, divisors
from autotune.templates.gpu.unroll import Unrolling
from autotune.templates.template import Template, require_at_most

_REGISTERS_PER_THREAD = 256
_REGISTERS_PER_BLOCK = 65536
_BLOCKS_ALONG_Y_OR_Z = 65535


class AxisSplit(NamedTuple):
    """An output axis is split four ways. A thread has `inner` neighbours, at `virtual` places."""

    blocks: int
    virtual: int
    threads: int
    inner: int

    @property
    def per_thread(self) -> int:
        return self.virtual * self.inner

    @property
    def per_block(self) -> int:
        return self.virtual * self.threads * self.inner


class Stage(NamedTuple):
    """This much of a filter is in shared memory at a time."""

    channels: int
    rows: int
    columns: int


class Span(NamedTuple):
    """A stage holds `length` input rows, or columns, which lie `step` apart."""

    length: int
    step: int

    @staticmethod
    def under(outputs: int, stride: int, taps: int, dilation: int) -> "Span":
        reach = (outputs - 1) * stride + (taps - 1) * dilation
        # Pixels that no tap can land on, as in a strided 1×1 convolution, are left out.
        step = math.gcd(stride if outputs > 1 else 0, dilation if taps > 1 else 0) or 1
        return Span(reach // step + 1, step)


class DirectConv2d(Template[Conv2d]):
    key = "gpu"
    computes = Conv2d

    def applies_to_symbols(self) -> bool:
        return has_fixed_images(self.workload.geometry) and self.applies()

    @abstractmethod
    def stage(self, config: Config) -> Stage: ...

    @abstractmethod
    def planes(self, filters: int, stage: Stage) -> int:
        """Count the input channels of a stage, in a block that computes so many filters."""

    def tile_knobs(self) -> dict[str, Split]:
        s = self.workload.sizes
        lengths = {"tile_f": s.filters, "tile_y": s.out_height, "tile_x": s.out_width}
        return {name: Split(length, 4) for name, length in lengths.items()}

    def facts(self) -> dict[str, Any]:
        return {"unroll_explicit": list(self.target.kind.attribute("unroll_explicit"))}

    def plan(self, config: Config) -> Plan:
        conv, s, stage = self.workload, self.workload.sizes, self.stage(config)
        f, y, x = (AxisSplit(*config[name]) for name in ("tile_f", "tile_y", "tile_x"))
        registers = f.per_thread * y.per_thread * x.per_thread
        tile = f.per_block * y.per_block * x.per_block
        require_at_most("registers per thread", registers, _REGISTERS_PER_THREAD)
        require_at_most("registers per block", tile, _REGISTERS_PER_BLOCK)

        planes = self.planes(f.per_block, stage)
        rows = Span.under(y.per_block, conv.stride[0], stage.rows, conv.dilation[0])
        columns = Span.under(x.per_block, conv.stride[1], stage.columns, conv.dilation[1])
        staged = planes * rows.length * columns.length + f.per_block * math.prod(stage)
        stages = conv.group_channels * s.kernel_height * s.kernel_width // math.prod(stage)

        grid = (x.blocks, y.blocks, s.batch * f.blocks)
        flat_grid = is_symbolic(s.batch) or max(grid[1:]) > _BLOCKS_ALONG_Y_OR_Z
        launch = Launch(
            "conv2d",
            (*conv.inputs, "out"),
            (math.prod(grid), 1, 1) if flat_grid else grid,
            (x.threads, y.threads, f.threads),
            shared_bytes=4 * staged,
        )
        variables = {
            **{"workload": conv, "dtype": conv.dtype, "unrolling": Unrolling.of(config)},
            **{"f": f, "y": y, "x": x, "flat_grid": flat_grid},
            **{"stage": stage, "planes": planes, "rows": rows, "columns": columns},
        }
        output = conv.output
        return Plan(
            "gpu/direct_conv2d.c.j2",
            variables,
            (launch,),
            tile=tile,
            registers=registers,
            traffic=(launch.blocks * stages * staged + output.size) * output.itemsize,
            flops=conv.flops,
        )


def has_fixed_images(geometry: Geometry) -> bool:
    """A GPU's convolutions take only their batch at run time."""
    return not is_symbolic(geometry._replace(batch=1))


def largest_divisor(number: int, at_most: float) -> int:
    return max(divisor for divisor in divisors(number) if divisor <= max(at_most, 1))


def row_threads(width: int, at_most: int) -> int:
    """Choose the threads along a row. A prime width is better taken whole than pixel by pixel."""
    threads = largest_divisor(width, at_most)
    return threads if threads >= 4 else largest_divisor(width, 128)
