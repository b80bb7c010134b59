"""This module decides which operators are left to PyTorch, and says why."""

import math
import operator
from typing import Any

import torch
from torch import fx

from autotune.errors import Error
from autotune.extent import NeedsSize, Unequal, is_symbolic
from autotune.graph.lowering import lower
from autotune.torch.backend import autocast
from autotune.torch.backend.aten import TRANSLATIONS
from autotune.torch.backend.options import Options
from autotune.torch.backend.recording import Layout, Recording, is_pure, kind_of, name_of
from autotune.torch.backend.symbolic import SymbolicRecording
from autotune.torch.backend.translation import Translation, is_view
from autotune.torch.backend.writer import numpy_dtype

_DTYPES = {"cpu": (torch.float32,), "cuda": (torch.float32, torch.float16)}
_OF_MASKS = (torch.int64, torch.bool)
_DYNAMIC = "its sizes or arguments depend on a tensor's values"


def refusals(recording: Recording, options: Options) -> dict[fx.Node, str]:
    """Raise `NeedsSize` for an operator that has a kernel only at fixed sizes."""
    known = {*recording.constants, *recording.extents, *recording.numbers}
    left: dict[fx.Node, str] = {}
    verdicts: dict[str, str] = {}  # A network repeats its layers, so each is judged once.
    takes_bfloat16 = options.numerics.precision != "exact" and autocast.is_autocast(recording)

    def described(node: fx.Node) -> object:
        return recording.layouts.get(node), recording.extents.get(node), node in recording.constants

    for node in recording.static.nodes:
        if node.op != "call_function" or node in known:
            continue
        if node.target is operator.getitem:
            reason = left.get(
                node.all_input_nodes[0], "" if node in recording.layouts else _DYNAMIC
            )
        else:
            given = fx.map_arg((node.args, node.kwargs), described)  # type: ignore[arg-type]
            key = f"{node.target} {given} {[described(each) for each in _results(node)]}"
            key += str([each.args[1:] for each in _results(node) if each is not node])
            if key not in verdicts:
                verdicts[key] = _verdict(recording, node, options, takes_bfloat16)
            reason = verdicts[key] or autocast.refusal(recording, node, _results(node))
        if reason:
            left[node] = reason
    return left


def _results(node: fx.Node) -> list[fx.Node]:
    """Return the node itself or, if it has several results, the nodes that take one out."""
    return [each for each in node.users if each.target is operator.getitem] or [node]


def _verdict(recording: Recording, node: fx.Node, options: Options, takes_bfloat16: bool) -> str:
    try:
        return _refusal(recording, node, options, takes_bfloat16)
    except NeedsSize as error:
        assert isinstance(recording, SymbolicRecording)
        if (twin := recording.twins[node]) in recording.fixed.constants:
            return str(error)  # It follows from the sizes alone, and is not worth a compile.
        if reason := _refusal(recording.fixed, twin, options, takes_bfloat16):
            return reason
        if isinstance(error, Unequal) and error.solution:
            raise
        raise NeedsSize(f"{name_of(node)}: {error}") from None


def _refusal(recording: Recording, node: fx.Node, options: Options, takes_bfloat16: bool) -> str:
    """Try to lower the node alone. Return the reason if that fails, and else an empty string."""
    if kind_of(node) not in TRANSLATIONS:
        return "there is no kernel for it"
    if node not in recording.layouts:
        return _DYNAMIC
    if not is_pure(node):
        return "it draws random numbers"
    results: list[Any] = [recording.layouts.get(each) for each in _results(node)]
    if recording.numbers.intersection(node.all_input_nodes):
        return "no kernel computes one of its arguments from the sizes"
    tensors = [each for each in node.all_input_nodes if each not in recording.extents]
    layouts = results + [recording.layouts[each] for each in tensors]
    if not all(isinstance(each, Layout) for each in layouts):
        return "it has a tensor that is not a plain array"
    if reason := _unfit(layouts, takes_bfloat16):
        return reason
    if not all(math.prod(each.shape) for each in results):
        return "its result is empty"
    if not is_view(node) and not all(each.is_dense for each in results):
        return "its result has gaps"
    target, _ = options.device_for(results[0].device)
    try:
        translation = Translation(recording, [node, *_results(node)], set(), is_trial=True)
        network = lower(translation.finish(_results(node)), target)
    except NeedsSize:
        raise
    except Error as error:
        return str(error).replace("these nodes cannot be compiled: 1 ", "no kernel takes its ")
    wanted = [
        (tuple(each.shape[axis] for axis in each.order), numpy_dtype(each.dtype).name)
        for each in results
    ]
    is_alike = wanted == [(view.shape, view.dtype) for view in network.outputs.values()]
    if not is_alike and is_symbolic(wanted):
        raise NeedsSize("PyTorch writes its shape in another way than ONNX does")
    return "" if is_alike else "PyTorch gives it another shape or type than ONNX does"


def _unfit(layouts: list[Layout], takes_bfloat16: bool) -> str:
    device = layouts[0].device
    if any(each.device != device for each in layouts):
        return "its tensors are on several devices"
    if device.type not in _DTYPES:
        return f"there are no kernels for tensors on {device.type}"
    of_autocast = [torch.bfloat16] if takes_bfloat16 and device.type == "cpu" else []
    for each in layouts:
        if each.dtype not in (*_DTYPES[device.type], *_OF_MASKS, *of_autocast):
            name = str(each.dtype).removeprefix("torch.")
            return f"there are no kernels for {name} on {device.type}"
    return ""
