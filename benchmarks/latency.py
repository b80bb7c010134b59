"""What a program waits for besides its kernels: the import, `build`, and each call.

python benchmarks/latency.py
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import autotune
from autotune import ops, paths

STORE_RECORDS = 100_000
RUNS = 7
NEW_PROCESS = """
import json, time
start = time.perf_counter()
import autotune
imported = time.perf_counter()
from autotune import devices
devices.open_device(devices.require_device("opencl")[1])
opened = time.perf_counter()
autotune.build(autotune.ops.conv2d((1, 64, 56, 56), (64, 64, 3, 3), padding=1), "opencl")
built = time.perf_counter()
print(json.dumps({"import": imported - start, "open": opened - imported, "build": built - opened}))
"""


def in_new_processes(home: Path) -> str:
    environment = os.environ | {"AUTOTUNE_HOME": str(home), "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", NEW_PROCESS]
    outputs = [subprocess.check_output(command, env=environment) for _ in range(1 + RUNS)]
    first, *later = map(json.loads, outputs)
    medians = [f"{name} {statistics.median(run[name] for run in later):.3f} s" for name in first]
    return f"{', '.join(medians)}; the first build took {first['build']:.2f} s"


def fill_store(home: Path) -> None:
    """Fill the store with copies of the shipped records, at varying batch sizes."""
    shipped = [r.text for log in paths.REFERENCE_LOGS.glob("*.log") for r in autotune.read_log(log)]
    convolutions = [text for text in shipped if '"operator": "conv2d"' in text]
    with (home / "tuned.log").open("w") as store:
        for number in range(STORE_RECORDS):
            document = json.loads(convolutions[number % len(convolutions)])
            document["autotune"]["workload"]["data"][0] = 1 + number // len(convolutions) % 16
            document["result"][3] += number
            print(json.dumps(document), file=store)


def seconds_of_python_in_a_call() -> float:
    """Time a bound call with device arrays, less the launch of the same kernel alone."""
    kernel = autotune.build(ops.dense((16, 16), (16, 16)), "opencl")
    device, ones = kernel.device, np.ones((16, 16), np.float32)
    layer, data, out = kernel.bind(weight=ones), device.to_device(ones), device.to_device(ones)
    buffers, launch = [data.data, out.data], layer._entry_point.executor._replay

    def enqueue_seconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        seconds = time.perf_counter() - start
        device.synchronize()
        return seconds

    return statistics.median(
        enqueue_seconds(lambda: layer(data, out=out)) - enqueue_seconds(lambda: launch(buffers))
        for _ in range(5000)
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AUTOTUNE_HOME"] = folder
        print(f"Empty store: {in_new_processes(Path(folder))}")
        print(f"Python in a bound call: {seconds_of_python_in_a_call() * 1e6:.1f} µs")
        fill_store(Path(folder))
        print(f"Store of {STORE_RECORDS:,} records: {in_new_processes(Path(folder))}")


if __name__ == "__main__":
    main()
