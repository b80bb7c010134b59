"""Small kernels for Triton's interpreter, and a clock whose times a test chooses."""

import math

import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

import autotune.triton


def add_one(x, out, n, BLOCK: tl.constexpr, BUG: tl.constexpr = 0):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if BUG >= 0:  # A negative bug skips the work.
        tl.store(out + at, tl.load(x + at, at < n) + 1 + BUG, at < n)


def listed(*blocks, **options):
    """Each block is a size, or a size and a bug."""
    pairs = (each if isinstance(each, tuple) else (each, 0) for each in blocks)
    return [triton.Config({"BLOCK": size, "BUG": bug}, **options) for size, bug in pairs]


def near_128(config):
    """Return milliseconds. A bug makes a config the fastest."""
    return 0.1 if config.get("BUG") else 1 + abs(math.log2(config["BLOCK"] / 128))


class Rig(triton.KernelInterface):
    """This stands between the tuner and a kernel. A new one knows nothing, like a new process."""

    def __init__(self, configs=None, function=add_one, cost=near_128, **options):
        self.fn = InterpretedFunction(function)
        self.arg_names, self.cost = self.fn.arg_names, cost
        self.runs, self.timed = [], []
        options = {"key": ["n"], "do_bench": self.do_bench} | options
        self.kernel = autotune.triton.autotune(configs, **options)(self)

    def run(self, *args, **kwargs):
        if not kwargs["warmup"]:
            self.runs.append(kwargs)
        return self.fn.run(*args, **kwargs)

    def do_bench(self, call, quantiles):
        call()
        self.timed.append(self.runs[-1])
        return [self.cost(self.runs[-1])] * 3

    def launch(self, *args, n):
        self.kernel[lambda config: (-(-n // config["BLOCK"]),)](*args, n)
        return self.kernel.best_config.kwargs["BLOCK"]

    def __call__(self, n=64, dtype=torch.float32):
        """Launch `add_one`, require the right result, and return the block that ran."""
        x = torch.arange(n, dtype=dtype) % 8
        block = self.launch(x, out := torch.zeros_like(x), n=n)
        assert torch.equal(out, x + 1)
        return block

    @property
    def blocks(self):
        return sorted(each["BLOCK"] for each in self.timed)
