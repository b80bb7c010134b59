"""This module derives the matrices of Winograd's minimal filtering by Toom-Cook interpolation."""

from functools import cache
from typing import NamedTuple

import numpy as np

# Infinity is a point too. Pairing 2 with -1/2 rather than -2 keeps the entries near 1, and so
# the rounding errors low.
_POINTS = (0, 1, -1, 2, -0.5, 0.5, -2)


class Transforms(NamedTuple):
    """m outputs of a filter g on inputs d are `out @ ((weight @ g) * (data @ d))`."""

    data: list[list[float]]
    weight: list[list[float]]
    out: list[list[float]]


@cache
def transforms(m: int, taps: int) -> Transforms:
    points = np.array(_POINTS[: m + taps - 2], float)
    others = [np.delete(points, index) for index in range(len(points))]
    # These are Lagrange's polynomials, lowest power first. Their divisors go to the weights.
    data = [[*np.poly(roots)[::-1], 0] for roots in others] + [[*np.poly(points)[::-1]]]
    divisors = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]
    weight = np.vander(points, taps, increasing=True) / np.vstack(divisors)
    out = np.vander(points, m, increasing=True)
    # At infinity, a polynomial's value is its leading coefficient.
    return Transforms(
        np.array(data).tolist(),
        np.vstack([weight, np.eye(taps)[-1]]).tolist(),
        np.vstack([out, np.eye(m)[-1]]).T.tolist(),
    )
