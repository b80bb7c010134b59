"""This module measures a device's peak arithmetic rate and bandwidths."""

from functools import partial
from typing import NamedTuple

import numpy as np

from autotune.bench.results import Peaks
from autotune.bench.timing import sample
from autotune.devices import DeviceInfo, open_device
from autotune.plan import Launch, Plan
from autotune.target import Target
from autotune.templates.render import render

_CHAINS = 12  # This many independent sums hide an FMA's latency, and fit in 16 registers.
_STREAM_BYTES = 256 << 20  # This is larger than most caches.
_CACHED_BYTES = [1 << power for power in (18, 20, 22, 24, 25, 26)]
_ATTEMPTS = 3


def measure_peaks(info: DeviceInfo) -> Peaks:
    """Measure the peaks. Bandwidth is of reading on a CPU, and of copying (both ways) on a GPU."""
    device, target = open_device(info), info.target
    threads = 1 if target.is_cpu else min(256, 1 << target.max_threads.bit_length() - 1)
    lanes, steps = (target.vector_width, 1 << 15) if target.is_cpu else (1, 1 << 12)
    data = np.full(min(_STREAM_BYTES, info.max_buffer_bytes // 2) // 4, 0.5, np.float32)
    sizes = [*(size for size in _CACHED_BYTES if size < data.nbytes), data.nbytes]
    streams = [_stream(size, data.nbytes, target, threads) for size in sizes]

    def launch(kernel: str, blocks: int) -> Launch:
        return Launch(kernel, ("data", "out"), (blocks, 1, 1), (threads, 1, 1))

    arithmetic = launch("multiply_add", 32 * target.compute_units)
    moves = [launch(f"stream_{each.size}", each.launched_blocks) for each in streams]
    constants = {"dtype": "float32", "threads": threads, "streams": streams}
    constants |= {"chains": _CHAINS, "steps": steps, "unroll": 1 if target.is_cpu else 16}
    plan = Plan("peaks.c.j2", constants, (arithmetic, *moves))
    module = device.compile(render(plan, target), plan.launches, target)
    buffers = [device.allocate(data.nbytes), device.allocate(data.nbytes)]
    device.write(buffers[0], data)

    def fastest(launch: Launch) -> float:
        enqueue = partial(device.launcher(module, launch), buffers)
        device.time(enqueue, 1)  # PoCL compiles at the first launch.
        return min(sample(partial(device.time, enqueue)) for _ in range(_ATTEMPTS))

    flops = 2 * _CHAINS * steps * lanes * threads * arithmetic.blocks / fastest(arithmetic)
    rates = {
        each.size: each.moved / fastest(move) for each, move in zip(streams, moves, strict=True)
    }
    return Peaks(flops=flops, bandwidth=rates.pop(data.nbytes), cache_bandwidth=rates)


class _Stream(NamedTuple):
    """A stream passes over `size` bytes so many times that the launch's cost hardly counts."""

    size: int
    blocks: int
    block_floats: int
    passes: int
    launched_blocks: int
    moved: int  # This counts the bytes of all passes.


def _stream(size: int, total: int, target: Target, threads: int) -> _Stream:
    passes = total // size
    if target.is_cpu:  # Each core repeats its own part, which may then stay in its own cache.
        blocks = target.compute_units * (1 if passes > 1 else 16)
        floats = size // (4 * blocks) // 64 * 64
        return _Stream(size, blocks, floats, passes, blocks, 4 * floats * blocks * passes)
    # A cached copy's source and destination share the cache. Later blocks repeat the earlier ones.
    blocks = size // (16 * threads) // (2 if passes > 1 else 1)
    return _Stream(
        size, blocks, 4 * threads, passes, blocks * passes, 32 * threads * blocks * passes
    )
