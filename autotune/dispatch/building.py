"""`build`: the best known config, compiled."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from autotune import devices
from autotune.devices import Device
from autotune.devices.executable import Executable
from autotune.dispatch.advice import notify_untuned, tune_command
from autotune.dispatch.kernel import Kernel
from autotune.dispatch.lookup import Lookup, Selection
from autotune.dispatch.sources import Logs, Sources, log_sources
from autotune.dispatch.user_kernel import UserKernel
from autotune.errors import CompileError, Error, InvalidConfig, TooManyThreads, unknown
from autotune.ops.user.kernel import Custom
from autotune.ops.workload import Workload
from autotune.target import Target, TargetLike
from autotune.target.target import as_written
from autotune.templates.template import check_launch

_ACCEPTED = {"tuned": ("given", "tuned"), "reference": ("given", "tuned", "reference")}


def build(
    workload: Workload,
    target: TargetLike | None = None,
    *,
    logs: Logs = None,
    only_logs: bool = False,
    device: str | None = None,
    template: str | None = None,
    config: Mapping[str, Any] | None = None,
    require: str | None = None,
) -> Kernel:
    """The fastest known kernel for a workload; its `origin` says how it was found.

    `logs` are files or folders to read before those in AUTOTUNE_LOGS, the per-user store and
    the shipped ones; with `only_logs`, in their place. `template` and `config` pin a choice.
    With `require` set to "tuned" or "reference", anything less is an error.
    """
    sources = log_sources(logs, only_logs=only_logs)
    kernel = build_from(workload, target, device, sources, template, config, require)
    if kernel.origin in ("adapted", "default"):
        command = tune_command(workload, kernel.target)
        notify_untuned(f"{workload} is untuned, and so may be others", command)
    return kernel


def build_from(
    workload: Workload,
    target: TargetLike | None,
    device: str | None,
    sources: Sources,
    template: str | None = None,
    config: Mapping[str, Any] | None = None,
    require: str | None = None,
) -> Kernel:
    """As `build`, reading only `sources` and giving no notice."""
    target, info = devices.require_device(target, device)
    lookup = Lookup(workload, target, info, sources, template)
    info.require_room(str(workload), workload.buffer_sizes)
    opened = devices.open_device(info)
    offered: Iterable[Selection] = lookup if config is None else [_given(lookup, config)]
    selections = acceptable(lookup, offered, require, lambda: tune_command(workload, target))
    selection, executable = compiled(selections, opened)
    kernel_class = UserKernel if isinstance(workload, Custom) else Kernel
    return kernel_class(workload, selection, opened, executable)


def check_requirement(require: object) -> None:
    if require not in (None, *_ACCEPTED):
        raise unknown("requirement", require, _ACCEPTED)


def acceptable(
    lookup: Lookup, offered: Iterable[Selection], require: str | None, hint: Callable[[], str]
) -> Iterator[Selection]:
    """Those that meet the requirement and are not on record as wrong; at least one."""
    check_requirement(require)
    failure, is_any = None, False
    for selection in offered:
        workload, target = selection.template.workload, selection.template.target
        if require and selection.origin not in _ACCEPTED[require]:
            wanted = "tuned" if require == "tuned" else "tuned or reference"
            raise Error(f"{workload} has no {wanted} record for {target.model}; run: {hint()}")
        if selection.origin in ("adapted", "default") and (wrong := lookup.wrong_answer(selection)):
            cause = f"{wrong.place} records a wrong answer from {workload} ({wrong.message})"
            failure = failure or Error(f"{cause}; correct it and tune again with retune")
        else:
            is_any = True
            yield selection
    if not is_any:
        raise failure or InvalidConfig(lookup.passed_over[-1])


def compiled(selections: Iterable[Selection], device: Device) -> tuple[Selection, Executable]:
    """The first that the device can run."""
    failures: list[Error] = []
    for selection in selections:
        try:
            return _fitted(selection, device)
        except (CompileError, InvalidConfig) as error:
            failures.append(error)
    raise failures[0]


def _fitted(selection: Selection, device: Device) -> tuple[Selection, Executable]:
    """A config that was never measured here shrinks until its compiled kernel can run it."""
    template = selection.template
    # A target with a model is taken as written, so the device may yet be smaller.
    for launch in selection.program.packing + selection.program.launches:
        check_launch(launch, device.info.target)
    try:
        return selection, Executable(device, selection.program, template.target)
    except TooManyThreads as error:
        if selection.origin not in ("adapted", "default"):
            raise
        narrower = Target({**as_written(template.target), "max_num_threads": error.limit})
        template = type(template)(template.workload, narrower)
        config = (
            template.default
            if selection.origin == "default"
            else template.project(selection.config)
        )
        return _fitted(replace(selection, template=template, config=config), device)


def _given(lookup: Lookup, config: Mapping[str, Any]) -> Selection:
    if not isinstance(config, Mapping):
        raise Error(f"config takes a dict of knob values, not {config!r}")
    values = {name: list(v) if isinstance(v, tuple) else v for name, v in config.items()}
    template = min(lookup.templates.values(), key=lambda t: len(t.space.knobs.keys() ^ values))
    return Selection("given", template, template.translated(values))
