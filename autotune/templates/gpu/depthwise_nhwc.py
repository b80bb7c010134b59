"""In a depthwise NHWC convolution, threads lie along the channels, so nothing needs staging."""

from autotune.ops.convolution import Conv2d
from autotune.plan import Launch, Plan
from autotune.space import Config, Space
from autotune.templates.gpu.direct import Span, has_fixed_images, largest_divisor
from autotune.templates.gpu.vector import vector_widths
from autotune.templates.template import Template, ceil_div, require_at_most


class DepthwiseNHWC(Template[Conv2d]):
    name = "depthwise_conv2d_nhwc.gpu"
    key = "gpu"
    computes = Conv2d

    def applies(self) -> bool:
        return self.workload.layout == "NHWC" and self.workload.is_depthwise

    def applies_to_symbols(self) -> bool:
        return has_fixed_images(self.workload.geometry) and self.applies()

    @property
    def priority(self) -> int:
        return 20  # As a GEMM, a depthwise convolution would be mostly padding.

    def knobs(self) -> Space:
        s = self.workload.sizes
        return Space(
            threads=[n for n in (32, 64, 128, 256) if n <= self.target.max_threads] or [1],
            vector=vector_widths(self.workload.output, s.filters),
            pixels=[n for n in (1, 2, 3, 4, 7, 8) if n <= s.out_width],
        )

    def preferred(self) -> Config:
        # Pixels in a row share their loads, but every multiprocessor needs its threads.
        outputs = self.workload.output.size // (512 * self.target.compute_units)
        vector = vector_widths(self.workload.output, self.workload.sizes.filters)[-1]
        return {"threads": 128, "vector": vector, "pixels": min(outputs, 16) // vector}

    def plan(self, config: Config) -> Plan:
        conv, s = self.workload, self.workload.sizes
        threads, vector, pixels = config["threads"], config["vector"], config["pixels"]
        taps = largest_divisor(s.kernel_width, 11)
        columns = Span.under(pixels, conv.stride[1], taps, conv.dilation[1])
        require_at_most("values in registers", (columns.length + pixels + taps) * vector, 128)

        strips = ceil_div(s.out_width, pixels)
        items = s.batch * s.out_height * strips * (s.filters // vector)
        steps = s.kernel_height * s.kernel_width // taps
        grid = (ceil_div(items, threads), 1, 1)
        variables = {"workload": conv, "dtype": conv.dtype, "taps": taps, "columns": columns}
        return Plan(
            "gpu/depthwise_nhwc.c.j2",
            {**config, **variables, "strips": strips, "items": items, "steps": steps},
            (Launch("depthwise", (*conv.inputs, "out"), grid, (threads, 1, 1)),),
            tile=threads * vector * pixels,
            registers=vector * pixels,
            traffic=items * vector * (steps * columns.length + pixels) * conv.output.itemsize,
            flops=2 * items * vector * pixels * steps * taps,
        )
