"""`autotune check` compares a compiled model with ONNX Runtime."""

from pathlib import Path
from typing import Any

import typer

from autotune.cli import options
from autotune.cli.app import app
from autotune.cli.model import InputShapeOption
from autotune.cli.model_inputs import InputOption, ModelArgument, compile_with_inputs
from autotune.cli.output import AsJson, show, show_json
from autotune.dispatch import log_sources
from autotune.graph.checking import Difference, ModelCheck


@app.command()
def check(
    model: ModelArgument,
    files: InputOption = None,
    input_shape: InputShapeOption = None,
    target: options.TargetOption = None,
    device: options.DeviceOption = None,
    logs: options.LogsOption = None,
    only_logs: options.OnlyLogsOption = False,
    as_json: AsJson = False,
) -> None:
    """Run a whole network beside ONNX Runtime, and name the first step that differs."""
    sources = log_sources(logs, only_logs=only_logs)
    compiled, inputs = compile_with_inputs(model, files, input_shape, target, device, sources)
    judge = ModelCheck(Path(model).expanduser(), compiled._schedule, inputs)
    difference = judge.first_difference(compiled._executor)
    steps = len(compiled._schedule.steps)
    if as_json:
        verdict = {"agrees": not difference, "first_difference": difference and _json(difference)}
        show_json(verdict | {"steps": steps, "tensors": len(judge.tensors)})
    elif difference:
        step = difference.step
        show(f"Step {difference.number} of {steps} differs from ONNX Runtime.")
        show(f"nodes     {', '.join(step.nodes)}")
        show(f"workload  {str(step.workload).removeprefix('ops.')}")
        show(f"template  {step.template}, {step.origin}")
        show(f"tensor    {difference.fault}")
    else:
        show(
            f"It agrees with ONNX Runtime. Steps: {steps}; tensors compared: {len(judge.tensors)}."
        )
    if difference:
        raise typer.Exit(1)


def _json(difference: Difference) -> dict[str, Any]:
    return {
        "step": difference.number,
        "nodes": difference.step.nodes,
        "workload": difference.step.workload.to_json(),
        "template": difference.step.template,
        "tensor": difference.tensor,
        "fault": difference.fault,
    }
