"""Log lines made for tests. Their times are made up, and never leave a test's folder."""

import math
from dataclasses import replace

from autotune import Target, devices, ops
from autotune.records import ErrorNumber, Record, line
from autotune.templates import templates_for

CONV = ops.conv2d((1, 16, 12, 12), (16, 16, 3, 3), padding=1)
V100 = "cuda -model=v100 -arch=sm_70 -compute_units=80"


def configs(workload=CONV, target=V100, name=None):
    """A template, and some valid configs of it that are not its default."""
    template = templates_for(workload, Target(target), name)[0]
    return template, list(filter(template.is_valid, template.space.neighbours(template.default)))


def log_line(seconds, config=0, workload=CONV, target=V100, name=None, runtime=None, **fields):
    template, valid = configs(workload, target, name)
    config = valid[config] if isinstance(config, int) else config
    info = devices.require_device("opencl")[1]
    fields = {"timestamp": 1.0, "digest": template.program(config).digest} | fields
    error = ErrorNumber.RUNTIME if seconds == math.inf else ErrorNumber.NONE
    record = Record(workload, template.target, template.name, config, seconds, error)
    info = replace(info, runtime=runtime or info.runtime)
    return line.encode(replace(record, **fields), template.space, info, 0.5)


def write_log(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{each}\n" for each in lines))
    return path


def favouring(path, proto, *names, target, device=None, **knobs):
    """A log in which these templates have won each layer of a model that they can compute."""
    from tests.graph import networks

    target, info = devices.require_device(target, device)
    calls = networks.compiler(proto, target).network({}).calls
    lines = [
        log_line(1e-6, each.default | knobs, workload, target, each.name, info.runtime)
        for workload in (call.workload.canonical() for call in calls)
        for each in templates_for(workload, target)
        if each.name in names
    ]
    return write_log(path, *lines)
