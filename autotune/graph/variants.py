"""A model has a variant for each size to tune, each branch of an If, and each way to compile it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from autotune.errors import Error
from autotune.extent import Sizes, at, evaluator
from autotune.graph.compiler import Compiler
from autotune.graph.linking import Linker
from autotune.graph.network import Network
from autotune.graph.numerics import FLOAT32, Numerics
from autotune.graph.source import Source
from autotune.graph.workloads import ShapeSets
from autotune.runtime.signature import by_shape, sizes_matching
from autotune.target import Target
from autotune.tensor import Shape


class Variant(NamedTuple):
    shapes: Mapping[str, Shape]  # as the user gave them
    network: Network  # It has no symbols.
    is_specialised: bool  # Otherwise it is what the symbolic network comes to at this size.


def variants_of(
    source: Source, sizes: ShapeSets, target: Target, numerics: Numerics = FLOAT32
) -> list[Variant]:
    """Return the networks to tune, so that `compile` finds every step, with `shapes=` or without.

    With symbols a model has a few more steps, for what fixed sizes make constant. It is tuned in
    that form too only if it has such steps.
    """
    compiler = Compiler(source, Linker(target, None, []), numerics)
    variants = [each for shapes in sizes for each in _specialised(compiler, shapes)]
    keys = {call.workload.key for each in variants for call in each.network.calls}
    for each in list(_symbolic(compiler, variants)):
        if new := {call.workload.key for call in each.network.calls} - keys:
            keys |= new
            variants.append(each)
    return variants


def _specialised(compiler: Compiler, shapes: Mapping[str, Shape]) -> list[Variant]:
    """A size may suit only one branch, as an empty past does."""
    variants, failures = [], []
    for switches in compiler.signature.switch_values:
        try:
            variants.append(Variant(shapes, compiler.network(shapes, switches), True))
        except Error as error:
            failures.append(error)
    if not variants:
        raise failures[0]
    return variants


def _symbolic(compiler: Compiler, specialised: list[Variant]) -> Iterator[Variant]:
    signature = compiler.signature
    declared = {name: shape for name, shape in signature.shapes.items() if shape is not None}
    for switches in signature.switch_values if signature.dynamic_inputs else ():
        try:
            network = compiler.network(declared, switches)
        except Error:
            continue  # `compile` will then specialise it for each size.
        for shapes, fixed, _ in specialised:
            given = {name: view.shape for name, view in fixed.inputs.items()}
            sizes = _sizes(network, given) if fixed.switches == switches else None
            if sizes is not None:
                yield Variant(shapes, _instance(network, sizes), False)


def _sizes(network: Network, given: Mapping[str, Shape]) -> Sizes | None:
    """Return the symbols' sizes, if the network takes these shapes and reads no empty tensor."""
    if (sizes := sizes_matching(by_shape(network.inputs), given)) is None:
        return None
    evaluate = evaluator(sizes)
    read = (tensor for call in network.calls for tensor in call.workload.inputs.values())
    is_allowed = all(evaluate(each) >= 0 for each in network.conditions)
    return sizes if is_allowed and all(evaluate(tensor.size) for tensor in read) else None


def _instance(network: Network, sizes: Sizes) -> Network:
    return replace(
        network,
        calls=[replace(call, workload=at(call.workload, sizes)) for call in network.calls],
        buffers=at(network.buffers, sizes),
        inputs=at(network.inputs, sizes),
        outputs=at(network.outputs, sizes),
        values=at(network.values, sizes),
        conditions={},
        example={},
    )
