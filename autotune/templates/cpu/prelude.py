"""This is the arithmetic behind kernels/cpu/prelude.j2."""

import math

from autotune.extent import Extent, known_factor, minimum
from autotune.plan import Launch
from autotune.target import Target

PREFETCH_DISTANCES = (0, 256, 1024)  # in elements
_GROUPS_PER_CORE = 16  # These let the others take over from a core that starts late


def lanes_within(length: int, target: Target) -> int:
    """Return the widest vector within `length`, so that a tail can overlap the one before it."""
    if isinstance(length, Extent):  # It may be short at any call, so it must have no tail.
        return math.gcd(known_factor(length), target.vector_width)
    return min(target.vector_width, 1 << (length.bit_length() - 1))


def launch_tasks(
    kernel: str, arguments: tuple[str, ...], tasks: int, target: Target, shared_bytes: int = 0
) -> Launch:
    """Return the launch of a kernel that loops over its tasks with FOR_EACH."""
    groups = minimum(tasks, _GROUPS_PER_CORE * target.compute_units)
    return Launch(kernel, arguments, (groups, 1, 1), shared_bytes=shared_bytes)
