"""On a CPU, autocast is taken as leave to round the factors of products to bfloat16.

Inside a schedule, a tensor of bfloat16 is one of float32. It is converted where it meets PyTorch,
so results have the dtypes that PyTorch gives them, and have been rounded fewer times.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from autotune.graph.numerics import Numerics
from autotune.torch.backend.recording import Layout, Recording, kind_of
from autotune.torch.backend.translation import is_view

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "dot", "convolution"}
_PRODUCTS |= {"_scaled_dot_product_flash_attention_for_cpu", "_native_multi_head_attention"}


def is_autocast(recording: Recording) -> bool:
    """A model whose own weights are bfloat16 is not: as float32 they would be twice as large."""
    nodes = recording.static.nodes
    weights = (n for n in nodes if n.op == "placeholder" and n in recording.constants)
    return not any(_is_bfloat16(recording, each) for each in weights) and any(
        _is_rounding(recording, each) and _is_only_multiplied(each) for each in nodes
    )


def refusal(recording: Recording, node: fx.Node, results: list[fx.Node]) -> str:
    """Return why an operator is left to PyTorch, if the rounding itself matters to it."""
    if _is_rounding(recording, node) and not _is_only_multiplied(node):
        return "it rounds to bfloat16, and not for a product"
    reads = any(_is_bfloat16(recording, each) for each in node.all_input_nodes)
    if reads and any(not x.is_floating_point for n in results for x in _dtypes(recording, n)):
        return "it makes whole numbers or booleans of bfloat16"
    return ""


def with_autocast(numerics: Numerics, recording: Recording, nodes: Iterable[fx.Node]) -> Numerics:
    rounded = (each.name for each in nodes if _is_bfloat16(recording, each))
    return replace(numerics, layers=dict.fromkeys(rounded, "bfloat16"))


def _dtypes(recording: Recording, node: fx.Node) -> list[torch.dtype]:
    layouts = tree_leaves(recording.layouts.get(node), lambda each: isinstance(each, Layout))
    return [each.dtype for each in layouts if each]


def _is_bfloat16(recording: Recording, node: fx.Node) -> bool:
    return torch.bfloat16 in _dtypes(recording, node)


def _is_rounding(recording: Recording, node: fx.Node) -> bool:
    """An operator rounds if it gives bfloat16 though it reads a wider type."""
    read = {dtype for each in node.all_input_nodes for dtype in _dtypes(recording, each)}
    is_copy = kind_of(node) in ("_to_copy", "copy")
    return is_copy and _is_bfloat16(recording, node) and bool(read - {torch.bfloat16, torch.bool})


def _is_only_multiplied(node: fx.Node) -> bool:
    """Attention's mask does not count, since rounding makes -inf of the lowest float32."""
    return all(
        _is_only_multiplied(user)
        if is_view(user) or kind_of(user) == "clone"
        else kind_of(user) in _PRODUCTS and user.kwargs.get("attn_mask") is not node
        for user in node.users
    )
