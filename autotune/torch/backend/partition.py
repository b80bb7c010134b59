"""Partitioning divides a graph between schedules and PyTorch.

Each operator goes in the earliest stage that has its inputs, which makes the fewest schedules. A
stage is some of PyTorch's operators and then one schedule for each device. Views and constants
belong to none: whoever reads one makes it, so a schedule's results are always whole tensors.
"""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from autotune.devices.device import Buffer
from autotune.torch.backend.compiled import Partition
from autotune.torch.backend.explanation import Explanation
from autotune.torch.backend.options import Options
from autotune.torch.backend.recording import Recording, is_pure, module_path
from autotune.torch.backend.support import refusals
from autotune.torch.backend.translation import is_view


def partitioned(
    recording: Recording, options: Options, constants: dict[str, dict[str, Buffer]]
) -> tuple[Callable[..., Any], Explanation]:
    """Return a function that runs the graph, and an explanation of how it does.

    Schedules that are given the same `constants` share their weights.
    """
    left, explanation = refusals(recording, options), Explanation()
    for node, reason in left.items():
        if node.target is not operator.getitem:
            explanation.leave(_name(node), reason)
    calls = [node for node in recording.static.nodes if node.op == "call_function"]
    computed = [node for node in calls if node not in recording.constants]
    views = {node for node in computed if node not in left and is_view(node)}
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}

    def copy(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy)
        return copies[node]

    for node in recording.static.find_nodes(op="placeholder"):
        copy(node)
    for device, nodes in _stages(recording, computed, left, views):
        if device is None:
            for node in nodes:
                copy(node)
        elif outputs := _read_outside(nodes, views):
            partition = Partition(recording, nodes, views, outputs, options, constants)
            explanation.add(partition.explanation)
            results = graph.call_function(partition.run, tuple(map(copy, partition.inputs)))
            for position, node in enumerate(outputs):
                copies[node] = graph.call_function(operator.getitem, (results, position))
    copy(*recording.static.find_nodes(op="output"))
    return fx.GraphModule(recording.module, graph).forward, explanation


def _stages(
    recording: Recording, computed: list[fx.Node], left: dict[fx.Node, str], views: set[fx.Node]
) -> list[tuple[torch.device | None, list[fx.Node]]]:
    """Return the groups of nodes in the order in which they run. PyTorch's have no device."""
    # PyTorch has the even turns, and the schedules the odd ones.
    turns: dict[fx.Node, int] = defaultdict(int)
    groups, last_effect = defaultdict(list), 0
    for node in computed:
        turn = max((turns[each] for each in node.all_input_nodes), default=0)
        if node in left:
            turn += turn % 2
            if not is_pure(node):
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


def _name(node: fx.Node) -> str:
    """Name a node by its operator and the module that it is in."""
    kind = getattr(getattr(node.target, "overloadpacket", node.target), "__name__", node.name)
    return f"{kind} in {path}" if (path := module_path(node)) else kind
