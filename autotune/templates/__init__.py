"""A template is one way to compute a workload on a class of devices.

Its `computes` names the class of workload, so a search for `computes = Conv2d` finds the templates
of conv2d. Its `plan` turns a config into launches and names the file in kernels/ that is rendered.
"""

import importlib
import pkgutil
from functools import cache
from typing import Any

from autotune.errors import Error, unknown
from autotune.extent import NeedsSize
from autotune.ops.user.function import Function
from autotune.ops.workload import Workload
from autotune.target import Target
from autotune.templates.template import REGISTRY, Template
from autotune.tensor import MAX_ELEMENTS

__all__ = ["Template", "template_classes", "templates_for"]


def templates_for(
    workload: Workload, target: Target, name: str | None = None
) -> list[Template[Any]]:
    """Return the templates that apply, the likeliest to win first, or only the one named."""
    if not isinstance(workload, Workload):
        raise Error(f"expected a workload such as ops.conv2d(...), not {workload!r}")
    if not target.kind.attribute("dialect"):
        raise Error(f"the target kind {target.kind.name} has no backend; use cuda, opencl or llvm")
    is_kernel = not isinstance(workload, Function)
    for label, tensor in (*workload.inputs.items(), ("the output", workload.output)):
        if is_kernel and not workload.is_symbolic and tensor.size > MAX_ELEMENTS:
            raise Error(f"{label} has {tensor.size:,} elements; the limit is {MAX_ELEMENTS:,}")
    # Every opencl target has the key "gpu", so a CPU's must be passed over.
    keys = [key for key in (*target.keys, "any") if not (key == "gpu" and target.is_cpu)]
    offered = [
        each(workload, target)
        for each in template_classes().values()
        if each.key in keys and each.library in (None, *target.libs) and each.takes(workload)
    ]
    if workload.is_symbolic:
        applicable = [template for template in offered if template.applies_to_symbols()]
        if not applicable:
            raise NeedsSize(f"no kernel takes the sizes of {workload} at run time")
    else:
        applicable = [template for template in offered if template.applies()]
        applicable.sort(key=lambda template: (keys.index(template.key), -template.priority))
    if not applicable:
        where = "a CPU" if target.is_cpu else target.kind.name
        dtype = workload.output.dtype
        half = f"; {dtype} needs a GPU target" if dtype.endswith("float16") else ""
        raise Error(f"no template computes {workload} on {where}{half}")
    names = [template.name for template in applicable]
    if name is None:
        return applicable
    if name in names:
        return [applicable[names.index(name)]]
    if name in template_classes():
        if (library := template_classes()[name].library) not in (None, *target.libs):
            raise Error(f"{name} needs a target with -libs={library}, and that library")
        raise Error(f"{name} does not apply to {workload} here; choose from {', '.join(names)}")
    raise unknown("template", name, names)


@cache
def template_classes() -> dict[str, type[Template[Any]]]:
    """Return every template by name. A module in this package needs no other mention."""
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    return REGISTRY
