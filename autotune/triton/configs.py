"""This module turns knobs into Triton's configs, and Triton's configs into plain values."""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import triton

from autotune.errors import Error
from autotune.space import Config

_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override")
_MOST_COMBINATIONS = 1_000_000


def from_knobs(
    knobs: Mapping[str, Sequence[Any]], restrict: Callable[..., Any] | None
) -> list[Any]:
    """Return every combination that `restrict` allows. That of the first values comes first."""
    if not isinstance(knobs, Mapping) or not knobs:
        raise Error(f"knobs takes a dict such as {{'BLOCK': [64, 128]}}, not {knobs!r}")
    for name, values in knobs.items():
        if not isinstance(values, list | tuple | range) or not values:
            raise Error(f"the knob {name} needs a list of values, not {values!r}")
    if (size := math.prod(map(len, knobs.values()))) > _MOST_COMBINATIONS:
        raise Error(f"the knobs make {size:,} combinations, and {_MOST_COMBINATIONS:,} is the most")
    combinations = (dict(zip(knobs, v, strict=True)) for v in itertools.product(*knobs.values()))
    configs = [_config(values) for values in combinations if not restrict or restrict(dict(values))]
    if not configs:
        raise Error("restrict allows no combination of the knobs")
    return configs


def _config(values: Config) -> Any:
    options = {name: values.pop(name) for name in _OPTIONS if name in values}
    return triton.Config(values, **options)


def values_of(config: Any) -> Config:
    """Return what a record holds of a config. It does not depend on the other configs."""
    return {name: plain(value) for name, value in config.all_kwargs().items()}


def plain(value: Any) -> int | float | str:
    """Return a number as it is, and anything else as text that is the same in every process."""
    if isinstance(value, triton.language.constexpr):
        return plain(value.value)
    if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, tuple | list):
        return f"({', '.join(str(plain(each)) for each in value)})"
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        is_scalar = not hasattr(value, "data_ptr") and value.shape == ()
        return plain(value.item()) if is_scalar else f"{value.dtype}{list(value.shape)}"
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", str(value))
