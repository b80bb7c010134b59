"""A Python function runs where its arrays are, whichever device is the best for kernels."""

from collections.abc import Iterable

from autotune.errors import Error
from autotune.ops.user.function import HOST, Function
from autotune.target import Target, TargetLike


def placed(
    workloads: Iterable[object], target: TargetLike | None, device: str | None
) -> tuple[TargetLike | None, str | None]:
    """Return the target and the device to ask for, given those that the user named."""
    homes = {each.device if isinstance(each, Function) else None for each in workloads}
    if HOST in homes:
        if len(homes) > 1:
            raise Error("a function with no GPU array is timed on the host, so tune it separately")
        model = "unknown" if target is None else Target(target).model
        return "llvm" if model == "unknown" else Target({"kind": "llvm", "model": model}), HOST
    if not (gpu := min(filter(None, homes), default=None)):
        return target, device
    backend = gpu.partition(":")[0]
    if target is not None and Target(target).kind.attribute("backend") != backend:
        raise Error(f"the function's arrays are on {gpu}, so it cannot run on {target}")
    return target or ("rocm" if backend == "hip" else backend), device or gpu
