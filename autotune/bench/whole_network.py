"""A network is timed beside its peers as one call, from NumPy input to NumPy output."""

from functools import partial
from typing import Any

import numpy as np

from autotune import devices
from autotune.bench import peers
from autotune.bench.comparison import Comparison
from autotune.bench.results import ProfileRow, Result
from autotune.bench.suite import kind, label
from autotune.bench.timing import NETWORK_SAMPLING, on_host, wait_until_idle
from autotune.bench.zoo import Network
from autotune.dispatch import Sources
from autotune.errors import Error
from autotune.graph.checking import ModelCheck
from autotune.graph.compiling import compile_from
from autotune.target import TargetLike
from autotune.tensor import Array


def network_comparison(
    result: Result,
    network: Network,
    target: TargetLike | None,
    device: str | None,
    sources: Sources,
) -> Comparison:
    """Check our model as `autotune check` does, and each peer by its outputs."""
    target, info = devices.require_device(target, device)
    model = compile_from(network.file(), target, info.id, sources, dict(network.shapes) or None)
    inputs = random_inputs(network, model.inputs)
    check = ModelCheck(network.file(), model._schedule, inputs)
    difference = check.first_difference(model._executor)

    def call() -> Any:
        return model(**inputs)

    ours = on_host("", call, call)
    fault = str(difference) if difference else None
    comparison = Comparison(result, ours, lambda _: fault, NETWORK_SAMPLING)
    if not result.error:
        wait_until_idle()
        add_profile(result, model, inputs)
        result.flops = sum(workload.flops for workload in model.workloads)
    for library, module in peers.installed_for_networks(info).items():
        make = partial(module.network_contenders, network, inputs, info)
        comparison.add_peers(library, make, check.fault_in_outputs)
    return comparison


def random_inputs(network: Network, described: dict[str, Any]) -> dict[str, Array]:
    """Draw inputs. Masks are all ones. Integers span the table that they index, or are 0 or 1."""
    import onnx

    graph = onnx.load(network.file(), load_external_data=False).graph
    tables = {tensor.name: tensor.dims for tensor in graph.initializer}
    limits = {
        node.input[1]: tables[node.input[0]][node.attribute[0].i if node.attribute else 0]
        for node in graph.node
        if node.op_type == "Gather" and node.input[0] in tables
    }
    random, inputs = np.random.default_rng(0), {}
    for name, (shape, dtype) in described.items():
        if not all(isinstance(size, int) for size in shape):
            raise Error(f"{name} has a dynamic shape {shape}; fix it with --input-shape {name}=…")
        if "mask" in name:
            inputs[name] = np.ones(shape, dtype)
        elif np.dtype(dtype).kind == "f":
            inputs[name] = random.standard_normal(shape).astype(dtype)
        else:
            inputs[name] = random.integers(limits.get(name, 2), size=shape).astype(dtype)
    return inputs


def add_profile(result: Result, model: Any, inputs: dict[str, Array]) -> None:
    result.steps = [
        ProfileRow(
            nodes=list(row.nodes),
            workload=label(row.workload),
            kind=kind(row.workload),
            template=row.template,
            origin=row.origin,
            seconds=row.seconds,
        )
        for row in model.profile(**inputs).itertuples()
    ]
    result.origin = ", ".join(sorted({step.origin for step in result.steps}))
