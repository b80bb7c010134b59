"""A device's arithmetic rate and memory bandwidth, as measured rather than as advertised."""

from functools import partial

import numpy as np

from autotune.bench.results import Peaks
from autotune.bench.timing import sample
from autotune.devices import Device
from autotune.plan import Launch, Plan
from autotune.templates.render import render

_CHAINS = 12  # enough independent sums to hide an FMA's latency, in 16 registers
_STREAM_BYTES = 256 << 20  # beyond most caches
_ATTEMPTS = 3


def measure_peaks(device: Device) -> Peaks:
    """Bandwidth is that of reading on a CPU, and of copying, counted both ways, on a GPU."""
    target = device.info.target
    threads = 1 if target.is_cpu else min(256, 1 << target.max_threads.bit_length() - 1)
    lanes, steps = (target.vector_width, 1 << 15) if target.is_cpu else (1, 1 << 12)
    block_floats = 1 << 18 if target.is_cpu else 4 * threads
    stream_blocks = min(_STREAM_BYTES, device.info.max_buffer_bytes // 2) // (4 * block_floats)
    launches = (
        Launch("multiply_add", ("data", "out"), (32 * target.compute_units, 1, 1), (threads, 1, 1)),
        Launch("stream", ("data", "out"), (stream_blocks, 1, 1), (threads, 1, 1)),
    )
    constants = {"dtype": "float32", "threads": threads, "block_floats": block_floats}
    constants |= {"chains": _CHAINS, "steps": steps, "unroll": 1 if target.is_cpu else 16}
    module = device.compile(render(Plan("peaks.c.j2", constants, launches), target), target)

    data = np.full(stream_blocks * block_floats, 0.5, np.float32)
    buffers = [device.allocate(data.nbytes), device.allocate(data.nbytes)]
    device.write(buffers[0], data)

    def fastest(launch: Launch) -> float:
        enqueue = partial(device.launcher(module, launch), buffers)
        device.time(enqueue, 1)  # PoCL compiles at the first launch
        return min(sample(partial(device.time, enqueue)) for _ in range(_ATTEMPTS))

    flops = 2 * _CHAINS * steps * lanes * threads * launches[0].blocks
    moved = data.nbytes * (1 if target.is_cpu else 2)
    return Peaks(flops=flops / fastest(launches[0]), bandwidth=moved / fastest(launches[1]))
