"""Everything worth learning on a GPU host, in one command.

    python benchmarks/gpu_acceptance.py --out DIR --minutes 8

Checks every template and the backend on the devices present. Then tunes each workload of the suite,
and a whole network, and compares it with its peers. Two Triton kernels are tuned beside Triton's
own tuner. DIR is kept up to date throughout, and running again continues from it.
The exit status is 1 if any check or workload failed.
"""

import argparse
import importlib.util
import itertools
import queue
import signal
import statistics
import sys
import time
import warnings
from collections import Counter
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cache, partial
from multiprocessing.pool import ThreadPool
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # it need not be installed

from pydantic import BaseModel, ValidationError

from autotune import Error, devices, ops
from autotune.bench import suite, wording
from autotune.bench.compare import compare_in, unmeasured
from autotune.bench.isolation import Isolated
from autotune.bench.peaks import measure_peaks
from autotune.bench.results import Peaks, Result, group_means
from autotune.bench.suite import Benchmark
from autotune.bench.zoo import IMAGE, TOKENS, Network
from autotune.cores import usable_cores
from autotune.devices import nvrtc
from autotune.dispatch import log_sources
from autotune.errors import unknown
from autotune.graph.tuning import tune_model
from autotune.measure.local import LocalPool
from autotune.measure.runner import exclusive_use
from autotune.search.settings import Settings
from autotune.search.task_scheduler import TaskScheduler
from autotune.target.target import as_written
from autotune.templates import template_classes
from benchmarks import gpu_checks
from tests.draws import template_names

ROUNDS = 5
TRITON_KERNELS = ("matmul", "attention")
TRITON_TRIALS = 32
STEP_TIMEOUT = 120  # for one check or one comparison
PLANNED_SHARE = 0.95  # of the time, since the last workload may run over
NETWORK_SHARES = 20  # where a workload has one. Half is for exporting it and for torch.compile
NETWORKS = {  # Their weights are random, so they need no download.
    "ResNet-18": Network("resnet18_seeded", (("image", IMAGE),)),
    "MiniLM-L6": Network("minilm_seeded", TOKENS),
}
SQUARES = (2048, 2048), (2048, 2048)
LAYER = partial(ops.conv2d, padding=1, dtype="float16")
# What a GPU gets beyond the suite "all".
MORE_GROUPS = {
    "tensor-cores": [
        LAYER((32, 128, 28, 28), (128, 128, 3, 3)),
        LAYER((32, 28, 28, 128), (3, 3, 128, 128), layout="NHWC"),
        ops.dense(*SQUARES, dtype="bfloat16"),
        ops.dense(*SQUARES, precision="tf32"),
    ],
    # PyTorch's convolutions use TF32 unless they are told not to.
    "resnet18-tf32": [replace(layer, precision="tf32") for layer in suite.GROUPS["resnet18"]()],
    "libraries": [  # the only group that is tuned with -libs
        ops.dense(*SQUARES),
        ops.dense(*SQUARES, dtype="float16"),
        LAYER((8, 256, 14, 14), (256, 256, 3, 3)),
    ],
}
# For an H100: name, goal, the rival, and the rows' group and words. Any rival but a copy is a peer.
GOALS = [
    ("resnet18 against cuDNN (aim 1.2×)", 1.0, "PyTorch", "resnet18", ""),
    ("resnet18 at batch 32 against cuDNN", 0.9, "PyTorch", "gpu-large", "conv2d"),
    ("dense 4096³ against cuBLAS", 0.9, "PyTorch", "gpu-large", "dense float32"),
    ("float16 dense 4096³ against cuBLAS", 0.5, "PyTorch", "gpu-large", "dense float16"),
    ("softmax against PyTorch", 1.0, "PyTorch", "softmax", ""),
    ("reduce against PyTorch", 1.0, "PyTorch", "reduce", ""),
    ("large softmax against a copy", 0.85, "copy", "gpu-large", "softmax"),
    ("large sums against a copy", 0.85, "copy", "gpu-large", "sum"),
    ("with -libs against PyTorch", 1.0, "PyTorch", "libraries", ""),
    ("whole ResNet-18 against torch.compile", 1.0, "torch.compile", "networks", "ResNet-18"),
    ("whole MiniLM against torch.compile", 1.0, "torch.compile", "networks", "MiniLM-L6"),
]


