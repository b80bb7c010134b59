"""These functions cut extents into pieces."""

from collections.abc import Sequence

from autotune.extent import Extent, is_at_least, maximum, minimum
from autotune.templates.template import ceil_div

LINE = 16  # floats in a cache line


def evenly(amount: int, most: int) -> int:
    """Return the size of the fewest equal pieces, of at most `most`, that cover `amount`."""
    return ceil_div(amount, ceil_div(amount, maximum(most, 1)))


def rounded_up(amount: int, unit: int) -> int:
    return ceil_div(amount, unit) * unit


def room_for(size: int, most: int) -> int:
    """Return the length of an array that holds a piece of `size`, which is at most `most`."""
    return most if isinstance(size, Extent) else size


def pieces(amount: int, size: int) -> list[int]:
    """Return the size of a whole piece of `amount`, and that of the last."""
    return [size if isinstance(amount, Extent) else minimum(size, amount), (amount - 1) % size + 1]


def up_to(amount: int, sizes: Sequence[int]) -> list[int]:
    """Return the sizes up to the first that covers `amount`. Larger ones would repeat it."""
    return list(sizes[: sum(size < amount for size in sizes) + 1])


def spread(floats: int) -> int:
    """Round up to an odd number of cache lines, so that this stride uses every cache set."""
    return floats if is_at_least(LINE - 1, floats) else odd(ceil_div(floats, LINE)) * LINE


def odd(number: int) -> int:
    """Round up to an odd number."""
    return number // 2 * 2 + 1
