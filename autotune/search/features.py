"""Features describe a config to the cost model. Their names are the same for every shape.

A name's first word is its kind: knob, factor, plan, template or task.
"""

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from autotune.ops.workload import Workload
from autotune.plan import Plan
from autotune.target import Target

Features = Mapping[str, float]

# This feature runs from 0 to 1, with a config's distance from its template's preferred one.
DISTANCE_FROM_PREFERRED = "plan steps from preferred"
ODD = "factor odd "  # With a knob's name after it, this is 1 unless the knob is a power of two.

# These are typical of a GPU's multiprocessor. They only shape a feature, so need not be exact.
_RESIDENT_THREADS, _RESIDENT_BLOCKS, _REGISTERS, _SPARE_REGISTERS = 2048, 32, 65536, 32


def knob_features(config: Mapping[str, Any]) -> dict[str, float]:
    """Return the features that need no knowledge of what the knobs mean."""
    features: dict[str, float] = {}
    for name, value in config.items():
        features.update(_of_knob(name, tuple(value) if isinstance(value, list) else value))
    return features


@lru_cache(maxsize=16384)
def _of_knob(name: str, value: Any) -> dict[str, float]:
    if isinstance(value, tuple):
        parts = {f"{name}[{place}]": part for place, part in enumerate(value)}
        return knob_features(parts)
    if not isinstance(value, int | float) or not abs(value) < 1e300:
        return {f"knob {name} is {value}": 1.0}
    features = {f"knob {name}": math.asinh(2 * value) / math.log(2)}  # This log2 also takes 0.
    if value >= 1 and value == int(value):
        # Hardware comes in powers of two, so 64 may be more like 128 than like 80.
        twos = int(value) & -int(value)
        features[f"factor twos {name}"] = math.log2(twos)
        features[ODD + name] = float(twos != value)
    return features


def plan_features(plan: Plan, workload: Workload, target: Target) -> dict[str, float]:
    """Describe how the main launch sits on the device. Sizes are logarithms and shares are not.

    The main launch is the widest, but one that stages tiles in shared memory outranks any helper.
    """
    launch = max(
        plan.launches, key=lambda each: (each.total_shared_bytes > 0, each.blocks * each.threads)
    )
    threads, blocks = launch.threads, launch.blocks
    resident = 1 if target.is_cpu else _resident(threads, launch.total_shared_bytes, plan, target)
    waves = blocks / (resident * target.compute_units)
    work = plan.flops / workload.flops if plan.flops and workload.flops else 1
    sizes = {
        "threads": threads,
        "threads along x": launch.block[0],
        "blocks": blocks,
        "resident threads": resident * threads,
        "shared bytes": launch.total_shared_bytes,
        "tile": plan.tile,
        "registers": plan.registers,
        "reuse": plan.flops / plan.traffic if plan.traffic else 0,
    }
    return {
        **{f"plan {name}": math.log2(1 + size) for name, size in sizes.items()},
        "plan launches": len(plan.launches),
        "plan waves": min(math.log2(waves), 4),  # Further waves make no difference.
        "plan wave fill": waves / math.ceil(waves),
        "plan warp fill": threads / (math.ceil(threads / target.warp_size) * target.warp_size),
        "plan tail waste": math.log2(work),
    }


def _resident(threads: int, shared_bytes: int, plan: Plan, target: Target) -> int:
    """Return how many blocks one multiprocessor holds at a time."""
    limits = (
        _RESIDENT_BLOCKS,
        _RESIDENT_THREADS // threads,
        _REGISTERS // (threads * (plan.registers + _SPARE_REGISTERS)),
        target.shared_bytes_per_unit // max(shared_bytes, 1),
    )
    return max(1, min(limits))


def task_features(workload: Workload, target: Target) -> dict[str, float]:
    """Return the features that all configs of a task share, which tell histories apart."""
    sizes = {
        "flops": workload.flops,
        "bytes": workload.bytes,
        "compute units": target.compute_units,
        "vector width": target.vector_width,
        "warp size": target.warp_size,
        "compute capability": target.compute_capability,
        **dict(_axes(workload)),
    }
    return {f"task {name}": math.log2(1 + size) for name, size in sizes.items()}


def _axes(workload: Workload) -> Iterator[tuple[str, int]]:
    for name, tensor in {**workload.inputs, "out": workload.output}.items():
        for axis, length in enumerate(reversed(tensor.shape)):
            yield f"{name}[-{axis + 1}]", length
