"""This template is AutoTVM's direct convolution, with the same knobs."""

from autotune.space import Config, Space, Split
from autotune.templates.gpu.direct import DirectConv2d, Span, Stage, largest_divisor, row_threads
from autotune.templates.gpu.unroll import unroll_knobs


class Conv2dNCHW(DirectConv2d):
    name = "conv2d_nchw.cuda"

    def applies(self) -> bool:
        return self.workload.layout == "NCHW" and self.workload.groups == 1

    def knobs(self) -> Space:
        s = self.workload.sizes
        return Space(
            **self.tile_knobs(),
            tile_rc=Split(s.channels, 2),
            tile_ry=Split(s.kernel_height, 2),
            tile_rx=Split(s.kernel_width, 2),
            **unroll_knobs(self.target, [0, 512, 1500]),
        )

    def stage(self, config: Config) -> Stage:
        return Stage(config["tile_rc"][1], config["tile_ry"][1], config["tile_rx"][1])

    def planes(self, filters: int, stage: Stage) -> int:
        return stage.channels

    def preferred(self) -> Config:
        conv, s = self.workload, self.workload.sizes
        threads = min(256, self.target.max_threads)
        x_threads = row_threads(s.out_width, 16)
        y_threads = largest_divisor(s.out_height, 32 / x_threads)
        f_threads = largest_divisor(s.filters, min(16, threads / (x_threads * y_threads)))

        # A larger tile reuses more of what it loads, but every multiprocessor needs a block.
        block = f_threads * y_threads * x_threads
        outputs = min(32, conv.output.size / (block * self.target.compute_units))
        f_each = largest_divisor(s.filters // f_threads, min(4, outputs))
        y_each = largest_divisor(s.out_height // y_threads, outputs / f_each)
        x_each = largest_divisor(s.out_width // x_threads, outputs / (f_each * y_each))

        rows, columns = largest_divisor(s.kernel_height, 7), largest_divisor(s.kernel_width, 11)
        window = (
            Span.under(y_threads * y_each, conv.stride[0], rows, conv.dilation[0]).length
            * Span.under(x_threads * x_each, conv.stride[1], columns, conv.dilation[1]).length
        )
        per_channel = window + f_threads * f_each * rows * columns
        # A thread has all its loads of a stage in flight at once, each in a register.
        staged = min(16 * block, self.target.max_shared_bytes // 4)
        return {
            "tile_f": [-1, 1, f_threads, f_each],
            "tile_y": [-1, 1, y_threads, y_each],
            "tile_x": [-1, x_each, x_threads, 1],
            "tile_rc": [-1, largest_divisor(s.channels, min(32, staged / per_channel))],
            "tile_ry": [-1, rows],
            "tile_rx": [-1, columns],
            "auto_unroll_max_step": 512,
            "unroll_explicit": 0,
        }
