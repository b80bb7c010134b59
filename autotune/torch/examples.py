"""This module runs a model on its example with no side effect, and compares two results."""

import dataclasses
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from autotune.torch.copying import copy_of


class Example(NamedTuple):
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @staticmethod
    def of(inputs: Any) -> "Example":
        if isinstance(inputs, Mapping):
            return Example((), dict(inputs))
        return Example(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})

    def run(self, model: Callable[..., Any]) -> Any:
        """Return the result, and the arguments as the model left them.

        Every run draws the same random numbers.
        """
        spare = copy_of(self)
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(gpus))
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            return model(*spare.arguments, **spare.keywords), spare


def error_of(result: Any, expected: Any) -> float:
    """Return the largest difference in any tensor, over its largest expected magnitude.

    For labels and masks it is the share of them that differ.
    """
    ours, theirs = list(_tensors(result)), list(_tensors(expected))
    if [(x.shape, x.dtype) for x in ours] != [(x.shape, x.dtype) for x in theirs]:
        return float("inf")
    return max(map(_error, ours, theirs), default=0.0)


def _error(ours: Tensor, theirs: Tensor) -> float:
    if not theirs.is_floating_point():
        return float((ours != theirs).float().mean())
    if theirs.itemsize < 4:
        ours, theirs = ours.float(), theirs.float()
    is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    difference = (ours - theirs).abs().masked_fill(is_same, 0).nan_to_num(torch.inf, torch.inf)
    return float(difference.max()) / (float(theirs.nan_to_num(0, 0, 0).abs().max()) or 1)


def _tensors(result: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(result):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            leaf = torch.from_numpy(leaf.copy())
        if isinstance(leaf, Tensor) and leaf.numel() and leaf.layout == torch.strided:
            yield torch.view_as_real(leaf.resolve_conj()) if leaf.is_complex() else leaf
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            yield from _tensors([getattr(leaf, each.name) for each in dataclasses.fields(leaf)])
