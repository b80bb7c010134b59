"""This module chooses a Python function's config, which takes no compiler and no open device."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

from autotune import devices
from autotune.dispatch.advice import tune_command
from autotune.dispatch.kernel import Kernel
from autotune.dispatch.lookup import Selection
from autotune.dispatch.selector import Selector
from autotune.dispatch.sources import Sources
from autotune.errors import Error
from autotune.measure.placing import placed
from autotune.ops.user.function import Function
from autotune.ops.workload import Workload
from autotune.target import TargetLike


def place(workload: Workload, target: TargetLike | None, device: str | None) -> devices.Placement:
    """Do as `devices.place` does. A function's GPU need not be one that we can drive."""
    target, wanted = placed([workload], target, device)
    is_known = wanted and devices.discover(wanted.partition(":")[0])[0]
    return devices.place(target, wanted if is_known else device)


def select(
    workload: Function,
    sources: Sources,
    target: TargetLike | None = None,
    device: str | None = None,
    config: Mapping[str, Any] | None = None,
    require: str | None = None,
) -> Selection:
    here = place(workload, target, device)
    own = [each for each in sources if each.origin != "reference"]  # None of those is a function's.
    selector = Selector(here.target, here.info, own, require)
    hint = partial(tune_command, workload, here.target)
    return next(selector.selections(workload, hint, config=config))


class BuiltFunction(Kernel):
    """`build` returns this for a function's workload: the function, with its knobs set."""

    def __init__(self, workload: Function, selection: Selection) -> None:
        self.workload, self.target = workload, selection.template.target
        self.origin, self.template = selection.origin, selection.template.name
        self.config, self.source = workload.call.values(selection.config), workload.code
        self._function = workload.call.function

    def bind(self, /, **constants: Any) -> Self:
        raise Error(f"{self.workload} is a Python function; use functools.partial")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs, **self.config)

    def __repr__(self) -> str:
        return f"<Kernel {self.workload}: {self.origin}>"
