"""The --model flag of `tune` and `export`."""

from autotune.cli import options
from autotune.cli.output import tell
from autotune.errors import Error
from autotune.ops.workload import Workload
from autotune.target import Target
from autotune.templates import templates_for


def layers(model: str, input_shapes: list[str] | None, target: Target) -> list[Workload]:
    """A model's workloads that the target has templates for. The others are named on stderr."""
    from autotune.models import workloads_of

    # "" is the name of a shape that was given without one.
    parts = [flag.rpartition("=") for flag in input_shapes or []]
    shapes = {name: options.numbers("input-shape", sizes) for name, _, sizes in parts}
    workloads = workloads_of(model, shapes, on_left_out=tell)
    refused: dict[Workload, Error] = {}
    for workload in workloads:
        try:
            templates_for(workload, target)
        except Error as error:
            refused[workload] = error
    if refused.keys() == set(workloads):
        raise refused[workloads[0]]
    for reason in refused.values():
        tell(f"Left out: {reason}")
    return [workload for workload in workloads if workload not in refused]
