"""The suite under pytest-benchmark, measured exactly as `autotune bench` measures it."""

import pytest

from autotune.bench.compare import prepare, unmeasured
from autotune.bench.timing import ROUNDS
from autotune.dispatch import log_sources
from autotune.errors import Error

_samples = []  # ours, of the workload in progress


def kernel_clock():
    """This clock advances only by our samples, so the table leaves out the peers' turns."""
    return sum(_samples)


@pytest.mark.benchmark(timer=kernel_clock)
def test_workload(benchmark, entry, run, pytestconfig):
    options, benchmark.group = pytestconfig.option, entry.group
    sources = log_sources(options.logs, store=options.store)
    _samples.clear()
    try:
        comparison = prepare(entry, options.target, options.device, sources)
        result = comparison.result
        if not result.error:
            benchmark.pedantic(lambda: _samples.append(comparison.run_round()), rounds=ROUNDS)
    except Error as error:
        result = unmeasured(entry, str(error))
    run.results.append(result)
    benchmark.extra_info.update(origin=result.origin, peer=result.best_peer, ratio=result.ratio)
    assert result.error is None
