"""The CUDA path with no GPU, for the stand-in driver. `Tensor` has what it reads of PyTorch's."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import autotune
from autotune import ops
from autotune.torch import kernels
from tests.cuda_standin.driver import gpu

STREAM = 0x5150
WORKLOAD = ops.softmax((2, 5))
KERNEL = autotune.build(WORKLOAD, device="cuda:1")


class Tensor:
    device, dtype, is_cpu = torch.device("cuda:1"), torch.float32, False

    def __init__(self, values):
        self.array, self.shape = KERNEL.device.to_device(values), torch.Size(values.shape)
        self.__cuda_array_interface__ = {**self.array.__cuda_array_interface__, "stream": None}
        self.detach = self.contiguous = lambda: self

    def data_ptr(self):
        return self.array.ptr

    def new_empty(self, shape):
        return Tensor(np.zeros(shape, np.float32))


[x] = WORKLOAD.make_inputs(np.random.default_rng(0))
data = Tensor(x)

bare = SimpleNamespace(__cuda_array_interface__=data.__cuda_array_interface__)
np.testing.assert_allclose(KERNEL(bare).get(), WORKLOAD.reference(x), atol=1e-6)
with pytest.raises(autotune.Error, match="is in CUDA memory"):
    autotune.build(WORKLOAD, "opencl")(bare)

torch.cuda.current_stream = lambda device: SimpleNamespace(cuda_stream=STREAM)
out = kernels.run(ops.softmax, "", data)
assert gpu.streams[-1] == STREAM and gpu.queue, "it is queued on the current stream"
np.testing.assert_allclose(out.array.get(), WORKLOAD.reference(x), atol=1e-6)
