"""Which of a model's convolutions must be exact, found by following values through the example.

The rule is that of `graph.passes.exact`, applied to ATen operators as they run.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from autotune.torch.examples import Example
from autotune.torch.functions import site_of

Sites = dict[str, list[str]]  # by module's name
Origin = tuple[str, str] | None  # a convolution's module and site, or None for the model's input

_CONVOLUTIONS = {"convolution", "_convolution"}
_ADD_A_PRODUCT = {"addmm", "baddbmm", "addmv"}  # to their first argument
_PRODUCTS = """mm bmm mv dot _native_multi_head_attention
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"""
# A small error in an operand of these stays small. Any other operator is taken to magnify it.
_STABLE = """add sub rsub mul neg abs exp sin cos erf maximum minimum clamp clamp_min clamp_max lerp
    relu hardtanh leaky_relu _prelu_kernel gelu silu mish elu celu softplus sigmoid tanh glu
    hardsigmoid hardswish _softmax _log_softmax sum mean amax amin where masked_fill
    clone _unsafe_view cat stack roll flip repeat index _unsafe_index index_select pixel_shuffle
    pixel_unshuffle channel_shuffle constant_pad_nd reflection_pad2d replication_pad2d avg_pool2d
    max_pool2d_with_indices _adaptive_avg_pool2d adaptive_max_pool2d upsample_nearest2d
    upsample_bilinear2d upsample_bicubic2d _native_batch_norm_legit_no_training"""
_READ_NO_VALUES = "empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full"


def exact_sites(model: nn.Module, example: Example) -> Sites:
    """It hooks the model, which must be a spare one."""
    result, _ = example.run(model, flow := _Flow(model))
    tensors = (each for each in tree_leaves(result) if isinstance(each, Tensor))
    # Whole numbers come of comparisons, even those of a stable operator such as max pooling.
    flow.exact |= flow.origins_of([each for each in tensors if not each.is_floating_point()])
    sites = defaultdict(list)
    for module, site in sorted(each for each in flow.exact if each):
        sites[module].append(site)
    return sites


class _Flow(TorchDispatchMode):
    """It knows, for each storage, the convolutions and inputs that no product separates it from."""

    supports_higher_order_operators = True  # such as torch.cond, which it does not look into

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.exact: set[Origin] = set()
        self._origins: Any = WeakIdKeyDictionary()
        self._running = [""]
        # Whatever was there before the run, and is not part of the model, counts as its input.
        for module in model.modules():
            held = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
            self._origins.update({each: set() for each in _storages([held, vars(module)])})
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(lambda *_, name=name: self._running.append(name))
                module.register_forward_hook(self._finished, prepend=True, always_call=True)

    def _finished(self, *_: Any) -> None:
        self._running.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_composite(func, args):
            with self:
                return func.decompose(*args, **kwargs or {})
        result = func(*args, **kwargs or {})
        kind = func.__name__.partition(".")[0].removesuffix("_")  # whether in place or not
        origins = self.origins_of([args, kwargs])
        if kind in _CONVOLUTIONS:
            origins = {(self._running[-1], site_of("conv2d", args[1].shape[0]))}
            if None in self.origins_of(args[:2]):
                self.exact |= origins
        elif kind in _ADD_A_PRODUCT:
            origins = self.origins_of(args[0])
        elif kind in _PRODUCTS.split() or kind in _READ_NO_VALUES.split():
            origins = set()
        elif kind == "detach" or not getattr(func, "is_view", False):  # NumPy gets a detached one
            self.exact |= self.origins_of(_magnified(kind, args, kwargs, result))
        for storage in _storages(result):  # one that is written in part keeps what it had
            self._origins[storage] = self._origins.get(storage, set()) | origins
        return result

    def origins_of(self, given: Any) -> set[Origin]:
        return {origin for each in _storages(given) for origin in self._origins.get(each, {None})}


def _is_composite(func: Any, args: Any) -> bool:
    """Under `torch.inference_mode`, operators such as `conv2d` arrive before they are split up."""
    if not torch.is_inference_mode_enabled() or getattr(func, "namespace", "") != "aten":
        return False
    if any(isinstance(each, Tensor) and each.is_nested for each in tree_leaves(args)):
        return False  # these have kernels of their own
    return bool(func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def _magnified(kind: str, args: Any, kwargs: Any, result: Any) -> Any:
    """Return the arguments whose errors an operator may magnify."""
    if kind in ("_to_copy", "copy"):
        is_stable = result.is_floating_point()
    elif kind in ("native_batch_norm", "cudnn_batch_norm"):
        is_stable = not args[5]  # in training it divides by the root of the data's own variance
    elif kind == "pow":
        is_stable = not isinstance(args[1], Tensor) and args[1] in (1, 2, 3, 4)
    elif kind == "div" and not (kwargs or {}).get("rounding_mode"):
        return args[1]
    else:
        is_stable = kind in _STABLE.split()
    return () if is_stable else [args, kwargs]


def _storages(given: Any) -> list[object]:
    """Views and writes in place share a storage, and so need no rule of their own.

    A sparse or a lazy tensor has none, and stands for itself.
    """
    return [
        each
        if nn.parameter.is_lazy(each) or each.layout != torch.strided
        else each.untyped_storage()
        for each in tree_leaves(given)
        if isinstance(each, Tensor)
    ]
