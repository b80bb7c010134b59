"""A driver for Triton with no GPU. Kernels are really compiled for sm_90, and then interpreted."""

import re
import subprocess
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction


class StandIn:
    def __init__(self, name="NVIDIA H100 80GB HBM3", units=132):
        self.utils, self.is_capturing, self.launches = self, False, []
        self._properties = SimpleNamespace(
            name=name, multi_processor_count=units, total_memory=80 << 30
        )

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_device_interface(self):
        return SimpleNamespace(
            get_device_properties=lambda device: self._properties,
            is_current_stream_capturing=lambda: self.is_capturing,
            synchronize=self.synchronize,
        )

    def synchronize(self):
        """Every launch has ended when it returns."""

    def get_device_properties(self, device):
        return {"max_shared_mem": 227 * 1024}

    def load_binary(self, name, cubin, shared, device):
        """Report what the CUDA driver would. With no module, Triton has none to unload."""
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(cubin)
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        return None, 0, registers, stack // 4, min(1024, 65536 // registers // 32 * 32)

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, *rest):
            arguments = rest[-len(source.fn.arg_names) :]
            self.launches.append(dict(zip(source.fn.arg_names, arguments, strict=True)))
            InterpretedFunction(source.fn.fn).run(*arguments, grid=(x, y, z), warmup=False)

        return torch.compiler.disable(launch)  # Dynamo cannot see into a real launcher.
