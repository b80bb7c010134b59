"""A matmul and an attention kernel in Triton, tuned by Triton's own tuner and by ours.

`gpu_acceptance.py --suite triton` runs them. Triton's tuner times a short list, as its users write
one, and ours searches every combination of the knobs. With TRITON_INTERPRET=1 the sizes are tiny.
"""

import math
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
import triton.testing

import autotune.triton
from autotune import Error
from autotune.triton.device import by_the_clock

TOLERANCE = 1e-2  # This is a share of the largest magnitude.


def matmul(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, G: tl.constexpr):
    # Programs walk down G rows of tiles before they move right, so that they reuse B in L2.
    tile, across = tl.program_id(0), tl.cdiv(N, BN)
    top = tile // (G * across) * G
    height = tl.minimum(G, tl.cdiv(M, BM) - top)
    within = tile % (G * across)
    rows = (top + within % height) * BM + tl.arange(0, BM)[:, None]
    columns = within // height * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        left = tl.load(a + rows * K + k[None, :], (rows < M) & (k[None, :] < K), 0)
        right = tl.load(b + k[:, None] * N + columns, (k[:, None] < K) & (columns < N), 0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * N + columns, total, (rows < M) & (columns < N))


def attention(q, k, v, out, scale, L, D: tl.constexpr, BQ: tl.constexpr, BK: tl.constexpr):
    # The softmax is online: each row keeps its largest score so far, and rescales when it grows.
    head = tl.program_id(1) * L * D + tl.arange(0, D)[None, :]
    rows = tl.program_id(0) * BQ + tl.arange(0, BQ)[:, None]
    queries = tl.load(q + head + rows * D, rows < L, 0)
    scale = tl.cast(scale, tl.float32)  # Inductor passes a Python float as a float64.
    largest = tl.full((BQ,), float("-inf"), tl.float32)
    weight, total = tl.zeros((BQ,), tl.float32), tl.zeros((BQ, D), tl.float32)
    for start in range(0, L, BK):
        at = start + tl.arange(0, BK)
        keys = tl.load(k + head + at[:, None] * D, at[:, None] < L, 0)
        values = tl.load(v + head + at[:, None] * D, at[:, None] < L, 0)
        scores = tl.where(at[None, :] < L, tl.dot(queries, tl.trans(keys)) * scale, float("-inf"))
        grown = tl.maximum(largest, tl.max(scores, 1))
        shrink, shares = tl.exp2(largest - grown), tl.exp2(scores - grown[:, None])
        weight = weight * shrink + tl.sum(shares, 1)
        total = tl.dot(shares.to(values.dtype), values, total * shrink[:, None])
        largest = grown
    tl.store(out + head + rows * D, total / weight[:, None], rows < L)


def launch_matmul(kernel, a, b):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    kernel[lambda c: (triton.cdiv(m, c["BM"]) * triton.cdiv(n, c["BN"]),)](a, b, c, m, n, k)
    return c


def launch_attention(kernel, q, k, v):
    (heads, length, size), out = q.shape, torch.empty_like(q)
    scale = math.log2(math.e) / math.sqrt(size)
    kernel[lambda c: (triton.cdiv(length, c["BQ"]), heads)](q, k, v, out, scale, length, size)
    return out


class Case(NamedTuple):
    function: Callable
    launch: Callable
    reference: Callable
    key: list[str]
    knobs: dict[str, list[int]]
    short_list: list[tuple[int, ...]]  # Each has a value for every knob, in their order.
    shapes: list[tuple[int, ...]]
    tiny_shapes: list[tuple[int, ...]]

    @property
    def configs(self):
        listed = (dict(zip(self.knobs, values, strict=True)) for values in self.short_list)
        return [triton.Config(c, c.pop("num_warps"), c.pop("num_stages")) for c in listed]


OPTIONS = {"num_warps": [4, 8], "num_stages": [3, 2, 4, 5]}
CASES = {
    "matmul": Case(
        matmul,
        launch_matmul,
        torch.matmul,
        ["M", "N", "K"],
        {"BM": [128, 64, 256], "BN": [128, 64, 256], "BK": [64, 32, 128], "G": [8, 1, 16]}
        | OPTIONS,
        [
            (128, 128, 64, 8, 4, 3),
            (128, 256, 64, 8, 8, 3),
            (256, 128, 64, 8, 8, 4),
            (128, 128, 32, 8, 4, 4),
            (64, 256, 32, 8, 4, 4),
            (64, 128, 64, 8, 4, 5),
        ],
        [(4096, 4096), (4096, 4096)],
        [(200, 70), (70, 150)],
    ),
    "attention": Case(
        attention,
        launch_attention,
        lambda *qkv: torch.nn.functional.scaled_dot_product_attention(*(x[None] for x in qkv))[0],
        ["L", "D"],
        {"BQ": [128, 32, 64, 256], "BK": [64, 32, 128, 256]} | OPTIONS,
        [(128, 64, 4, 3), (128, 64, 8, 3), (128, 128, 8, 2), (64, 64, 4, 3), (64, 128, 4, 4)],
        [(64, 2048, 64)] * 3,
        [(2, 150, 16)] * 3,
    ),
}


def compare(name, log, trials):
    """Return, for each contender, its first call's seconds, its trials and its later seconds."""
    case, is_interpreted = CASES[name], triton.knobs.runtime.interpret
    device, shapes = ("cpu", case.tiny_shapes) if is_interpreted else ("cuda", case.shapes)
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=device).half() for shape in shapes]
    expected = case.reference(*(each.float() for each in inputs))
    do_bench = by_the_clock if is_interpreted else triton.testing.do_bench

    def ours():
        return autotune.triton.autotune(key=case.key, knobs=case.knobs, trials=trials, log=log)

    def measured(label, function, kernel=None):
        started = time.monotonic()
        error = float((function(*inputs) - expected).abs().max() / expected.abs().max())
        first = time.monotonic() - started
        if not error <= TOLERANCE:
            raise Error(f"with {label}, the error is {error:.2g} of the largest magnitude")
        milliseconds = do_bench(lambda: function(*inputs), quantiles=(0.5, 0.2, 0.8))[0]
        return label, (first, len(getattr(kernel, "configs_timings", ())), milliseconds / 1000)

    def tuned(label, decorate, wrap=lambda function: function):
        kernel = decorate(triton.jit(case.function))
        # Each contender compiles from nothing.
        with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
            triton.knobs.cache.dir = folder
            return measured(label, wrap(lambda *given: case.launch(kernel, *given)), kernel)

    rows = [
        measured("PyTorch", case.reference),
        tuned("triton.autotune", triton.autotune(case.configs, case.key, do_bench=do_bench)),
        tuned("autotune", ours()),
        tuned("autotune, from its log", ours()),
    ]
    if not is_interpreted:
        rows.append(tuned("autotune, under torch.compile", ours(), torch.compile))
    return dict(rows)
