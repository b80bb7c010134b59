"""This module measures one benchmark, a kernel or a whole network, beside its peers."""

import hashlib
from functools import partial

import numpy as np

from autotune.bench import peers, requantized
from autotune.bench.comparison import Comparison
from autotune.bench.isolation import Isolated
from autotune.bench.own_kernel import own_comparison, series_of
from autotune.bench.results import Result
from autotune.bench.suite import Benchmark
from autotune.bench.timing import ROUNDS, Contender
from autotune.bench.whole_network import network_comparison
from autotune.bench.zoo import Network
from autotune.dispatch import Kernel, Sources, build_from, log_sources
from autotune.errors import Error
from autotune.measure.case import Case
from autotune.measure.mismatch import mismatch
from autotune.ops.convolution import Conv2d, Convolution
from autotune.ops.deformable import DeformableConv2d
from autotune.ops.products import Dense
from autotune.ops.user.kernel import Custom
from autotune.target import TargetLike
from autotune.templates import templates_for
from autotune.tensor import Array


def compare(
    benchmark: Benchmark,
    target: TargetLike | None = None,
    device: str | None = None,
    sources: Sources | None = None,
    rounds: int = ROUNDS,
) -> Result:
    """Time what `build` or `compile` chooses from the logs `sources`, beside the installed peers.

    By default every log is read but the per-user store. If our code cannot be built or is wrong,
    the result holds the error and no samples.
    """
    sources = log_sources(store=False) if sources is None else sources
    result = unmeasured(benchmark)
    try:
        comparison = prepare(benchmark, target, device, sources)
        result = comparison.result
        for _ in range(0 if result.error else rounds):
            comparison.run_round()
    except Error as error:
        result.samples, result.error = [], str(error)
    return result


def compare_in(process: Isolated, benchmark: Benchmark, *arguments: object) -> Result:
    """Run `compare` in a child process, so that a crash or a hang is only the result's error."""
    try:
        result = process.call(compare, benchmark, *arguments)
    except Error as error:
        result = unmeasured(benchmark, str(error))
    if result.error:
        process.close()  # A stray write or a dead context must not reach the next benchmark.
    return result


def unmeasured(benchmark: Benchmark, error: str | None = None) -> Result:
    name, group, workload = benchmark
    flops, nbytes = (0, 0) if isinstance(workload, Network) else (workload.flops, workload.bytes)
    described = series_of(workload) if isinstance(workload, Custom) else workload.to_json()
    return Result(
        name=name, group=group, workload=described, flops=flops, bytes=nbytes, error=error
    )


def prepare(
    benchmark: Benchmark, target: TargetLike | None, device: str | None, sources: Sources
) -> Comparison:
    """Build and check our code and its peers, and return them ready to be timed."""
    workload = benchmark.workload
    if isinstance(workload, Network):
        return network_comparison(unmeasured(benchmark), workload, target, device, sources)
    return kernel_comparison(benchmark, build_from(workload, target, device, sources))


def kernel_comparison(benchmark: Benchmark, kernel: Kernel) -> Comparison:
    result, workload = unmeasured(benchmark), kernel.workload
    result.origin, result.template = kernel.origin, kernel.template
    result.config = dict(kernel.config)
    result.source_hash = hashlib.sha256(kernel.source.encode()).hexdigest()[:16]
    [template] = templates_for(workload, kernel.target, kernel.template)
    result.executed_flops = template.checked_plan(kernel.config).flops or None

    case = Case.of(workload)
    if isinstance(workload, Custom):
        return own_comparison(result, kernel, case)
    comparison = Comparison(result, contender(kernel, case), partial(_mismatch, case))
    arrays, peer_fault = list(case.inputs.values()), None
    if isinstance(workload, Conv2d) and requantized.stands_in_for(workload):
        workload, arrays, peer_fault = requantized.for_peers(workload, arrays)
    for library, module in peers.installed(kernel.device.info).items():
        make = partial(module.contenders, workload, arrays, kernel.device)
        comparison.add_peers(library, make, peer_fault)
    return comparison


def contender(kernel: Kernel, case: Case) -> Contender:
    """Prepare a kernel for timing, with its arrays on the device and a layer's weights bound."""
    device, varying = kernel.device, dict(case.inputs)
    is_layer = isinstance(kernel.workload, Convolution | DeformableConv2d | Dense)
    constants = {name: varying.pop(name) for name in case.inputs if is_layer and name != "data"}
    layer = kernel.bind(**constants)
    out = device.empty(case.output)
    enqueue = partial(layer, *map(device.to_device, varying.values()), out=out)

    def result() -> Array:
        enqueue()
        array = np.empty(*case.output)
        device.read(device.buffer_of(out), array)
        return array

    return Contender("", result, partial(device.time, enqueue))


def _mismatch(case: Case, output: Array) -> str | None:
    return mismatch(np.reshape(output, case.output.shape), case.expected, case.tolerance)
