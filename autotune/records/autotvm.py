"""This module converts between AutoTVM's tasks and our workloads."""

import json
from functools import lru_cache
from typing import Any

from autotune import catalogue, ops
from autotune.errors import Error
from autotune.ops.arguments import integers
from autotune.ops.convolution import Conv2d
from autotune.ops.user.function import Function
from autotune.ops.workload import Workload
from autotune.records.record import Opaque, WholeModel

DIRECT, WINOGRAD = "conv2d_nchw.cuda", "conv2d_nchw_winograd.cuda"
DEPTHWISE = "depthwise_conv2d_nchw.cuda"

_TASKS_OF_FORMAT_1 = {
    ("topi_nn_conv2d", "direct"): DIRECT,
    ("topi_nn_conv2d", "winograd"): WINOGRAD,
    ("topi_nn_depthwise_conv2d_nchw", "direct"): DEPTHWISE,
}
_FORWARD, _TRANSPOSED = "stride padding dilation", "stride padding out_dtype output_padding"
# Each task, named up to its dot, maps to our operator and our names for the task's arguments.
# No template here has these tasks' knobs, so a lookup passes their records over, and says so.
_OTHER_TASKS = {
    "conv1d_ncw": f"conv1d data weight {_FORWARD} out_dtype",
    "conv1d_nwc": f"conv1d data weight {_FORWARD} out_dtype",
    "conv3d_ncdhw": f"conv3d data weight {_FORWARD} groups out_dtype",
    "conv3d_ndhwc": f"conv3d data weight {_FORWARD} groups out_dtype",
    "conv1d_transpose_nchw": f"conv1d_transpose data weight {_TRANSPOSED}",
    "conv2d_transpose_nchw": f"conv2d_transpose data weight {_TRANSPOSED} groups",
    "topi_nn_conv2d_transpose_nchw": f"conv2d_transpose data weight {_TRANSPOSED} groups",
    "conv3d_transpose_ncdhw": f"conv3d_transpose data weight {_TRANSPOSED}",
    "deformable_conv2d_nchw": f"deformable_conv2d data offset weight {_FORWARD} _ groups out_dtype",
    "correlation_nchw": "correlation data _ kernel_size max_displacement stride1 stride2 padding "
    "multiply",
    "conv2d_NCHWc_int8": f"conv2d data weight {_FORWARD} layout out_dtype",
    "dense_int8": "dense data weight _ out_dtype",
}
_OWN_TEMPLATES = ("llvm", "ext_dev", "mali", "bifrost", "intel_graphics")


def upgraded(document: dict[str, Any]) -> dict[str, Any]:
    """Convert a record of AutoTVM's format 0.1 to the layout of 0.2."""
    target, task, arguments, keywords, _, config = document["i"]
    key = config.get("t")
    # These targets gave the same task names to templates with other knobs.
    if (task, key) in _TASKS_OF_FORMAT_1 and not any(name in target for name in _OWN_TEMPLATES):
        task = _TASKS_OF_FORMAT_1[task, key]
        arguments = [argument for argument in arguments if argument != "NCHW"]
        if len(arguments) == 5:  # The oldest records have no dilation.
            arguments.insert(4, [1, 1])
    elif key:
        task = f"{task}.{key}"
    return {
        "input": [target, task, arguments, keywords],
        "config": {"entity": config["e"]},
        "result": document["r"],
    }


def workload_of(task: str, arguments: list[Any]) -> Workload | Opaque:
    return _workload_of(task, json.dumps(arguments))


@lru_cache(maxsize=1024)
def _workload_of(task: str, text: str) -> Workload | Opaque:
    opaque = Opaque(f"{task} {text}", f"{task}({text[1:-1]})".replace('"TENSOR", ', ""))
    try:
        if task not in (DIRECT, WINOGRAD, DEPTHWISE):
            return _other_workload(task.partition(".")[0], json.loads(text)) or opaque
        (_, data, dtype), (_, weight, _), stride, padding, dilation, out_dtype = json.loads(text)
        groups = weight[0] if task == DEPTHWISE else 1
        if task == DEPTHWISE:
            weight = [weight[0] * weight[1], 1, *weight[2:]]
        steps = {"stride": stride, "padding": padding, "dilation": dilation}
        workload = ops.conv2d(data, weight, **steps, groups=groups, dtype=dtype)
    except (Error, ValueError, TypeError, LookupError):  # We lack this task or variant.
        return opaque
    return workload if out_dtype == dtype == workload.output.dtype else opaque


def _other_workload(task: str, arguments: list[Any]) -> Workload | None:
    operator, *names = _OTHER_TASKS[task].split()
    if len(arguments) < len(names) and "groups" in names:  # Later releases of TVM added groups.
        names.remove("groups")
    given = dict(zip(names, arguments, strict=True))
    given |= {name: given[name][1] for name in given.keys() & {"data", "offset", "weight"}}
    if task.endswith("wc"):
        given["layout"] = task.partition("_")[2].upper()
    if operator == "correlation":  # Its padding comes as a number for each side.
        [given["padding"]] = set(integers("padding", given["padding"]))
    given.pop("_", None)
    out_dtype = given.pop("out_dtype", dtype := arguments[0][2])
    workload = catalogue.from_json({"operator": operator, "dtype": dtype, **given})
    return workload if workload.output.dtype == out_dtype else None


def arguments_of(workload: Workload | WholeModel, task: str) -> list[Any]:
    """Return the task's arguments as TVM lists them. Our own tasks follow its manner."""
    if isinstance(workload, WholeModel):
        return [workload.description["structure"], workload.description["numerics"]]
    if isinstance(workload, Function):
        given = [value for _, value in workload.outline.arguments]
        return [workload.name, *(["TENSOR", *e] if isinstance(e, tuple) else e for e in given)]
    tensors: list[Any] = [["TENSOR", *tensor] for tensor in workload.inputs.values()]
    if isinstance(workload, Conv2d) and task in (DIRECT, WINOGRAD, DEPTHWISE):
        if task == DEPTHWISE:
            filters, _, *taps = workload.weight
            tensors[1][1] = [workload.groups, filters // workload.groups, *taps]
        return [*tensors, workload.stride, workload.padding, workload.dilation, workload.dtype]
    listed = ("operator", "data", "weight", "inputs", "bias", "activation")
    return tensors + [value for name, value in workload.to_json().items() if name not in listed]
