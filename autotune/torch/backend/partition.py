"""Partitioning divides a graph between schedules and PyTorch.

Each operator goes in the earliest stage that has its inputs, which makes the fewest schedules. A
stage is some of PyTorch's operators and then one schedule for each device. Views and constants
belong to none: whoever reads one makes it, so a schedule's results are always whole tensors.
"""

from collections import defaultdict
from collections.abc import Callable
from operator import getitem
from typing import Any

import torch
from torch import fx

from autotune.extent import Sizes, evaluator
from autotune.torch.backend.compiled import Partition, Sharing
from autotune.torch.backend.explanation import Explanation
from autotune.torch.backend.options import Options
from autotune.torch.backend.recording import Recording, is_pure, name_of
from autotune.torch.backend.support import refusals
from autotune.torch.backend.translation import is_view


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
        views = _made_by_readers([node for node in computed if node not in in_pytorch], known)
        graph = fx.Graph()
        copies = {node: graph.node_copy(node) for node in recording.static.nodes if _is_input(node)}
        sizes = [graph.placeholder("sizes")] if recording.example else []

        def copy(node: fx.Node) -> fx.Node:
            if node not in copies and node in recording.extents:
                copies[node] = graph.call_function(_reader(recording.extents[node]), (*sizes,))
            elif node not in copies:
                copies[node] = graph.node_copy(node, copy)
            return copies[node]

        for device, nodes in _stages(recording, computed, in_pytorch, views):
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


def _made_by_readers(supported: list[fx.Node], known: set[fx.Node]) -> set[fx.Node]:
    """Return the views, and what follows from sizes and constants alone, such as a causal mask."""
    known = set(known)
    for node in supported:
        if known.issuperset(node.all_input_nodes):
            known.add(node)
    return {node for node in supported if node in known or is_view(node)}


def _stages(
    recording: Recording, computed: list[fx.Node], left: set[fx.Node], views: set[fx.Node]
) -> list[tuple[torch.device | None, list[fx.Node]]]:
    """Return the groups of nodes in the order in which they run. PyTorch's have no device."""
    # PyTorch has the even turns, and the schedules the odd ones.
    turns: dict[fx.Node, int] = defaultdict(int)
    groups, last_effect = defaultdict(list), 0
    for node in computed:
        turn = max((turns[each] for each in node.all_input_nodes), default=0)
        if node in left:
            turn += turn % 2
            if not is_pure(node) and node not in recording.numbers:
                turn = last_effect = max(turn, last_effect)
            groups[turn, None].append(node)
        elif node not in views:
            turn += 1 - turn % 2
            layout = recording.layouts[node]
            groups[turn, (layout[0] if isinstance(layout, list) else layout).device].append(node)
        turns[node] = turn
    return [(key[1], groups[key]) for key in sorted(groups, key=lambda key: key[0])]


def _read_outside(nodes: list[fx.Node], views: set[fx.Node]) -> list[fx.Node]:
    inside = set(nodes)

    def is_read(node: fx.Node) -> bool:
        return any(is_read(user) if user in views else user not in inside for user in node.users)

    return list(filter(is_read, nodes))
