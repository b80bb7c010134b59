"""This module runs a graph as partitions: our schedules, and PyTorch's operators between them.

Views and constants belong to no partition. Whoever reads one makes it, so a schedule's results are
always whole tensors.
"""

from collections.abc import Callable
from operator import attrgetter, getitem
from typing import Any

from torch import fx

from autotune.extent import Sizes, evaluator
from autotune.graph.partitioning import following_from, partitions
from autotune.torch.backend.compiled import Partition, Sharing
from autotune.torch.backend.explanation import Explanation
from autotune.torch.backend.options import Options
from autotune.torch.backend.recording import Recording, is_pure, name_of
from autotune.torch.backend.support import refusals
from autotune.torch.backend.translation import is_view

_producers = attrgetter("all_input_nodes")


class PartitionedGraph:
    """It is called with the graph's inputs and then, if the recording is symbolic, the sizes."""

    def __init__(self, recording: Recording, options: Options, sharing: Sharing) -> None:
        left = refusals(recording, options)
        self._left = [(name_of(n), why) for n, why in left.items() if n.target is not getitem]
        self._partitions: list[Partition] = []
        calls = [node for node in recording.static.nodes if node.op == "call_function"]
        known = {*recording.constants, *recording.extents}
        computed = [node for node in calls if node not in known]
        in_pytorch = {*left, *recording.numbers}
        supported = [node for node in computed if node not in in_pytorch]
        known = following_from(known, supported, _producers)
        views = {node for node in supported if node in known or is_view(node)}
        graph = fx.Graph()
        copies = {node: graph.node_copy(node) for node in recording.static.nodes if _is_input(node)}
        sizes = [graph.placeholder("sizes")] if recording.example else []

        def copy(node: fx.Node) -> fx.Node:
            if node not in copies and node in recording.extents:
                copies[node] = graph.call_function(_reader(recording.extents[node]), (*sizes,))
            elif node not in copies:
                copies[node] = graph.node_copy(node, copy)
            return copies[node]

        def device_of(node: fx.Node) -> Any:
            if node in in_pytorch:
                return None
            layout = recording.layouts[node]
            return (layout[0] if isinstance(layout, list) else layout).device

        def has_effect(node: fx.Node) -> bool:
            return not is_pure(node) and node not in recording.numbers

        for device, nodes in partitions(computed, _producers, device_of, views, has_effect):
            if device is None:
                for node in nodes:
                    copy(node)
            elif outputs := _read_outside(nodes, views):
                partition = Partition(recording, nodes, views, outputs, options, sharing)
                self._partitions.append(partition)
                tensors = tuple(map(copy, partition.inputs))
                results = graph.call_function(
                    partition.run, tensors, dict(zip(["sizes"], sizes, strict=False))
                )
                for position, node in enumerate(outputs):
                    copies[node] = graph.call_function(getitem, (results, position))
        copy(*recording.static.find_nodes(op="output"))
        self._run = fx.GraphModule(recording.module, graph).forward
        self.held_weights = recording.held_weights()
        # The graph is right where each of these extents is at least 0. Each has its reason.
        self.conditions = {n: why for each in self._partitions for n, why in each.conditions}

    def __call__(self, *inputs: Any) -> Any:
        return self._run(*inputs)

    def unmet_condition(self, sizes: Sizes) -> str | None:
        evaluate = evaluator(sizes)
        return next((why for extent, why in self.conditions.items() if evaluate(extent) < 0), None)

    def explanation(self, sizes: Sizes) -> Explanation:
        explanation = Explanation()
        for name, reason in self._left:
            explanation.leave(name, reason)
        for partition in self._partitions:
            explanation.add(partition.explanation(sizes))
        return explanation


def partitioned(
    recording: Recording, options: Options, sharing: Sharing
) -> tuple[PartitionedGraph, Explanation]:
    """Return a function that runs the graph, and an explanation of how it ran the recorded call."""
    graph = PartitionedGraph(recording, options, sharing)
    return graph, graph.explanation(recording.example)


def _is_input(node: fx.Node) -> bool:
    return node.op == "placeholder"


def _reader(extent: int) -> Callable[[Sizes], int]:
    def size(sizes: Sizes) -> int:
        return evaluator(sizes)(extent)

    return size


def _read_outside(nodes: list[fx.Node], views: set[fx.Node]) -> list[fx.Node]:
    inside = set(nodes)

    def is_read(node: fx.Node) -> bool:
        return any(is_read(user) if user in views else user not in inside for user in node.users)

    return list(filter(is_read, nodes))
