"""Random graphs that are aimed at the passes, and are judged by ONNX Runtime.

    python -m tests.graph.random_graphs 0 1000                # each call's NumPy reference is run
    python -m tests.graph.random_graphs 0 50 --target llvm    # the kernels are run

Each seed that fails is printed. `--show` also prints its graph.
"""

import argparse
import sys
from functools import cache
from random import Random

import numpy as np
import onnx

import autotune
from autotune.measure.mismatch import disagreement
from tests.graph import patterns, shape_patterns
from tests.graph.drafts import Draft, run
from tests.graph.networks import compiler
from tests.graph.symbolic_graphs import opened, results_at, symbolic_network

# The number of cores decides what is fused, so a seed's calls do not depend on the machine.
CPU, GPU = "llvm -model=any -compute_units=2", "cuda -model=any -arch=sm_90"
_OLDEST_OPSET = 11  # an older graph may be refused, but must not be wrong
_BATCHES, _LENGTHS = [0, 1, 2, 3, 5], [1, 2, 3, 5, 7, 8, 13, 16]


def random_graph(seed):
    """Return a model, its inputs and ONNX Runtime's outputs."""
    g = Draft(seed)
    chosen = [g.pick(*patterns.FUSED, patterns.window) for _ in range(g.pick(1, 1, 2, 3))]
    if g.opset >= 10 and not g.allows_nan and g.chance(0.15):
        chosen[0] = patterns.quantized
    image = g.normal(g.pick(1, 1, 2), g.pick(3, 8, 16, 16), g.pick(7, 8, 12), g.pick(5, 8, 12))
    image = g.with_nan(image) if g.allows_nan and g.chance(0.5) else image
    x = g.constant(image) if g.chance(0.12) else g.input(image)
    for pattern in chosen:
        x = pattern(g, x)
    if g.chance(0.7):
        g.output(x)
    if x not in g.outputs or not g.feeds:
        g.output(g.node("Add", x, g.input(1 + abs(g.normal()))), even_if_small=True)
    return g.model(), g.feeds, g.outputs


def graph_of_shapes(seed):
    """Return the same for a graph that computes with its sizes."""
    g = Draft(seed)
    g.opset = max(g.opset, _OLDEST_OPSET)
    x = g.input(g.normal(*(g.pick(2, 3, 4, 6, 7) for _ in range(g.pick(2, 3, 3)))))
    for _ in range(g.pick(1, 2, 3, 4)):
        x = g.pick(*shape_patterns.ALL)(g, x)
    g.output(g.node("Add", x, 1.0), even_if_small=True)
    return g.model(), g.feeds, g.outputs


def fault_in_calls(seed, target):
    """Lower the graph, and run each call's NumPy reference. This needs no compiler."""

    def computed(proto, feeds):
        network = compiler(proto, target).network({})
        held = network.weights | {network.inputs[name].buffer: x for name, x in feeds.items()}
        for call in network.calls:
            given = zip(call.arguments, call.workload.inputs.values(), strict=True)
            arrays = [held[name].ravel()[: each.size].reshape(each.shape) for name, each in given]
            written, room = call.workload.output, network.buffers[call.output]
            assert written.size == room.size, f"{call.nodes} write {written} into {room}"
            with np.errstate(all="ignore"):
                held[call.output] = call.workload.reference(*arrays).astype(written.dtype)
        return [view.read(held[view.buffer]) for view in network.outputs.values()]

    return _fault(seed, computed)


