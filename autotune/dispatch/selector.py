"""This module chooses a workload's config, and falls back on the next if that one cannot run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from autotune import devices
from autotune.devices import Device, DeviceInfo
from autotune.devices.executable import Executable
from autotune.dispatch.lookup import UNTUNED, Lookup, Selection
from autotune.dispatch.sources import Sources
from autotune.errors import CompileError, Error, InvalidConfig, TooManyThreads, unknown
from autotune.ops.user.function import Function
from autotune.ops.user.values import knob_value
from autotune.ops.workload import Workload
from autotune.plan import Program
from autotune.target import Target
from autotune.target.target import as_written
from autotune.templates.template import Template, check_launch

_ACCEPTED = {"tuned": ("given", "tuned"), "reference": ("given", "tuned", "reference")}


@dataclass
class Selector:
    """`build`, `compile` and `export` all choose their configs through a selector."""

    target: Target
    info: DeviceInfo | None  # Without a device, nothing can be compiled.
    sources: Sources
    require: str | None = None

    @property
    def device(self) -> Device:
        assert self.info
        return devices.open_device(self.info)

    def selections(
        self,
        workload: Workload,
        hint: Callable[[], str],
        template: str | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> Iterator[Selection]:
        """Return the acceptable selections, best first. If there is none, iterating raises.

        `hint` gives the command that tunes the workload, for when `require` is not met.
        """
        check_requirement(self.require)
        lookup = Lookup(workload, self.target, self.info, self.sources, template)
        offered: Iterable[Selection] = lookup if config is None else [_given(lookup, config)]
        return _acceptable(lookup, offered, self.require, hint)

    def first_that_runs(self, selections: Iterable[Selection]) -> tuple[Selection, Any]:
        """Return the first selection that the device can run, and its compiled module."""
        failures: list[Error] = []
        for selection in selections:
            try:
                return self._compiled(selection)
            except (CompileError, InvalidConfig) as error:
                failures.append(error)
        raise failures[0]

    def check_limits(self, program: Program) -> None:
        """A target with a model is taken as written, so the device may have lower limits."""
        assert self.info
        for launch in program.packing + program.launches:
            check_launch(launch, self.info.target)

    def _compiled(self, selection: Selection) -> tuple[Selection, Any]:
        """A config that was never measured here shrinks until its compiled kernel can run it."""
        template = selection.template
        self.check_limits(selection.program)
        try:
            return selection, Executable(self.device, selection.program, template.target).module
        except TooManyThreads as error:
            if selection.origin not in UNTUNED:
                raise
            narrower = Target({**as_written(template.target), "max_num_threads": error.limit})
            template = type(template)(template.workload, narrower)
            is_default = selection.origin == "default"
            config = template.default if is_default else template.project(selection.config)
            return self._compiled(replace(selection, template=template, config=config))


def check_requirement(require: object) -> None:
    if require not in (None, *_ACCEPTED):
        raise unknown("requirement", require, _ACCEPTED)


def _acceptable(
    lookup: Lookup, offered: Iterable[Selection], require: str | None, hint: Callable[[], str]
) -> Iterator[Selection]:
    """Yield the selections that meet the requirement and are not on record as wrong."""
    failure, is_any = None, False
    for selection in offered:
        workload, target = selection.template.workload, selection.template.target
        if require and selection.origin not in _ACCEPTED[require]:
            wanted = "tuned" if require == "tuned" else "tuned or reference"
            raise Error(f"{workload} has no {wanted} record for {target.model}; run: {hint()}")
        if selection.origin in UNTUNED and (wrong := lookup.wrong_answer(selection)):
            cause = f"{wrong.place} records a wrong answer from {workload} ({wrong.message})"
            failure = failure or Error(f"{cause}; correct it and tune again with retune")
        else:
            is_any = True
            yield selection
    if not is_any:
        raise failure or InvalidConfig(lookup.passed_over[-1])


def _given(lookup: Lookup, config: Mapping[str, Any]) -> Selection:
    if not isinstance(config, Mapping):
        raise Error(f"config takes a dict of knob values, not {config!r}")
    values = {name: list(v) if isinstance(v, tuple) else v for name, v in config.items()}
    if Function.op in lookup.templates:
        values = {name: knob_value(value) for name, value in config.items()}

    def misfit(each: Template[Any]) -> tuple[int, bool]:
        """Templates may have the same knobs with other values, as those of AMX and VNNI do."""
        return len(each.space.knobs.keys() ^ values), not each.is_valid(each.translated(values))

    template = min(lookup.templates.values(), key=misfit)
    return Selection("given", template, template.translated(values))
