"""Several commands share these flags."""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from autotune import catalogue
from autotune.catalogue import user_file
from autotune.cli.output import tell
from autotune.errors import Error
from autotune.ops.functions import ACTIVATIONS
from autotune.ops.workload import Workload

TargetOption = Annotated[
    str | None,
    typer.Option(
        "--target", help='cuda, opencl, llvm, "cuda -arch=sm_90"...; else the best device.'
    ),
]
DeviceOption = Annotated[str | None, typer.Option("--device", help="One of several: cuda:1.")]
LogsOption = Annotated[
    list[Path] | None, typer.Option("--logs", help="A log or a folder of logs to read; repeatable.")
]
OnlyLogsOption = Annotated[
    bool, typer.Option("--only-logs", help="Read no log but those of --logs.")
]
CustomOption = Annotated[
    str | None, typer.Option("--custom", help="Your own workload: FILE.py:NAME, or a T1 file.")
]
SchedulerOption = Annotated[
    str | None, typer.Option("--scheduler", help="Use the devices of this Dask cluster.")
]
HostOption = Annotated[str, typer.Option("--host", help="The address to listen on.")]
TemplateOption = Annotated[str | None, typer.Option("--template", help="Use only this template.")]

PRECISION_HELP = (
    "bfloat16, bf16x3, float16 or tf32 lets products round their factors, where the device gains "
    "from that; exact keeps Winograd out of convolutions."
)

_NUMBERS = {
    "data": "The input's shape, as in 1,64,56,56.",
    "weight": "The weight's shape, as in 64,64,3,3.",
    "stride": "n, or one for each axis, as in h,w.",
    "padding": "n, or h,w, or top,left,bottom,right; alike in 1 and 3 dimensions.",
    "output-padding": "What a transposed convolution adds at its far edges.",
    "dilation": "n, or one for each axis.",
    "groups": "Channel groups; the number of channels for a depthwise layer.",
    "axis": "The axis of a softmax, or the axes to reduce.",
    "offset": "The shape of a deformable convolution's offsets.",
    "kernel-size": "The side of a correlation's window.",
    "max-displacement": "How far it shifts the second image.",
    "stride1": "The step between its windows.",
    "stride2": "The step between its shifts.",
    "query": "Attention's (B, heads, length, size).",
    "key": "Its keys, which may have fewer heads.",
    "value": "Its values.",
    "mask-shape": "The shape of what is added to its scores.",
}
_WORDS = {
    "layout": "NCHW or NHWC; alike NCW or NWC, and NCDHW or NDHWC.",
    "op": "sum, mean, prod, max, min, argmax or argmin.",
    "activation": f"{', '.join(ACTIVATIONS)}.",
    "dtype": "float32, float16, bfloat16 (products), int8 (conv2d, dense) or int32 (reduce).",
    "scale": "What attention multiplies its scores by; else 1/sqrt(size).",
    "precision": PRECISION_HELP,
}
_SWITCHES = {
    "bias": "Add a bias.",
    "keepdims": "Keep reduced axes, with size 1.",
    "log-softmax": "Take the logarithm of the softmax.",
    "mask": "Scale a deformable convolution's taps by a mask.",
    "no-multiply": "Correlate by absolute differences.",
    "causal": "Let a query see only the keys up to its own place.",
}


def workload_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the operator's name and flags, which it receives as `workload`.

    If the command has such a flag of its own, it gets that only when no operator is named.
    """
    _, *own = inspect.signature(command).parameters.values()
    operator = typer.Argument(metavar="OP", help=f"One of {', '.join(catalogue.OPERATORS)}.")
    added = [parameter("operator", Annotated[str | None, operator])]
    for flag, text in (_NUMBERS | _WORDS | _SWITCHES).items():
        option = typer.Option(f"--{flag}", help=text, rich_help_panel="Workload")
        annotation = Annotated[bool | None if flag in _SWITCHES else str | None, option]  # type: ignore[valid-type]
        added.append(parameter(flag.replace("-", "_"), annotation))

    @functools.wraps(command)
    def wrapper(**flags: Any) -> None:
        given = {each.name: value for each in added if (value := flags.pop(each.name)) is not None}
        for name in shared:
            flags[name] = None if "operator" in given else given.pop(name, None)
        command(_workload(given) if given else None, **flags)

    shared = {each.name for each in added} & {each.name for each in own}
    return with_parameters(wrapper, [*added, *(each for each in own if each.name not in shared)])


def with_parameters(
    wrapper: Callable[..., None], parameters: list[inspect.Parameter]
) -> Callable[..., None]:
    """Typer makes a command's flags of its signature."""
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper


def required(workload: Workload | None, custom: str | None = None) -> Workload:
    if custom is not None:
        if workload is not None:
            raise Error("name either an operator or --custom")
        return user_file.load_one(custom)
    if workload is None:
        raise Error(f"name an operator: {', '.join(catalogue.OPERATORS)}; or --custom")
    return workload


def parameter(name: str, annotation: Any) -> inspect.Parameter:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Parameter(name, kind, default=None, annotation=annotation)


def _workload(given: dict[str, Any]) -> Workload:
    if "operator" not in given:
        raise Error(f"--{min(given)} needs an operator: {', '.join(catalogue.OPERATORS)}")
    operator = catalogue.operator(given["operator"])
    for flag in _NUMBERS:
        if (name := flag.replace("-", "_")) in given:
            given[name] = numbers(flag, given[name])
    if "log_softmax" in given:  # --log already names the file that `tune` writes.
        given["log"] = given.pop("log_softmax")
    if given.pop("no_multiply", False):
        given["multiply"] = False
    if "mask_shape" in given:
        given["mask"] = given.pop("mask_shape")
    with suppress(KeyError, ValueError):  # The operator reports a scale that is no number.
        given["scale"] = float(given["scale"])
    if given.keys() & {"data", "offset", "weight", "query", "key", "value"}:
        return catalogue.from_json(given)
    example = dict(operator.example)
    if given.get("layout", "").endswith("C") and given["operator"].startswith("conv"):
        (n, c, *image), (f, _, *taps) = example["data"], example["weight"]
        example["data"] = (n, *image, c)
        if not given["operator"].endswith("transpose"):
            example["weight"] = (*taps, c, f)
    workload = catalogue.from_json(example | given)
    tell(f"No shape given: using {operator.example_name}, {workload}")
    return workload


def numbers(flag: str, text: str) -> list[int]:
    """Parse whole numbers as people type a shape: 1,64,56,56 or 1x64x56x56 or (1, 64, 56, 56)."""
    try:
        return [int(part) for part in text.strip("()[], ").replace("x", ",").split(",")]
    except ValueError:
        raise Error(f"--{flag} takes whole numbers with commas between, not {text!r}") from None
