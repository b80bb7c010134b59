"""Partitioning divides a graph between our schedules and a host, which is ONNX Runtime or PyTorch.

Each node goes in the earliest stage that has its inputs, which makes the fewest schedules. A stage
is some of the host's nodes and then one schedule for each device. Some nodes, such as constants,
belong to no stage: each partition that reads one makes it for itself.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import TypeVar

N = TypeVar("N", bound=Hashable)  # a node
D = TypeVar("D", bound=Hashable)  # a device


def partitions(
    nodes: Iterable[N],
    producers: Callable[[N], Iterable[N]],
    device_of: Callable[[N], D | None],
    made_by_readers: Collection[N],
    has_effect: Callable[[N], bool] = lambda node: False,
) -> list[tuple[D | None, list[N]]]:
    """Return the groups of nodes in the order in which they run. The host's have no device.

    `nodes` are in topological order. Those of the host that have an effect keep their order.
    """
    # The host has the even turns, and the schedules the odd ones.
    turns: dict[N, int] = defaultdict(int)
    groups: dict[tuple[int, D | None], list[N]] = defaultdict(list)
    last_effect = 0
    for node in nodes:
        turn = max((turns[each] for each in producers(node)), default=0)
        if node not in made_by_readers:
            if (device := device_of(node)) is not None:
                turn += 1 - turn % 2
            else:
                turn += turn % 2
                if has_effect(node):
                    turn = last_effect = max(turn, last_effect)
            groups[turn, device].append(node)
        turns[node] = turn
    return [(key[1], groups[key]) for key in sorted(groups, key=lambda key: key[0])]


def following_from(
    known: Iterable[N], nodes: Iterable[N], producers: Callable[[N], Iterable[N]]
) -> set[N]:
    """Return the known nodes, and those of `nodes` that read nothing else, such as a mask."""
    found = set(known)
    for node in nodes:
        if found.issuperset(producers(node)):
            found.add(node)
    return found
