"""The template of a Python function has its knobs, and a program that only names a config."""

import json

from autotune.errors import InvalidConfig
from autotune.ops.user.fingerprint import fingerprint, python_function
from autotune.ops.user.function import Function
from autotune.plan import Launch, Plan, Program
from autotune.restricted_space import RestrictedSpace
from autotune.space import Config, Space
from autotune.templates.template import Template

_CALL = (Launch("call", (), (1, 1, 1)),)


class UserFunction(Template[Function]):
    name = "function"
    key = "any"
    computes = Function

    def knobs(self) -> Space:
        knobs, restrict = dict(self.workload.knobs), self.workload.restrict
        return RestrictedSpace(restrict, **knobs) if restrict else Space(**knobs)

    def preferred(self) -> Config:
        return self.workload.first or self.space.at(0)

    def plan(self, config: Config) -> Plan:
        if self.workload.restrict and not self.workload.restrict(dict(config)):
            raise InvalidConfig("restrict= rules it out")
        return Plan("", {}, _CALL)

    def program(self, config: Config) -> Program:
        self.checked_plan(config)
        # An edit of a function that is a knob's value concerns only the configs that have it.
        chosen = filter(python_function, self.workload.call.values(config).values())
        code = self.workload.code + "".join(sorted(fingerprint(None, each) for each in chosen))
        source = json.dumps({"code": code, "config": config}, sort_keys=True)
        return Program(source, _CALL, {}, (), is_verbatim=True)
