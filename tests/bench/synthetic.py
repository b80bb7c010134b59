"""Made-up histories, for testing the rules and the site. They are never measurements."""

from datetime import UTC, datetime, timedelta

import numpy as np

from autotune import ops
from autotune.bench import history
from autotune.bench.compare import unmeasured
from autotune.bench.results import Machine, Peaks, PeerResult, ProfileRow, Run
from autotune.bench.suite import Benchmark, label, load

MACHINE = Machine(
    name="Test CPU", runtime="PoCL", driver="3.0", compute_units=2, is_cpu=True, method="wall"
)
FIRST_NIGHT = datetime(2030, 1, 1, 3, tzinfo=UTC)


def benchmarks(count):
    """Alternately dense and softmax, which are also their groups."""
    workloads = [
        ops.softmax((1024, 256 + n)) if n % 2 else ops.dense((128, 256 + n), (512, 256 + n))
        for n in range(count)
    ]
    return [Benchmark(label(workload), workload.op, workload) for workload in workloads]


def nights(ours, *, peers=1, machine=1, noise=0.02, weather=0.1, spikes=0, workloads=1, seed=0):
    """One run for each factor in `ours`, which scales the first workload's time that night.

    `peers` scales all peers and `machine` everything. Each night has its `weather`, which all
    contenders share, and each contender its own `noise`, and with the chance `spikes` a spike.
    """
    random = np.random.default_rng(seed)
    blanks = [unmeasured(benchmark) for benchmark in benchmarks(workloads)]

    def samples(factor):
        level = 1e-3 * factor * random.lognormal(0, noise) * (1 + (random.random() < spikes))
        return (level * (1 + random.exponential(2 * noise, 7))).tolist()

    def measured(blank, our_factor, their_factor):
        names = ("PyTorch", "ONNX Runtime", "NumPy")
        theirs = {
            name: PeerResult(version="1", samples=samples(their_factor * (1.2 + rank / 2)))
            for rank, name in enumerate(names)
        }
        kernel = {"origin": "reference", "template": "tiled", "config": {"rows": 8, "depth": 64}}
        return blank.model_copy(update={**kernel, "samples": samples(our_factor), "peers": theirs})

    runs = []
    for night, (our, their, shared) in enumerate(np.broadcast(ours, peers, machine)):
        shared *= random.lognormal(0, weather)
        results = [
            measured(blank, shared * (1 if number else our), shared * their)
            for number, blank in enumerate(blanks)
        ]
        runs.append(
            Run(
                format=1,
                started=FIRST_NIGHT + timedelta(days=night),
                version="0",
                commit=f"c{night:06}",
                device=MACHINE,
                target="opencl -model=test",
                peaks=Peaks(flops=1e11, bandwidth=1e10),
                results=results,
            )
        )
    return runs


def with_network(runs):
    """Make the first result of each run that of a whole network."""
    steps = [
        ProfileRow(
            nodes=[node], workload=kind, kind=kind, template="t", origin="tuned", seconds=seconds
        )
        for node, kind, seconds in [
            ("a", "softmax", 1e-4),
            ("b", "dense", 2e-4),
            ("c", "dense", 2e-4),
        ]
    ]
    blank = unmeasured(load(["networks"])[0])
    for run in runs:
        timed = {"samples": run.results[0].samples, "peers": run.results[0].peers}
        unranked = {"eager PyTorch": PeerResult(version="1", samples=[1e-6])}
        run.results[0] = blank.model_copy(update={**timed, "steps": steps, "unranked": unranked})
    return runs


def on(runs, **device):
    """Move these runs to another device, or another driver."""
    for run in runs:
        run.device = run.device.model_copy(update=device)
    return runs


def together(*runs):
    return sorted((run for some in runs for run in some), key=lambda run: run.started)


def fail(run, error="wrong result"):
    run.results[0] = run.results[0].model_copy(update={"samples": [], "peers": {}, "error": error})


def saved(runs, folder):
    for run in runs:
        history.append(folder, run)
    return folder
