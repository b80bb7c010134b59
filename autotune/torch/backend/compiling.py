"""This module compiles a recording for every size, and finds out which symbols must be equal."""

from autotune.extent import NeedsSize, Sizes, Unequal, at, symbol, symbols_in
from autotune.torch.backend.compiled import Sharing
from autotune.torch.backend.options import Options
from autotune.torch.backend.partition import PartitionedGraph
from autotune.torch.backend.recording import Recording
from autotune.torch.backend.symbolic import SymbolicRecording
from autotune.torch.backend.symbols import Symbols


def for_every_size(
    fixed: Recording, symbols: Symbols, example: Sizes, options: Options, sharing: Sharing
) -> PartitionedGraph:
    """Raise `NeedsSize`, which names the operator, if a symbol cannot be carried."""
    if negative := [size for size in example.values() if size < 0]:
        raise NeedsSize(f"its argument {negative[0]}, which is negative")
    solved: dict[str, int] = {}
    while True:
        recording = SymbolicRecording(fixed, symbols, example, solved)
        try:
            graph = PartitionedGraph(recording, options, sharing)
        except Unequal as error:
            solution = _widened(error, example)
            solved = at(solved, solution) | solution
            continue
        for name in example:
            graph.conditions[symbol(name)] = "a negative argument"
        for name, value in solved.items():
            reason = f"the sizes {name} and {value}, which an operator needs to be equal"
            graph.conditions |= dict.fromkeys((symbol(name) - value, value - symbol(name)), reason)
        return graph


def _widened(error: Unequal, example: Sizes) -> dict[str, int]:
    """Dynamo gives each tensor of a decoder's cache a symbol of its own, so all the symbols that
    have the size of the one that is solved for are solved alike."""
    for name, value in (error.solution or {}).items():
        if at(value, example) == example[name]:
            alike = {other for other, size in example.items() if size == example[name]}
            return dict.fromkeys(sorted(alike - symbols_in(value)), value)
    raise NeedsSize(str(error))
