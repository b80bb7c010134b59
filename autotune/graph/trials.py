"""A trial runs a model on the samples with some layers in lower precision."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import median
from typing import NamedTuple

import numpy as np

from autotune.devices.device import wall_time
from autotune.errors import Error
from autotune.extent import Sizes, at
from autotune.graph.compiler import Compiler, Shapes
from autotune.graph.fusion.precision import with_precision
from autotune.graph.lowering import finish
from autotune.graph.network import Network
from autotune.graph.numerics import WEIGHTS, layer_name
from autotune.graph.samples import NEEDS_REAL, Sample
from autotune.measure.mismatch import error_of
from autotune.measure.runner import exclusive_use
from autotune.measure.turns import is_faster, paired_medians, time_in_turns
from autotune.ops.products import Dense
from autotune.ops.quantized_dense import QuantizedDense
from autotune.ops.workload import Workload
from autotune.runtime.executor import Executor
from autotune.runtime.schedule import Step
from autotune.runtime.signature import by_shape, sizes_matching
from autotune.target import Target
from autotune.templates import template_classes, templates_for
from autotune.tensor import Array
from autotune.view import View

Layers = Mapping[str, str]  # as in `Numerics`

# These are the options for a layer. An emulated kernel's time says nothing of the hardware, so
# there each is taken to save this share of the layer's FLOPs.
OPTIONS = {"bf16x3": 0.35, "tf32": 0.5, "float16": 0.75, "bfloat16": 0.75, "int8": 0.7, "int4": 0.8}

_FEW_ROWS = 32  # With more, a dense layer waits for its arithmetic and not for its weight.
_LEAST_GAIN = 0.05  # of a layer's time
_FEWEST_TURNS, _MOST_TURNS = 9, 25
_TIMED_SECONDS = 4
_MASK = -1e4  # Models mask a score with this or less, down to the lowest float.


class Run(NamedTuple):
    """A run is a sample with the network that takes it. Samples share a network if they can."""

    form: int
    sizes: Sizes
    inputs: list[Array]


class Trials:
    """`specialised` has the shapes, if any, that the caller compiles code of their own for."""

    def __init__(self, compiler: Compiler, samples: Sequence[Sample], specialised: Shapes) -> None:
        self._linker = replace(compiler.linker, require=None, constants={})
        self._compiler = replace(compiler, linker=self._linker, appends=False)
        self._networks: list[Network] = []
        self._float32: list[Executor] = []
        self._tried_symbols: list[Mapping[str, bool]] = []
        self._runs = [self._run_of(each, specialised) for each in samples]
        self._expected = [self._float32[r.form].run(r.inputs, r.sizes) for r in self._runs]
        if not all(any(np.isfinite(x).any() for x in each) for each in self._expected):
            raise Error(f"{NEEDS_REAL}; on one of these, even float32 gives no finite output")
        if not any(x.any() for each in self._expected for x in each):
            raise Error(f"{NEEDS_REAL}; on these, even float32 gives only zeros")
        self._errors: dict[tuple[frozenset[tuple[str, str]], int], float] = {}
        by_size = {tuple(x.shape for x in run.inputs): run for run in self._runs}.values()
        ordered = sorted(by_size, key=lambda run: sum(x.size for x in run.inputs))
        self._timed = [ordered[n] for n in sorted({0, len(ordered) // 2, len(ordered) - 1})]

    def errors(self, layers: Layers, numbers: Sequence[int]) -> list[float]:
        """Return the error on each of these samples."""
        key, executors = frozenset(layers.items()), dict[int, Executor]()
        for number in numbers:
            if layers and (key, number) not in self._errors:
                form, sizes, inputs = self._runs[number]
                if form not in executors:
                    executors[form] = self._executor(self._networks[form], layers)
                outputs = executors[form].run(inputs, sizes)
                self._errors[key, number] = max(map(_error, outputs, self._expected[number]))
        return [self._errors[key, number] if layers else 0.0 for number in numbers]

    def gains(self, option: str) -> dict[str, float]:
        """Return what each layer saves by this option, if that stands out from the noise."""
        flops: dict[str, float] = defaultdict(float)
        for form in sorted({run.form for run in self._timed}):
            for step, run in self._takers(option, form):
                flops[step.nodes[0]] += at(step.workload, run.sizes).flops
        if not flops or self._linker.target.is_emulated:
            return {name: OPTIONS[option] * count for name, count in flops.items()}
        # A layer may be fused with its neighbour in only one of the two, so it is timed with all
        # the steps that share a node with its step in float32.
        steps = [step for each in self._float32 for step in each.schedule.steps]
        nodes = {name: {n for s in steps if name in s.nodes for n in s.nodes} for name in flops}

        def seconds(executor: Executor, run: Run) -> list[float]:
            ran = [step for step in executor.schedule.steps if at(step.runs, run.sizes)]
            timed = list(zip(ran, executor.step_seconds(run.inputs, 1, run.sizes), strict=True))
            return [
                sum(each for step, each in timed if not nodes[name].isdisjoint(step.nodes))
                for name in flops
            ]

        before, after = self._in_turns(dict.fromkeys(flops, option), seconds)
        return {
            name: median(old) - median(new)
            for name, old, new in zip(flops, before, after, strict=True)
            if is_faster(new, old, _LEAST_GAIN, deviations=2) and median(new) < median(old)
        }

    def seconds(self, layers: Layers) -> tuple[float | None, float | None, bool]:
        """Return the time of a call, that in float32, and whether the first is clearly less."""
        if self._linker.target.is_emulated:
            return None, None, True

        def seconds(executor: Executor, run: Run) -> list[float]:
            executor.run(run.inputs, run.sizes)  # The caches still hold the other's weights.
            return [wall_time(partial(executor.run, run.inputs, run.sizes), 1)]

        [before], [after] = self._in_turns(layers, seconds)
        old, new = (each / len(self._timed) for each in paired_medians([before, after]))
        return new if layers else old, old, is_faster(after, before, margin=0, deviations=1)

    def _in_turns(
        self, layers: Layers, measure: Callable[[Executor, Run], list[float]]
    ) -> list[list[list[float]]]:
        """Return, for float32 and then for `layers`, each measured thing's time in each turn."""
        forms = {run.form for run in self._timed}
        lowered = {form: self._executor(self._networks[form], layers) for form in forms}
        spent = 0.0

        def total(executors: Mapping[int, Executor]) -> list[float]:
            nonlocal spent
            found = np.sum([measure(executors[run.form], run) for run in self._timed], axis=0)
            spent += 2 * found.sum()  # Each has a run to warm up.
            return [*map(float, found)]

        def is_done(turns: list[list[list[float]]]) -> bool:
            return len(turns[0]) >= _FEWEST_TURNS and spent > _TIMED_SECONDS

        assert self._linker.info
        with exclusive_use(self._linker.info):
            both = [dict(enumerate(self._float32)), lowered]
            turns = time_in_turns(both, total, _MOST_TURNS, is_done)
        return [[*map(list, zip(*each, strict=True))] for each in turns]

    def _takers(self, option: str, form: int) -> Iterator[tuple[Step, Run]]:
        """Yield the steps that really use this option on a timed sample.

        A kernel that only other sizes run would have an error that no sample shows.
        """
        network, target = self._networks[form], self._linker.target
        runs, calls = [run for run in self._timed if run.form == form], network.calls
        if option in WEIGHTS:
            rows = {c: c.workload.sizes.m for c in calls if isinstance(c.workload, Dense)}
            calls = [c for c, m in rows.items() if any(at(m, r.sizes) <= _FEW_ROWS for r in runs)]
        else:
            calls = [call for call in calls if _is_offered(option, call.workload, target)]
        if not calls:
            return
        finished = self._finished(network, dict.fromkeys(map(layer_name, calls), option))
        outputs = {call.output for call in calls}
        for step in self._linker.schedule(finished, "")[0].steps:
            if option in WEIGHTS:
                is_used = isinstance(step.workload, QuantizedDense)
            else:
                is_used = (
                    template_classes()[step.template](step.workload, target).precision == option
                )
            if is_used and step.buffers["out"] in outputs:
                yield from ((step, run) for run in runs if at(step.runs, run.sizes))

    def _finished(self, network: Network, layers: Layers) -> Network:
        """Finish a copy. The weights that it quantizes are kept for the next."""
        copy = replace(
            network,
            calls=[replace(call) for call in network.calls],
            buffers=dict(network.buffers),
            weights=dict(network.weights),
            values=dict(network.values),
        )
        finish(copy, self._linker.target, replace(self._compiler.numerics, layers=layers))
        for name in copy.weights.keys() - network.weights.keys():
            network.weights[name], network.buffers[name] = copy.weights[name], copy.buffers[name]
        return copy

    def _executor(self, network: Network, layers: Layers) -> Executor:
        return self._linker.executor(partial(self._finished, network, layers), "")

    def _run_of(self, sample: Sample, specialised: Shapes) -> Run:
        signature = self._compiler.signature
        shapes = {name: array.shape for name, array in sample.items()}
        switches = {name: bool(sample[name].item()) for name in signature.switches}
        is_own = not signature.dynamic_inputs or signature.specialised(specialised) == shapes
        declared = {name: shape for name, shape in signature.shapes.items() if shape is not None}
        if not is_own and switches not in self._tried_symbols and len(declared) == len(shapes):
            self._tried_symbols.append(switches)
            with suppress(Error):  # As in `compile`, each size then gets a network of its own.
                self._add(declared, switches)
        for form, executor in enumerate(self._float32):
            schedule = executor.schedule
            sizes = sizes_matching(by_shape(schedule.inputs), shapes)
            is_suited = sizes is not None and schedule.switches == switches
            if is_suited and not (is_own and sizes) and not schedule.unmet_condition(sizes or {}):
                return Run(form, sizes or {}, [sample[name] for name in schedule.inputs])
        self._add(shapes, switches)
        names = self._networks[-1].inputs
        return Run(len(self._networks) - 1, {}, [sample[name] for name in names])

    def _add(self, shapes: Shapes, switches: Mapping[str, bool]) -> None:
        network = self._compiler.unfinished(shapes, switches)
        _expose_scores(network)
        self._float32.append(self._executor(network, {}))
        self._networks.append(network)


def _error(actual: Array, expected: Array) -> float:
    """Masked scores are left out, since their magnitude would hide any error in the others."""
    counts = (actual != expected) | (expected > _MASK)
    return error_of(actual[counts], expected[counts])


def _is_offered(precision: str, workload: Workload, target: Target) -> bool:
    """A kernel may follow a permission with another precision, which is an option of its own."""
    rounded = with_precision(workload, precision, target)
    templates = templates_for(rounded, target) if rounded is not workload else []
    return any(each.precision == precision for each in templates)


def _expose_scores(network: Network) -> None:
    """Make outputs of the floats that labels and masks are computed from.

    That a few samples keep their labels says little of other inputs, so the scores are judged too.
    """
    outputs = {view.buffer for view in network.outputs.values()}
    whole = {name for name in outputs if not network.buffers[name].is_float}
    for call in reversed(network.calls):
        if call.output not in whole:
            continue
        if not (tensor := network.buffers[call.output]).is_float:
            whole.update(call.arguments)
        elif call.output not in outputs:
            network.outputs[f"the scores {call.output}"] = View.of(call.output, tensor)
