"""The template of a user's own kernel: their knobs, their source, their launches."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from autotune.errors import Error, InvalidConfig, unknown
from autotune.ops.arguments import integer, integers
from autotune.ops.user.arguments import defines, identifier, tensors
from autotune.ops.user.kernel import Custom
from autotune.ops.workload import Workload
from autotune.plan import OPTIONS_MARK, Dim3, Launch, Plan, Program
from autotune.restricted_space import RestrictedSpace
from autotune.space import Config, Space
from autotune.target import Target
from autotune.templates.render import render
from autotune.templates.template import Template
from autotune.tensor import Tensor

_LAUNCH_KEYS = ("blocks", "threads", "shared_bytes", "kernel", "arguments")


class UserKernel(Template[Custom]):
    name = "custom"
    key = "any"
    computes = Custom

    def __init__(self, workload: Workload, target: Target) -> None:
        super().__init__(workload, target)
        self._kernel = self.workload.on(target.kind.attribute("backend") or "this target")

    def knobs(self) -> Space:
        kernel = self.workload
        if not kernel.restrict:
            return Space(**dict(kernel.knobs))
        allows = partial(kernel.ask, "restrict", kernel.restrict)
        return RestrictedSpace(allows, **dict(kernel.knobs))

    def preferred(self) -> Config:
        return self.space.at(0)

    def project(self, wanted: Mapping[str, Any]) -> Config:
        """A restriction may leave no path from `wanted` to the configs that fit the target."""
        try:
            return super().project(wanted)
        except InvalidConfig:
            if not isinstance(self.space, RestrictedSpace):
                raise
            if next(self.space.samples(), None) is None:
                message = f"no config of {self.workload} was found that restrict= allows"
                raise InvalidConfig(message) from None
            for config in filter(self.is_valid, self.space.samples()):
                return config
            raise

    def plan(self, config: Config) -> Plan:
        kernel = self._kernel
        if kernel.restrict and not kernel.ask("restrict", kernel.restrict, dict(config)):
            raise InvalidConfig("restrict= rules it out")
        temporaries = self._temporaries(config)
        described = _listed(kernel.ask("launch", kernel.launch, dict(config)))
        launches = tuple(self._launch(each, temporaries) for each in described)
        macros = [flag[2:].partition("=") for flag in kernel.options if flag.startswith("-D")]
        defined = {name: value if equals else 1 for name, equals, value in macros}
        for name in self.space.knobs:
            defined |= defines(name, config[name])
        variables = {
            "options": [flag for flag in kernel.options if not flag.startswith("-D")],
            "options_mark": OPTIONS_MARK,
            "defines": defined,
            "source": kernel.text,
        }
        return Plan("custom.c.j2", variables, launches, temporaries)

    def program(self, config: Config) -> Program:
        plan = self.checked_plan(config)
        source = render(plan, self.target)
        if rewrite := self.workload.rewrite:
            source = rewrite(source, config)
        return Program(source, plan.launches, plan.temporaries, (), is_verbatim=True)

    def _temporaries(self, config: Config) -> dict[str, Tensor]:
        kernel, given = self.workload, self.workload.temporaries
        made = kernel.ask("temporaries", given, dict(config)) if callable(given) else given
        temporaries = tensors("temporaries", made)
        if taken := temporaries.keys() & {*kernel.inputs, *kernel.outputs}:
            raise Error(f"{min(taken)} names an input or an output; call the temporary otherwise")
        return temporaries

    def _launch(self, given: Mapping[str, Any], temporaries: Mapping[str, Tensor]) -> Launch:
        kernel = self.workload
        known = {**kernel.inputs, **kernel.outputs, **temporaries}
        names = given.get("arguments", list(known))
        if not isinstance(names, tuple | list):
            raise Error(f"a launch's arguments are a list of names, not {names!r}")
        for name in names:
            if not isinstance(name, str) or name not in known:
                raise unknown("argument of a launch", name, known)
        return Launch(
            identifier(given.get("kernel", kernel.name)),
            tuple(names),
            _dim3(given["blocks"]),
            _dim3(given["threads"]),
            dynamic_shared_bytes=integer("shared_bytes", given.get("shared_bytes", 0), minimum=0),
            scalars=tuple((name, known[name].dtype) for name in names if name in kernel.scalars),
        )


def _listed(given: Any) -> list[Mapping[str, Any]]:
    """Turn what `launch=` returned into a dict for each launch."""
    listed = [given] if isinstance(given, Mapping) else given
    if isinstance(listed, tuple | list) and listed:
        if all(isinstance(each, Mapping) for each in listed):
            for key in {key for each in listed for key in each}.difference(_LAUNCH_KEYS):
                raise unknown("key of a launch", key, _LAUNCH_KEYS)
            if all("blocks" in each and "threads" in each for each in listed):
                return list(listed)
        elif len(listed) in (2, 3):
            return [dict(zip(_LAUNCH_KEYS, listed, strict=False))]
    forms = "(blocks, threads per block), or dicts with blocks and threads"
    raise Error(f"launch= must return {forms}, not {given!r}")


def _dim3(given: Any) -> Dim3:
    sizes = integers("launch=", given)
    if not 1 <= len(sizes) <= 3:
        raise Error(f"launch= must give one to three sizes, not {sizes}")
    if min(sizes) < 1:
        raise InvalidConfig(f"launch= gives the empty size {sizes}")
    x, y, z, *_ = (*sizes, 1, 1)
    return x, y, z