def symbolic_graph(seed):
    """Return the seed's model with symbols for some dimensions, and inputs of several sizes."""
    proto, feeds, _ = (graph_of_shapes if seed % 2 else random_graph)(seed)
    random = Random(seed)
    # Equal sizes at one axis share a symbol, as they would in a file, unless it is a stranger's.
    rate, strangers = random.choice([0.3, 0.6, 1]), random.choice([0, 0, 0.5])
    chosen = cache(lambda axis, size: random.random() < rate and (axis != 1 or rate == 1))

    def name_of(name, axis, size):
        own = f"{name}_" if random.random() < strangers else ""
        return f"{own}n{axis}_{size}" if chosen(axis, size) else None

    proto, numbers, others = opened(proto, name_of), np.random.default_rng(seed), []
    for _ in range(4):
        # Only a batch may be empty, since ONNX Runtime hangs on some other empty axes.
        size_of = cache(lambda name: random.choice(_BATCHES if name[0] == "0" else _LENGTHS))
        resized = {}
        for value in proto.graph.input:
            sizes = value.type.tensor_type.shape.dim
            shape = [n.dim_value or size_of(n.dim_param.rpartition("n")[2]) for n in sizes]
            resized[value.name] = np.asarray(numbers.choice(feeds[value.name].ravel(), shape))
        others.append(resized)
    return proto, [feeds, *others]


def outcomes_with_symbols(seed, target, *, with_kernels=False):
    """Yield, for each size that ONNX Runtime takes, "right", "not served" or a fault."""
    proto, all_feeds = symbolic_graph(seed)
    if proto.opset_import[0].version < _OLDEST_OPSET:
        return
    network = symbolic_network(proto, all_feeds[0], target)
    model = with_kernels and network and autotune.compile(proto, target, fallback=False)
    for feeds in all_feeds:
        try:
            names = [each.name for each in proto.graph.output]
            expected = dict(zip(names, run(proto, feeds), strict=True))
        except Exception:  # ONNX Runtime's errors have no base class of their own.
            continue
        if (results := network and results_at(network, feeds)) is None:
            yield "not served"
            continue
        # At another size an output may be nothing but rounding errors.
        results = model(**feeds) if model else results
        results = results if isinstance(results, list | tuple) else [results]
        judged = [(n, x, ours) for (n, x), ours in zip(expected.items(), results, strict=True)]
        if any(x.shape != ours.shape for _, x, ours in judged):
            yield f"shapes differ at {[x.shape for x in feeds.values()]}"
            continue
        judged = [each for each in judged if (abs(each[1].astype(float)) > 0.05).any()]
        fault = disagreement({n: x for n, x, _ in judged}, [ours for *_, ours in judged])
        yield f"{fault} at {[x.shape for x in feeds.values()]}" if fault else "right"


def fault_with_symbols(seed, target, **options):
    outcomes = outcomes_with_symbols(seed, target, **options)
    return next((each for each in outcomes if each not in ("right", "not served")), None)


def fault_in_kernels(seed, target):
    return _fault(
        seed, lambda proto, feeds: autotune.compile(proto, target, fallback=False)(**feeds)
    )


def _fault(seed, compute):
    proto, feeds, expected = random_graph(seed)
    try:
        return disagreement(expected, compute(proto, feeds))
    except Exception as error:  # so that every failing seed is reported
        if isinstance(error, autotune.Error) and proto.opset_import[0].version < _OLDEST_OPSET:
            return None
        return f"{type(error).__name__}: {error}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--target", help="compile and run the kernels for this target")
    parser.add_argument("--symbols", action="store_true", help="draw symbols and other sizes")
    parser.add_argument("--show", action="store_true", help="print each graph that fails")
    flags, failures = parser.parse_args(), 0
    for seed in range(flags.start, flags.stop):
        if flags.symbols:
            fault = fault_with_symbols(seed, flags.target or CPU, with_kernels=bool(flags.target))
        elif flags.target:
            fault = fault_in_kernels(seed, flags.target)
        else:
            fault = fault_in_calls(seed, CPU) or fault_in_calls(seed, GPU)
        if fault:
            failures += 1
            print(f"seed {seed}: {fault}", flush=True)
            if flags.show:
                print(
                    onnx.printer.to_text(
                        (symbolic_graph if flags.symbols else random_graph)(seed)[0]
                    )
                )
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
