"""One run of the example, in which each call that we could take over is tried and timed."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from autotune.dispatch import Kernel
from autotune.errors import CompileError, DeviceError, Error
from autotune.torch import kernels
from autotune.torch.examples import error_of
from autotune.torch.functions import SPELLINGS, Call, Lookup
from autotune.torch.report import Replaced
from autotune.torch.sensitivity import Sites
from autotune.torch.substitution import followers

_TIMED_CALLS = 5
_LARGEST_ERROR = {torch.float32: 1e-3, torch.float16: 2e-2}
_LAYERS = (nn.modules.conv._ConvNd, nn.Linear, nn.Softmax, nn.LogSoftmax, nn.MultiheadAttention)
_BACKEND_ONLY = {
    *("matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "baddbmm", "einsum", "conv1d"),
    *("scaled_dot_product_attention", "multi_head_attention_forward"),
}
_USE_THE_BACKEND = 'only torch.compile(model, backend="autotune") has kernels for it'


class Finding(NamedTuple):
    name: str  # in the report
    trial: Replaced | None
    reason: str  # for leaving it to PyTorch


class Survey(TorchFunctionMode):
    """It hooks the model, which must be a spare one. `findings` are by module's name and site."""

    def __init__(self, model: nn.Module, lookup: Lookup, exact: Sites) -> None:
        super().__init__()
        self._exact = exact
        self.findings: dict[tuple[str, str], Finding] = {}
        self._lookup, self._names = lookup, {module: n for n, module in model.named_modules()}
        self._running: list[nn.Module] = [model]
        self._bypassed = _bypassed(model)
        self._followers = {  # as they are without our hooks
            (sequence, layer, rank): followers(layer, list(sequence)[position + 1 :], rank)
            for sequence in filter(is_sequence, self._names)
            for position, layer in enumerate(sequence)
            for rank in (2, 3, 4)
        }
        for module in self._names:
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(lambda each, _: self._running.append(each))
                module.register_forward_hook(self._finished, prepend=True, always_call=True)

    def unreached(self) -> dict[str, str]:
        """The layers that made no call that we saw, with the reason."""
        seen, left = {name for name, _ in self.findings}, {}
        for module, name in self._names.items():
            if isinstance(module, torch.jit.ScriptModule):
                left[name] = f"there is no kernel for a {type(module).__name__}"
            elif isinstance(module, _LAYERS) and name not in seen:
                is_known = isinstance(module, nn.Conv2d | nn.Linear | nn.Softmax | nn.LogSoftmax)
                absent = f"there is no kernel for a {type(module).__name__}"
                left[name] = "the example does not call it" if is_known else absent
        return left

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        module, function = self._running[-1], getattr(func, "__name__", "")
        if func in SPELLINGS and (call := Call(SPELLINGS[func], args, kwargs or {})).is_understood:
            is_plain = all(each is Tensor for each in types)
            if (key := (self._names[module], call.site())) not in self.findings and is_plain:
                self.findings[key] = self._judged(module, call, self._name(module, call.function))
        elif function in _BACKEND_ONLY:
            function = function.removeprefix("__r").strip("_")
            if (key := (self._names[module], function)) not in self.findings:
                self.findings[key] = Finding(self._name(module, function), None, _USE_THE_BACKEND)
        return func(*args, **kwargs or {})

    def _finished(self, module: nn.Module, *_: Any) -> None:
        if self._running[-1] is module:
            self._running.pop()

    def _name(self, module: nn.Module, function: str) -> str:
        name, taken = self._names[module], {each.name for each in self.findings.values()}
        name = name if isinstance(module, _LAYERS) else f"{name}.{function}".lstrip(".")
        candidates = (f"{name}_{n}" if n else name for n in range(len(taken) + 1))
        return next(each for each in candidates if each not in taken)

    def _judged(self, module: nn.Module, call: Call, name: str) -> Finding:
        if reason := self._obstacle(module) or call.refusal():
            return Finding(name, None, reason)
        place = self._running[-2], module, call.given["input"].dim()
        call.norm, call.relu = self._followers.get(place, (None, False))
        call.exact = call.site() in self._exact.get(self._names[module], ())
        expected = call.run_in_pytorch()
        try:
            result, kernel = _witnessed(partial(call.run, self._lookup._replace(require="")))
        except (CompileError, DeviceError):
            raise
        except Error as error:
            return Finding(name, None, str(error))
        if not (difference := error_of(result, expected)) <= _LARGEST_ERROR[expected.dtype]:
            return Finding(name, None, f"our result is off by {difference:.1e} on the example")
        times = _seconds(partial(call.run, self._lookup)), _seconds(call.run_in_pytorch)
        fused = ("batch norm",) * (call.norm is not None) + ("ReLU",) * call.relu
        trial = Replaced(name, fused, kernel.workload, kernel.origin, *times, difference)
        return Finding(name, trial, "")

    def _obstacle(self, module: nn.Module) -> str:
        if module in self._bypassed:
            return "PyTorch runs its whole TransformerEncoderLayer as one operator"
        if "forward" in vars(module) or isinstance(module, fx.GraphModule):
            return "its module has a forward of its own, rather than its class's"
        if any(isinstance(each, nn.MultiheadAttention) for each in module.modules()):
            return "replacing it would turn off the fast path of a MultiheadAttention"
        return ""


def is_sequence(module: Any) -> bool:
    is_plain = isinstance(module, nn.Sequential) and "forward" not in vars(module)
    return is_plain and type(module).forward is nn.Sequential.forward


def _bypassed(model: nn.Module) -> set[nn.Module]:
    """The modules that PyTorch's fast path would not call, though it does while we watch them."""
    encoders = (each for each in model.modules() if isinstance(each, nn.TransformerEncoderLayer))
    return {inner for each in encoders if each.self_attn.batch_first for inner in each.modules()}


def _witnessed(call: Callable[[], Tensor]) -> tuple[Tensor, Kernel]:
    used: list[Kernel] = []
    token = kernels.witness.set(used)
    try:
        result = call()
    finally:
        kernels.witness.reset(token)
    if not used:
        raise Error("the example gives it an empty tensor")
    return result, used[0]


def _seconds(call: Callable[[], Tensor]) -> float:
    times = []
    for _ in range(_TIMED_CALLS):
        start = time.perf_counter()
        if (result := call()).is_cuda:
            torch.cuda.synchronize(result.device)
        times.append(time.perf_counter() - start)
    return min(times)
