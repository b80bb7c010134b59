"""This module measures a whole suite as one run."""

import subprocess
import warnings
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from importlib.metadata import version

from autotune import devices
from autotune.bench.compare import compare_in
from autotune.bench.isolation import Isolated
from autotune.bench.peaks import measure_peaks
from autotune.bench.results import FORMAT, Machine, Result, Run
from autotune.bench.suite import Benchmark
from autotune.bench.timing import CPU_METHOD, GPU_METHOD
from autotune.dispatch import Sources
from autotune.errors import Error
from autotune.ops.user.function import HOST
from autotune.target import Target


def run_suite(
    benchmarks: Sequence[Benchmark],
    target: Target,
    info: devices.DeviceInfo,
    sources: Sources,
    rounds: int,
    timeout: float,
    on_result: Callable[[int, Result], object],
) -> Run:
    """Run each benchmark. One that fails, crashes or times out is recorded, and the rest go on."""
    run = empty_run(target, info)
    with Isolated(timeout) as process:
        try:
            if info.id != HOST:  # It has no compiler for the kernels that measure them.
                run.peaks = process.call(measure_peaks, info)
        except Error as error:
            warnings.warn(f"the device's peaks could not be measured: {error}", stacklevel=1)
        for benchmark in benchmarks:
            result = compare_in(process, benchmark, target, info.id, sources, rounds)
            run.results.append(result)
            on_result(len(run.results), result)
    return run


def empty_run(target: Target, info: devices.DeviceInfo) -> Run:
    """Return a run with its time, machine and commit, but no results yet."""
    is_cpu = info.target.is_cpu
    machine = Machine(
        name=f"{info.name} (emulating)" if target.is_emulated else info.name,
        runtime=info.runtime,
        driver=info.driver,
        compute_units=info.target.compute_units,
        is_cpu=is_cpu,
        method=CPU_METHOD if is_cpu else GPU_METHOD,
    )
    return Run(
        format=FORMAT,
        started=datetime.now(UTC),
        version=version("autotune-kernels"),
        commit=_commit(),
        device=machine,
        target=str(target),
        results=[],
    )


def _commit() -> str | None:
    """Return the commit of the working directory, which holds the logs or the code under test."""
    describe = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        done = subprocess.run(describe, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()
