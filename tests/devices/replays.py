"""What every backend's `record` and `compile_all` must do."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest

from autotune.devices.device import Command
from autotune.errors import CompileError
from autotune.plan import Launch

SIZE = 64
STEP = Launch("combine", ("a", "b", "out"), (SIZE // 4, 2, 2))
_OPENCL = """
__kernel void combine(__global const float *a, __global const float *b, __global float *out) {
    int i = get_group_id(0) * 4 + get_group_id(1) * 2 + get_group_id(2);
    out[i] = FACTOR * a[63 - i] + b[i];
}"""
_CUDA = """
__global__ void combine(const float *a, const float *b, float *out) {
    int i = blockIdx.x * 4 + blockIdx.y * 2 + blockIdx.z;
    out[i] = FACTOR * a[63 - i] + b[i];
}"""


def program(device, factor):
    source = _CUDA if device.info.id.startswith(("cuda", "hip")) else _OPENCL
    source = source.replace("FACTOR", str(factor))
    return SimpleNamespace(source=source, kernel_launches=(STEP,))


def compiled(device, factors, on_compiled=lambda: None):
    programs = {program(device, factor).source: [STEP] for factor in factors}
    modules = device.compile_all(programs, device.info.target, on_compiled)
    return [modules[source] for source in programs]


def chain(device):
    """Three launches from buffer 0 to buffer 1, each reading what other groups wrote before."""
    twice, thrice = compiled(device, (2, 3))
    arena = device.allocate(8192)
    first, second = (device.slice(arena, offset, 4 * SIZE) for offset in (0, 4096))
    return device.record(
        [
            Command(twice, STEP, [0, 0, first]),
            Command(thrice, STEP, [first, 0, second]),
            Command(twice, STEP, [second, first, 1]),
        ]
    )


def expected(x):
    first = 2 * x[::-1] + x
    return 2 * (3 * first[::-1] + x)[::-1] + first


def check_replay(device):
    replay = chain(device)
    gc.collect()
    inputs = [np.arange(SIZE, dtype=np.float32) ** power for power in (1, 2)]
    pairs = [(device.to_device(x), device.to_device(0 * x)) for x in inputs]
    for pair in pairs:  # with no wait between them
        replay([device.buffer_of(array) for array in pair])
    for x, (_, out) in zip(inputs, pairs, strict=True):
        assert np.array_equal(out.get(), expected(x))
    device.record([])([])


def check_compile_all(device):
    factors, calls = (2, 3, 4), []
    modules = compiled(device, factors, lambda: calls.append(None))
    assert len(calls) == 3
    ones, out = (device.to_device(np.ones(SIZE, np.float32)) for _ in range(2))
    for module, factor in zip(modules, factors, strict=True):
        device.launcher(module, STEP)([device.buffer_of(each) for each in (ones, ones, out)])
        assert set(out.get()) == {factor + 1}
    with pytest.raises(CompileError, match="undeclared_factor"):
        compiled(device, (*factors, "undeclared_factor"))
