"""A published figure is the median of several runs, each in a process of its own.

The rounds of one run share its memory layout and its minute, so they agree better than runs do.
"""

from collections.abc import Callable, Sequence

from autotune.bench.compare import compare_in
from autotune.bench.isolation import Isolated
from autotune.bench.results import PeerResult, Result
from autotune.bench.suite import Benchmark
from autotune.dispatch import Sources

RUNS = 3
_TIMEOUT_SECONDS = 1800  # One benchmark may take this long.


def median_results(
    benchmarks: Sequence[Benchmark],
    target: str,
    sources: Sources,
    rounds: int,
    runs: int,
    on_result: Callable[[Result], object],
) -> list[Result]:
    """Return a result for each benchmark, whose samples are the runs' medians."""
    results: list[list[Result]] = [[] for _ in benchmarks]
    for _ in range(runs):
        with Isolated(_TIMEOUT_SECONDS) as process:
            for benchmark, earlier in zip(benchmarks, results, strict=True):
                result = compare_in(process, benchmark, target, None, sources, rounds)
                earlier.append(result)
                on_result(result)
    return [combined(each) for each in results]


def combined(runs: Sequence[Result]) -> Result:
    """Merge runs into one result. A failure fails it, and a peer must have worked in each run."""
    if failed := [run for run in runs if run.error]:
        return failed[0]

    def medians(listed: list[dict[str, PeerResult]]) -> dict[str, PeerResult]:
        return {
            name: PeerResult(version=peer.version, samples=[each[name].seconds for each in listed])
            for name, peer in listed[0].items()
            if all(name in each for each in listed)
        }

    changes = {
        "samples": [run.seconds for run in runs if run.seconds],
        "peers": medians([run.peers for run in runs]),
        "unranked": medians([run.unranked for run in runs]),
        "peer_errors": {name: error for run in runs for name, error in run.peer_errors.items()},
    }
    return runs[0].model_copy(update=changes)
