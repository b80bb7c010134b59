"""A vendor's library is a template too: it makes one call, and our kernel adds any epilogue."""

import math
from dataclasses import replace
from typing import ClassVar, TypeVar

from autotune.ops.convolution import Conv2d
from autotune.ops.precision import ALLOW_TF32
from autotune.ops.products import BatchMatmul, Dense, Product
from autotune.ops.workload import Workload
from autotune.plan import Conv, Gemm, Launch, LibraryCall, Plan
from autotune.space import Config, Space
from autotune.templates.cpu.prelude import lanes_within
from autotune.templates.template import Template, ceil_div
from autotune.tensor import Tensor

W = TypeVar("W", bound=Product | Conv2d)

_DTYPES = {"cblas": ("float32",), "clblast": ("float32",)}
_FLOATS = "float32", "float16", "bfloat16"  # The other libraries take these.


class Vendor(Template[W]):
    key = "any"
    library: ClassVar[str]

    def applies(self) -> bool:
        dtypes = {tensor.dtype for tensor in (*self.workload.inputs.values(), self.workload.output)}
        return len(dtypes) == 1 and dtypes <= {*_DTYPES.get(self.library, _FLOATS)}

    def knobs(self) -> Space:
        return Space()

    def preferred(self) -> Config:
        return {}

    def calling(self, problem: Gemm | Conv, weight: str = "weight") -> Plan:
        workload, out = self.workload, self.workload.output
        call = LibraryCall(self.library, ("data", weight, "out"), problem=problem)
        arguments = (*workload.operands, "out")
        variables = {"workload": workload, "dtype": workload.dtype, "call": call}
        if self.target.is_cpu:
            file, lanes = "cpu/library.cl.j2", lanes_within(out.shape[-1], self.target)
            epilogue = Launch("finish", arguments, (self.target.compute_units, 1, 1))
            variables |= {"lanes": lanes}
        else:
            file, epilogue = "gpu/library.c.j2", self.elementwise("finish", arguments, out.size)
            inner = math.prod(out.shape[workload.channel_axis :][1:])
            variables |= {"threads": epilogue.threads, "channel_stride": inner}
        return Plan(file, variables, (call, epilogue) if workload.steps else (call,))

    def elementwise(self, kernel: str, arguments: tuple[str, ...], count: int) -> Launch:
        threads = min(256, self.target.max_threads)
        return Launch(kernel, arguments, (ceil_div(count, threads), 1, 1), (threads, 1, 1))


class Blas(Vendor[Product]):
    computes: ClassVar[type[Workload]] = Dense

    def plan(self, config: Config) -> Plan:
        gemm = self.workload
        return self.calling(Gemm(*gemm.sizes, gemm.dtype, gemm.precision in ALLOW_TF32))


for _library in "cblas", "clblast", "cublas", "rocblas":
    for _operator in Dense, BatchMatmul:
        _members = {"library": _library, "computes": _operator, "__module__": __name__}
        _members["name"] = f"{_operator.op}.{_library}"
        type(f"{_operator.__name__}{_library.title()}", (Blas,), _members)


class Conv2dCudnn(Vendor[Conv2d]):
    name = "conv2d.cudnn"
    library = "cudnn"
    computes = Conv2d

    def applies(self) -> bool:
        padding = self.workload.padding
        return padding[:2] == padding[2:] and super().applies()

    def knobs(self) -> Space:
        """An algorithm that cuDNN refuses for a shape costs no trial."""
        gemms = "implicit_precomp_gemm", "implicit_gemm", "gemm"
        if self.workload.precision == "exact":
            return Space(algorithm=gemms)
        return Space(algorithm=[*gemms, "winograd_nonfused", "winograd", "fft_tiling", "fft"])

    def preferred(self) -> Config:
        return {"algorithm": "implicit_precomp_gemm"}

    def plan(self, config: Config) -> Plan:
        conv, s = self.workload, self.workload.sizes
        problem = Conv(
            data=(s.batch, s.channels, s.height, s.width),
            weight=(s.filters, conv.group_channels, s.kernel_height, s.kernel_width),
            out=(s.batch, s.filters, s.out_height, s.out_width),
            stride=conv.stride,
            padding=conv.padding[:2],
            dilation=conv.dilation,
            groups=conv.groups,
            layout=conv.layout,
            dtype=conv.dtype,
            allows_tf32=conv.precision in ALLOW_TF32,
            algorithm=config["algorithm"],
        )
        if conv.layout == "NCHW":
            return self.calling(problem)
        packed = Tensor((s.filters, *conv.weight[:3]), conv.dtype)
        packing = self.elementwise("pack", ("weight", "packed"), packed.size)
        return replace(
            self.calling(problem, "packed"), constants={"packed": packed}, packing=(packing,)
        )