class Findings(BaseModel):
    """The findings are all that has been learnt so far, as results.json holds it."""

    device: str
    checks: dict[str, dict[str, str]] = {}  # place, check, and its fault or ""
    clocks: dict[str, float] = {}
    peaks: Peaks | None = None
    results: dict[str, Result] = {}
    trials: dict[str, int] = {}
    # For each kernel and contender: the first call's seconds, its trials, and later seconds.
    triton: dict[str, dict[str, tuple[float, int, float]]] = {}


class Acceptance:
    def __init__(self, options):
        self.options, self.folder = options, options.out
        self.deadline = time.monotonic() + 60 * options.minutes * PLANNED_SHARE
        self.target, self.info = devices.require_device(options.target, options.device)
        self.entries = load_entries(options.suite, gpu=not self.info.target.is_cpu)
        self.has_module_api = self.info.id.startswith(("cuda", "hip"))
        is_shared = not (self.info.is_exclusive or self.info.target.is_cpu)
        self.jobs = options.jobs if is_shared else 1
        self.log, self.notes = self.folder / "tuning.log", []
        self.with_libraries = self._with_libraries(self.target, self.info)
        self.checks = self._list_checks()
        self.findings = self._load()
        self.log.touch()
        self.save()

    def _list_checks(self):
        """Return each check's place, name, target and device, with the main device's first."""
        known = [*gpu_checks.BACKEND, *template_classes()]
        chosen = self.options.check or known
        if extra := set(chosen) - set(known):
            raise unknown("check", min(extra), known)
        checks = [
            (f"{target.kind.name} on {info.id} ({info.name})", name, target, info)
            for target, info in ((self._with_libraries(*each), each[1]) for each in self._places())
            for name in template_names(target)
        ]
        backend = gpu_checks.BACKEND if self.has_module_api else ()
        checks[:0] = [("the backend", name, self.target, self.info) for name in backend]
        return [check for check in checks if check[1] in chosen]

    def _with_libraries(self, target, info):
        """Return the target with every vendor library that is installed, and note the rest."""
        offered = list(target.kind.attribute("libraries", ()))
        with warnings.catch_warnings(record=True, action="always") as caught:
            target, _ = devices.require_device(as_written(target) | {"libs": offered}, info.id)
        self.notes += sorted({str(each.message) for each in caught} - set(self.notes))
        return target

    def _places(self):
        places = [(self.target, self.info)]
        if self.target.kind.name == "cuda":
            try:
                nvrtc.require_driver(tuple(map(int, self.info.driver.split("."))), for_ptx=True)
                places.append(devices.require_device("nvptx", self.info.id))
            except Error as error:
                self.notes.append(f"Nothing ran on nvptx: {error}")
        elif missing := devices.discover("cuda")[1]:
            self.notes.append(f"Nothing ran on CUDA: {missing}")
        if importlib.util.find_spec("pyopencl") and devices.discover("opencl")[0]:
            places += [devices.require_device(f"opencl -device={each}") for each in ("gpu", "cpu")]
        else:
            self.notes.append("Nothing ran on OpenCL: there is no device, or no pyopencl")
        if not importlib.util.find_spec("torch"):
            self.notes.append("PyTorch is not installed, so cuDNN and cuBLAS are not compared")
        distinct = {(target.kind, target.is_cpu): (target, info) for target, info in places}
        return [(t, info) for t, info in distinct.values() if info.target.is_cpu or not t.is_cpu]

    def _load(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        device = f"{self.info.name}, {self.info.runtime} {self.info.driver}, `{self.target}`"
        path = self.folder / "results.json"
        if not path.exists():
            return Findings(device=device)
        try:
            findings = Findings.model_validate_json(path.read_text("utf-8-sig"))
        except (ValidationError, UnicodeError):
            raise Error(f"{path} is not from this command; choose another --out") from None
        if findings.device != device:
            raise Error(f"{path} is from {findings.device}; choose another --out")
        return findings

    def save(self):
        files = {"results.json": self.findings.model_dump_json(indent=1), "table.md": table(self)}
        for name, text in files.items():
            draft = self.folder / f".{name}"
            draft.write_text(text, "utf-8")
            draft.replace(self.folder / name)  # so that a cut leaves a whole file

    def check(self):
        """Run the checks that have not passed yet."""
        known = self.findings.checks
        pending = [each for each in self.checks if known.get(each[0], {}).get(each[1]) != ""]

        def run(process, check):
            return process.call(run_check, *check[1:])

        for (place, name, *_), why_not, fault in self._side_by_side(run, pending, STEP_TIMEOUT):
            if why_not:
                self.notes.append(f"Not checked, {name}: {why_not}")
            else:
                known.setdefault(place, {})[name] = fault or ""
            self.save()
            print(f"{name}, {place}: {why_not or fault or 'right'}", flush=True)

    def measure_device(self):
        findings = self.findings
        try:
            with Isolated(STEP_TIMEOUT) as process:
                if self.has_module_api and not findings.clocks:
                    findings.clocks = process.call(gpu_checks.clocks, self.info)
                if findings.peaks is None and not self.options.no_peaks:
                    findings.peaks = process.call(measure_peaks, self.info)
        except Error as error:
            self.notes.append(f"The device could not be measured: {error}")

    def compare_triton(self):
        """Tune each Triton kernel that has not been, with Triton's tuner and with ours."""
        suites = self.options.suite
        if not ("triton" in suites if suites else self.has_module_api):
            return
        if not all(map(importlib.util.find_spec, ("torch", "triton"))):
            self.notes.append("No Triton kernel ran: Triton or PyTorch is not installed")
            return
        trials, findings = self.options.trials or TRITON_TRIALS, self.findings
        for name in (each for each in TRITON_KERNELS if each not in findings.triton):
            fault = ""
            try:
                with exclusive_use(self.info), Isolated(60 * self.options.minutes) as process:
                    given = name, self.info, self.folder / "triton.log", trials
                    findings.triton[name] = process.call(tune_triton, *given)
            except Error as error:
                fault = str(error)
            findings.checks.setdefault("Triton", {})[name] = fault
            self.save()
            print(f"{name}, Triton: {fault or 'right'}", flush=True)

    def tune_and_compare(self):
        """Tune and compare each entry in its share of the time, starting with the least tuned."""
        if not self.entries:
            return
        trials = self.findings.trials
        entries = sorted(interleaved(self.entries), key=lambda entry: trials.get(entry.name, 0))
        networks = list(filter(is_network, entries))
        workloads = [entry for entry in entries if not is_network(entry)]
        left, reserved = self.deadline - time.monotonic(), NETWORK_SHARES * len(networks)
        with Isolated(STEP_TIMEOUT) as process:
            for tuned in self._tuned(
                workloads, left * len(workloads) / (len(workloads) + reserved)
            ):
                self._compare(process, *tuned)
        # A network is timed by the host's clock, so it is compared once all tuning has ended.
        for tuned in list(self._tuned(networks, (self.deadline - time.monotonic()) / 2)):
            with Isolated(60 * self.options.minutes) as process:
                self._compare(process, *tuned)

    def _tuned(self, entries, seconds):
        """Yield each entry once it is tuned, with the error that stopped it, if one did."""
        deadline, left = time.monotonic() + seconds, itertools.count(len(entries), -1)

        def tune(process, entry):
            target = self.with_libraries if entry.group == "libraries" else self.target
            share = min(1, self.jobs / next(left)) * (deadline - time.monotonic())
            limits = {"trials": self.options.trials, "time": max(share, 0.1), "template": None}
            function = tune_network if is_network(entry) else tune_workload
            trials, fault = process.call(
                function, entry.workload, target, self.info, self.log, limits
            )
            if is_network(entry) or self.info.is_exclusive:
                process.close()
            return trials, fault

        for entry, found, error in self._side_by_side(tune, entries, 60 * self.options.minutes):
            if not error:
                self.findings.trials[entry.name], fault = found
                self.findings.checks.setdefault("trials of the suite", {})[entry.name] = fault
            yield entry, error

    def _compare(self, process, entry, error):
        target = self.with_libraries if entry.group == "libraries" else self.target
        sources, result = log_sources(self.log, store=False), unmeasured(entry, error)
        if not error:
            with exclusive_use(self.info):
                result = compare_in(process, entry, target, self.info.id, sources, ROUNDS)
        if self.info.is_exclusive:
            process.close()
        self.findings.results[entry.name] = result
        self.save()
        print(f"{entry.name}: {result.error or wording.ratio(result.ratio)}", flush=True)

    def _side_by_side(self, work, items, timeout):
        """Yield (item, result, error) as each `work(process, item)` ends.

        Compiling takes most of the time, so several processes share the device. A single job
        starts an item only when the last has been taken.
        """
        idle = queue.SimpleQueue()

        def run(item):
            process = idle.get()
            try:
                return item, work(process, item), None
            except Error as error:  # which has also ended the process
                return item, None, str(error)
            finally:
                idle.put(process)

        with ExitStack() as stack:
            for _ in range(self.jobs):
                idle.put(stack.enter_context(Isolated(timeout)))
            threads = stack.enter_context(ThreadPool(self.jobs))
            yield from (map if self.jobs == 1 else threads.imap_unordered)(run, items)

    def failures(self):
        checks = self.findings.checks.items()
        found = [(f"{name}, {place}", fault) for place, of in checks for name, fault in of.items()]
        found += [(name, result.error) for name, result in self.findings.results.items()]
        return [(what, fault) for what, fault in found if fault]


def load_entries(suites, gpu):
    more = {
        group: [Benchmark(suite.label(each), group, each) for each in workloads]
        for group, workloads in MORE_GROUPS.items()
    } | {"network": [Benchmark(name, "networks", each) for name, each in NETWORKS.items()]}
    suites = suites or ["all", *(more if gpu else ["network"])]
    entries = suite.load([name for name in suites if name not in (*more, "triton")], gpu=gpu)
    return entries + [entry for name in more if name in suites for entry in more[name]]


def is_network(entry):
    return isinstance(entry.workload, Network)


def run_check(name, target, info):
    return gpu_checks.BACKEND.get(name, partial(gpu_checks.template, name))(target, info)


def tune_triton(name, info, log, trials):
    import torch

    from benchmarks import triton_kernels

    if info.id.startswith(("cuda", "hip")):
        torch.cuda.set_device(int(info.id.partition(":")[2]))
    return triton_kernels.compare(name, log, trials)


def tune_workload(workload, target, info, log, limits):
    settings = Settings(log, log_sources(log, store=False), **limits)
    tuning = TaskScheduler([workload], lasting_pool(target, info.id), settings)
    tuning.tune(lambda _: None)
    return outcome(tuning)


lasting_pool = cache(LocalPool)  # Starting a worker is slow, so it serves many workloads.


def tune_network(network, target, info, log, limits):
    path = str(network.file())
    shapes = [dict(network.shapes)]
    with closing(LocalPool(target, info.id)) as pool:
        return outcome(tune_model(path, shapes, pool, log, None, time.monotonic(), limits)[0])


def outcome(tuning):
    """Return the number of trials, and the first crash or wrong answer among them."""
    records = [record for task in tuning.tasks.values() for record in task.trials]
    broken = [record for record in records if record.error.name in ("WRONG_ANSWER", "RUNTIME")]
    return tuning.trials, "".join(f"{r.template} {r.config}: {r.message}" for r in broken[:1])


def interleaved(entries):
    """Take one entry of each group in turn, so that a short run covers every group."""
    turns = {entry.group: itertools.count() for entry in entries}
    return sorted(entries, key=lambda entry: next(turns[entry.group]))


def table(run):
    findings = run.findings
    rows = [findings.results.get(entry.name) or unmeasured(entry) for entry in run.entries]
    notes = run.notes + [f"FAILED {what}: {fault}" for what, fault in run.failures()]
    notes += sorted({f"{peer}: {why}" for row in rows for peer, why in row.peer_errors.items()})
    planned = Counter(place for place, *_ in run.checks) + Counter(Triton=len(TRITON_KERNELS))
    if "Triton" not in findings.checks:
        del planned["Triton"]
    checked = []
    for place in {**planned, **findings.checks}:
        failed = Counter(map(bool, findings.checks.get(place, {}).values()))
        checked.append((place, planned[place] or len(rows), failed[False], failed[True]))
    means = [
        (mean.group, wording.ratio(mean.ratio), wording.ratio(mean.lowest), wording.counted(mean))
        for mean in group_means(rows)
    ]
    workloads = [
        (
            *(row.name, findings.trials.get(row.name, 0), row.template or ""),
            microseconds(row.seconds) or ("failed" if row.error else "pending"),
            *(row.best_peer or "", microseconds(row.peer_seconds), wording.ratio(row.ratio)),
            wording.share(row.share_of_peak(findings.peaks)),
        )
        for row in rows
    ]
    tuners = [
        (name, contender, trials, f"{first:.1f}", microseconds(seconds))
        for name, contenders in findings.triton.items()
        for contender, (first, trials, seconds) in contenders.items()
    ]
    sections = [
        f"# Acceptance\n\n{findings.device}\n\nA ratio is the fastest peer's time over ours.",
        "\n".join(f"- {' '.join(note.split())}" for note in notes),
        markdown(["Checks", "Planned", "Right", "Failed"], checked),
        markdown(["One kernel", "µs"], [(k, microseconds(s)) for k, s in findings.clocks.items()]),
        markdown(["Goal on an H100", "Wanted", "Measured", "Rows"], goals(rows, findings.peaks)),
        markdown(["Triton kernel", "Run by", "Trials", "First call, s", "µs"], tuners),
        markdown(["Group", "Geometric mean", "Lowest", "Rows"], means),
        markdown(
            ["Workload", "Trials", "Template", "µs", "Peer", "µs", "Ratio", "Peak"], workloads
        ),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def goals(rows, peaks):
    if not any(row.group == "gpu-large" for row in rows):
        return
    for name, wanted, rival, group, words in GOALS:
        chosen = [
            row
            for row in rows
            if row.group == group
            and set(words.split()) <= {*row.name.split(), row.workload.get("dtype")}
        ]
        figures = [ratio for row in chosen if (ratio := against(rival, row, peaks))]
        mean = statistics.geometric_mean(figures) if figures else None
        yield name, wording.ratio(wanted), wording.ratio(mean), f"{len(figures)} of {len(chosen)}"


def against(rival, row, peaks):
    """Return our speed over the rival's best, or None unless both were measured."""
    if rival == "copy":
        times = [row.bytes / peaks.bandwidth] if peaks else []
    else:
        times = [peer.seconds for name, peer in row.peers.items() if name.startswith(rival)]
    return min(times) / row.seconds if times and row.seconds else None


def microseconds(seconds):
    return f"{seconds * 1e6:.1f}" if seconds else ""


def markdown(heading, rows):
    rows = [[str(cell).replace("|", r"\|") for cell in row] for row in rows]
    lines = [heading, ["---"] * len(heading), *rows] if rows else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="for the log and the table")
    add("--minutes", type=float, default=8, help="stop after this long (default 8)")
    add("--target", help="what to tune for (default: the best device)")
    add("--device", help="such as cuda:1")
    add("--suite", action="append", help="a group or a file (default: all, and a network)")
    add("--check", action="append", metavar="NAME", help="only these templates or backend checks")
    add("--trials", type=int, help="the most for one workload, over all runs")
    add("--jobs", type=int, default=usable_cores(), help="processes that share a GPU (a core each)")
    add("--no-peaks", action="store_true", help="skip measuring peak arithmetic and bandwidth")
    options = parser.parse_args()
    counts = [options.jobs] if options.trials is None else [options.jobs, options.trials]
    if not 0 < options.minutes < 1e6 or min(counts) < 1:
        parser.error("--minutes, --trials and --jobs take positive numbers")
    return options


def main():
    options, run = parse_options(), None
    for stop in signal.SIGALRM, signal.SIGTERM:
        signal.signal(stop, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 60 * options.minutes)
    try:
        with suppress(KeyboardInterrupt):
            run = Acceptance(options)
            print("\n".join([run.findings.device, *run.notes]), flush=True)
            run.check()
            run.measure_device()
            run.compare_triton()
            run.tune_and_compare()
    except (Error, OSError) as error:
        sys.exit(f"error: {error}")
    signal.setitimer(signal.ITIMER_REAL, 0)
    if run is None:
        sys.exit("error: stopped before anything was checked; allow more --minutes")
    run.save()
    print(f"\n{table(run)}\nWritten to {run.folder}; the same command continues from there.")
    sys.exit(bool(run.failures()))


if __name__ == "__main__":
    main()
