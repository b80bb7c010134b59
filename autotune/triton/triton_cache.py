"""This module reads the `NAME.autotune.json` files that Triton's own tuner leaves in its cache."""

import json
import math
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import triton

from autotune.errors import Error
from autotune.space import Config
from autotune.triton.configs import values_of

SUFFIX = ".autotune.json"


class Timings(NamedTuple):
    """A file names no device and no code, and nothing has checked its configs."""

    key: list[Any]  # The values of `key` come first, and then the dtype of each tensor.
    seconds: list[tuple[Config, float]]


def find(path: Path, kernel: str) -> list[Timings]:
    """Return the kernel's timings in a file, or anywhere under a folder."""
    name = f"{kernel[:150]}{SUFFIX}"
    if not path.is_dir():
        return [read(path)] if path.name == name else []
    found = []
    for file in sorted(path.rglob(name)):
        try:
            found.append(read(file))
        except Error as error:
            warnings.warn(f"{error}, so it is skipped", stacklevel=1)
    return found


def read(path: Path) -> Timings:
    try:
        document = json.loads(path.read_bytes())
        if not isinstance(document["key"], list):
            raise TypeError("its key is not a list")
        return Timings(
            list(map(_number, document["key"])),
            [_timing(*each) for each in document["configs_timings"]],
        )
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except KeyError as error:
        raise Error(f"{path} is not from Triton's autotuner (it lacks {error})") from None
    except (ValueError, TypeError, IndexError, AttributeError, RecursionError) as error:
        raise Error(f"{path} is not from Triton's autotuner ({error})") from None


def _timing(state: dict[str, Any], timing: Any) -> tuple[Config, float]:
    config = triton.Config({})
    config.__setstate__(state | {"kwargs": dict(state["kwargs"])})
    return {name: _number(v) for name, v in values_of(config).items()}, seconds_of(timing)


def _number(value: Any) -> Any:
    """A file that has been through another tool may spell 64 as 64.0 or "64"."""
    return int(float(value)) if re.fullmatch(r"-?\d+(\.0)?", str(value)) else value


def seconds_of(timing: Any) -> float:
    """`do_bench` gives milliseconds: one figure, or quantiles of which the first is the median."""
    median = timing[0] if isinstance(timing, list | tuple) else timing
    # JavaScript's tools write null in place of Infinity.
    milliseconds = math.inf if median is None else float(median)
    return max(milliseconds / 1000, 1e-12) if milliseconds >= 0 else math.inf
