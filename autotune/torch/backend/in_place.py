"""This module finds the weights that kernels had better read where PyTorch has them.

A GEMV's time goes on reading its weight once, and gains nothing from packing. Checking a copy for
changes would double that time, so such a weight is an input of the schedule like any other.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from autotune.dispatch import Selection
from autotune.graph.linking import Linker
from autotune.graph.network import Call, Network
from autotune.graph.nodes.products import is_streamed
from autotune.ops.matmul import Matmul
from autotune.ops.products import Dense
from autotune.ops.workload import Workload
from autotune.templates.cpu.gemv import DenseGemv
from autotune.torch.backend.options import Options
from autotune.torch.backend.recording import kind_of


def is_read_in_place(weight: fx.Node, options: Options) -> bool:
    """Return whether only GEMVs on llvm, and lookups, read the weight."""
    traced: Any = weight.meta.get("val")
    is_matrix = isinstance(traced, Tensor) and traced.dim() == 2 and traced.layout == torch.strided
    if not is_matrix or traced.dtype != torch.float32 or traced.device.type != "cpu":
        return False
    users = [each for each in weight.users if kind_of(each) != "embedding"]
    transposed = [each for each in users if kind_of(each) == "t"]
    rows = [_rows(each, weight) for each in users if each not in transposed]
    rows += [_rows(user, each) for each in transposed for user in each.users]
    if not rows or not all(n and is_streamed(n, traced.numel()) for n in rows):
        return False
    return traced.is_contiguous() and options.device_for(traced.device)[0].kind.name == "llvm"


@dataclass
class InPlaceLinker(Linker):
    """A record's time leaves out packing, which an input would need at each call."""

    unpacked: Collection[Workload] = ()

    def selections(
        self,
        workload: Workload,
        hint: Callable[[], str],
        template: str | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> Iterator[Selection]:
        is_gemv = isinstance(workload, Dense) and workload in self.unpacked
        is_gemv = is_gemv and not self.require
        return super().selections(workload, hint, DenseGemv.name if is_gemv else template, config)


def gemvs_of_inputs(network: Network) -> list[Call]:
    """Return the calls that stream a weight which is no constant."""
    return [
        call
        for call in network.calls
        if isinstance(gemv := call.workload, Dense | Matmul)
        and call.arguments[1] not in network.weights
        and gemv.inputs["weight"].dtype == "float32"
        and is_streamed(gemv.data[0], math.prod(gemv.weight))
    ]


def _rows(node: fx.Node, right: fx.Node) -> int:
    """Return M, if the node is a product with this on its right and M is fixed, and else 0."""
    if kind_of(node) not in ("mm", "addmm") or node.args[-1] is not right:
        return 0
    rows = node.meta["val"].shape[0]
    return rows if type(rows) is int else 0
