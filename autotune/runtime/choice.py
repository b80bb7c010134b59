"""A choice is what `tolerance=` decided for a model, and what it measured."""

from typing import NamedTuple


class Choice(NamedTuple):
    """An error is an output's largest difference from float32, over its largest magnitude.

    Saved models store these fields by name.
    """

    tolerance: float
    layers: dict[str, str]  # This maps a layer's first node to its precision or type of weights.
    samples: int
    error: float  # the largest on any sample
    error_aside: float  # the largest on those that were kept aside from the search
    # These are for a call on a sample. An emulated target is not timed.
    seconds: float | None
    float32_seconds: float | None
