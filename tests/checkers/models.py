"""Two small symbolic models, and the calls that each must get right on a GPU's kernels."""

from unittest.mock import patch

import numpy as np

import autotune
from autotune.graph.compiler import Compiler
from autotune.measure.mismatch import disagreement
from tests.graph import networks

_SPLIT = {"split": np.array([0, 0, 2, 4]), "join": np.array([0, 0, 8])}


def _attention(keys, values, penalty):
    return f"""turned = Transpose <perm = [0, 1, 3, 2]> ({keys})  scores = MatMul(heads, turned)
    masked = Add(scores, {penalty})  shares = Softmax(masked)  mixed = MatMul(shares, {values})
    rows = Transpose <perm = [0, 2, 1, 3]> (mixed)  joined = Reshape(rows, join)"""


_HEADS = """x = Gather(table, ids)  normed = LayerNormalization(x, gain)  q = MatMul(normed, wq)
    pieces = Reshape(q, split)  heads = Transpose <perm = [0, 2, 1, 3]> (pieces)"""
_WEIGHTS = {"table": (11, 8), "gain": (8,), "wq": (8, 8), "axes": np.array([1, 2]), **_SPLIT}


def encoder():
    graph = f"""(int64[b, n] ids, float[b, n] bias) => (float[b, n, 8] y, float[b, 8] pooled) {{
        {_HEADS}  penalty = Unsqueeze(bias, axes)  {_attention("heads", "heads", "penalty")}
        y = Add(joined, x)  pooled = ReduceMean <keepdims = 0> (y, one)
    }}"""
    return networks.model(graph, one=np.array([1]), **_WEIGHTS)


def decoder():
    graph = f"""(int64[b, n] ids, float[b, 2, p, 4] past, float[b, total] bias)
        => (float[b, n, 8] y, float[b, 2, all, 4] present) {{
        {_HEADS}  present = Concat <axis = 2> (past, heads)  penalty = Unsqueeze(bias, axes)
        {_attention("present", "present", "penalty")}
        y = Add(joined, x)
    }}"""
    return networks.model(graph, **_WEIGHTS)


def inputs_at(proto, b, n, p=0):
    shapes = {"ids": ((b, n), "int64"), "past": ((b, 2, p, 4), "float32")}
    shapes["bias"] = (b, p + n), "float32"
    return networks.inputs_for({each.name: shapes[each.name] for each in proto.graph.input}, n)


def expected(proto, inputs):
    """ONNX Runtime refuses to reshape what is empty, but then there is only a shape to expect."""
    (b, n), past = inputs["ids"].shape, inputs.get("past")
    if b and n:
        return networks.expected(proto, inputs)
    y = np.empty((b, n, 8), np.float32)
    if past is None:
        return {"y": y, "pooled": np.empty((b, 8), np.float32)}
    return {"y": y, "present": past if b else np.empty((0, 2, past.shape[2] + n, 4), np.float32)}


# Each is a batch, a length and a past. The arena grows, and is then larger than is needed.
SIZES = {
    encoder: [(1, 1), (0, 3), (2, 5), (1, 13), (1, 2)],
    decoder: [(1, 3, 0), (1, 1, 3), (0, 1, 2), (2, 0, 2), (2, 0, 0), (3, 2, 5), (1, 1, 1)],
}


def check(make, target, device=None, more=()):
    """Call with host arrays, device arrays and `out=` in turn, and never compile again."""
    proto = make()
    with patch.object(Compiler, "resized", side_effect=AssertionError("it compiled again")):
        model = autotune.compile(proto, target, device=device)
    to_device = model.device.to_device
    for sizes in [*SIZES[make], *more]:
        inputs = inputs_at(proto, *sizes)
        wanted = expected(proto, inputs)
        there = {name: to_device(array) for name, array in inputs.items()}
        out = [to_device(np.full_like(array, np.nan)) for array in wanted.values()]
        model(**there, out=out)
        for found in model(**inputs), [x.get() for x in model(**there)], [x.get() for x in out]:
            if fault := disagreement(wanted, found):
                raise autotune.Error(f"the {make.__name__} at {sizes}: {fault}")
