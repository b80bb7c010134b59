"""Small ONNX models, written in ONNX's text syntax, and what ONNX Runtime makes of them."""

from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import onnx
from onnx import numpy_helper, parser

from autotune import Target
from autotune.graph.compiler import Compiler
from autotune.graph.linking import Linker
from autotune.graph.numerics import Numerics
from autotune.graph.source import Source
from autotune.measure.mismatch import disagreement
from tests.support import require

ANY_CPU, ANY_GPU = "llvm -model=any", "cuda -model=any -arch=sm_90"


def model(graph, opset=20, **weights):
    """A weight given as a tuple is random, of that shape. Each node is named as its result."""
    proto = parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> net {graph}')
    random = np.random.default_rng(0)
    for name, given in weights.items():
        if isinstance(given, tuple):
            scale = np.prod(given[1:]) ** -0.5
            given = (random.standard_normal(given) * scale).astype(np.float32)
            given = abs(given) + 0.5 if "variance" in name else given
        proto.graph.initializer.append(numpy_helper.from_array(np.asarray(given), name))
    for node in proto.graph.node:
        node.name = node.output[0]
    return proto


def saved(proto, path, **options):
    path.parent.mkdir(exist_ok=True)
    onnx.save(proto, path, **options)
    return path


def compiler(proto, target=ANY_CPU, **numerics):
    return Compiler(Source(proto), Linker(Target(target), None, []), Numerics(**numerics))


def lowered(proto, target=ANY_CPU, **forced):
    """Its calls, once their NumPy references are seen to give what ONNX Runtime gives."""
    network = replace(compiler(proto, target), forced=forced).network({})
    inputs = inputs_for({name: view.tensor for name, view in network.inputs.items()})
    held = network.weights | {network.inputs[name].buffer: x for name, x in inputs.items()}
    for call in network.calls:
        given = zip(call.arguments, call.workload.inputs.values(), strict=True)
        arrays = (held[name].ravel()[: each.size].reshape(each.shape) for name, each in given)
        held[call.output] = call.workload.reference(*arrays).astype(call.workload.output.dtype)
    outputs = [view.read(held[view.buffer]) for view in network.outputs.values()]
    assert disagreement(expected(proto, inputs), outputs) is None
    return network.calls


def inputs_for(tensors, seed=0):
    random = np.random.default_rng(seed)
    return {
        name: random.standard_normal(shape, np.float32).astype(dtype)
        if dtype.startswith("float")
        else (np.arange(np.prod(shape)) < 5 if "mask" in name else random.integers(11, size=shape))
        .reshape(shape)
        .astype(dtype)
        for name, (shape, dtype) in tensors.items()
    }


def expected(proto, inputs):
    require(find_spec("onnxruntime"), "onnxruntime")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    names = [each.name for each in proto.graph.output]
    return dict(zip(names, session.run(names, inputs), strict=True))


def assert_agrees(compiled, proto, inputs=None):
    inputs = inputs or inputs_for(compiled.inputs)
    assert disagreement(expected(proto, inputs), compiled(**inputs)) is None


def convolution_and_product():
    graph = """(float[2, 3, 4, 4] x) => (float[2, 5] y) {
        e = Sigmoid(x)
        c = Conv(e, filters, bias)
        r = Relu(c)
        f = Flatten(r)
        g = Gemm<transB = 1>(f, weight, shift)
        y = Softmax(g)
    }"""
    return model(graph, filters=(6, 3, 3, 3), bias=(6,), weight=(5, 24), shift=(5,))


def layers(rows="2"):
    """Two products, which compile quickly."""
    graph = f"""(float[{rows}, 32] x) => (float[{rows}, 8] y) {{
        product = Gemm <transB = 1> (x, w, b)
        hidden = Relu(product)
        y = Gemm <transB = 1> (hidden, v)
    }}"""
    return model(graph, w=(48, 32), b=(48,), v=(8, 48))


def padded_layers():
    """The layers on any number of rows. Their padding needs a table, and so a compile for each."""
    graph = """(float[rows, 32] x) => (float[more, 8] y) {
        pads = Constant <value_ints = [1, 0, 0, 0]> ()
        padded = Pad <mode = "wrap"> (x, pads)
        hidden = Gemm <transB = 1> (padded, w, b)
        y = Gemm <transB = 1> (hidden, v)
    }"""
    return model(graph, w=(48, 32), b=(48,), v=(8, 48))


def resnet():
    graph = """(float[1, 3, 12, 12] image) => (float[1, 5] logits) {
        stem = Conv <pads = [3, 3, 3, 3], strides = [2, 2]> (image, w0)
        normed = BatchNormalization(stem, scale, shift, mean, variance)
        active = Relu(normed)
        pooled = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]> (active)
        first = Conv <pads = [1, 1, 1, 1]> (pooled, w1, b1)
        between = Relu(first)
        second = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (between, w2, b2)
        shortcut = Conv <strides = [2, 2]> (pooled, w3)
        sum = Add(second, shortcut)
        block = Relu(sum)
        means = GlobalAveragePool(block)
        flat = Flatten(means)
        logits = Gemm <transB = 1> (flat, w4, b4)
    }"""
    statistics = dict.fromkeys(["scale", "shift", "mean", "variance", "b1"], (4,))
    weights = {"w0": (4, 3, 7, 7), "w1": (4, 4, 3, 3), "w2": (8, 4, 3, 3), "w3": (8, 4, 1, 1)}
    return model(graph, **statistics, **weights, b2=(8,), w4=(5, 8), b4=(5,))


def mobilenet():
    graph = """(float[1, 4, 6, 6] image) => (float[1, 4] means)
    <float low = {0}, float high = {6}> {
        wide = Conv(image, w0, b0)
        wide6 = Clip(wide, low, high)
        mixed = Conv <pads = [1, 1, 1, 1], group = 12> (wide6, w1, b1)
        mixed6 = Clip(mixed, low, high)
        narrow = Conv(mixed6, w2, b2)
        sum = Add(image, narrow)
        means = ReduceMean <keepdims = 0> (sum, axes)
    }"""
    weights = {"w0": (12, 4, 1, 1), "w1": (12, 1, 3, 3), "w2": (4, 12, 1, 1)}
    return model(graph, **weights, b0=(12,), b1=(12,), b2=(4,), axes=[-1, -2])


_ATTENTION = """
    q = MatMul(normed, wq)
    k = MatMul(normed, wk)
    v = MatMul(normed, wv)
    q4 = Reshape(q, heads)
    k4 = Reshape(k, heads)
    v4 = Reshape(v, heads)
    queries = Transpose <perm = [0, 2, 1, 3]> (q4)
    keys = Transpose <perm = [0, 2, 3, 1]> (k4)
    values = Transpose <perm = [0, 2, 1, 3]> (v4)
    products = MatMul(queries, keys)
    scores = Div(products, two)
    masked = Add(scores, penalty)
    shares = Softmax <axis = -1> (masked)
    attended = MatMul(shares, values)
    tokens = Transpose <perm = [0, 2, 1, 3]> (attended)
    width = Shape(normed)
    joined = Reshape(tokens, width)
"""
_ATTENTION_WEIGHTS = {
    **dict.fromkeys(["wq", "wk", "wv", "wo"], (8, 8)),
    **{"heads": [0, 0, 2, 4], "two": np.float32(2), "gain": (8,), "bias": (8,)},
}


def bert(length="7"):
    """As an older exporter writes it, with layer norm and GELU spelt out."""
    graph = f"""(int64[1, {length}] ids, int64[1, {length}] mask) => (float[1, {length}, 8] y)
    <float one = {{1}}, float half = {{0.5}}, float root = {{1.4142135}}, float tiny = {{1e-12}},
     float lowest = {{-3.4e38}}> {{
        embedded = Gather(table, ids)
        average = ReduceMean <axes = [-1]> (embedded)
        centred = Sub(embedded, average)
        squares = Pow(centred, two)
        spread = ReduceMean <axes = [-1]> (squares)
        padded = Add(spread, tiny)
        deviation = Sqrt(padded)
        unit = Div(centred, deviation)
        scaled = Mul(unit, gain)
        normed = Add(scaled, bias)
        mask4 = Unsqueeze <axes = [1, 2]> (mask)
        kept = Cast <to = 1> (mask4)
        hidden = Sub(one, kept)
        penalty = Mul(hidden, lowest)
        {_ATTENTION}
        wide = MatMul(joined, wo)
        narrowed = Div(wide, root)
        error = Erf(narrowed)
        raised = Add(error, one)
        doubled = Mul(wide, raised)
        gelu = Mul(doubled, half)
        y = Add(gelu, normed)
    }}"""
    return model(graph, opset=11, table=(11, 8), **_ATTENTION_WEIGHTS)


def vit():
    graph = f"""(float[1, 3, 8, 8] image) => (float[1, 5, 8] y, float[1, 8] summary)
    <float penalty = {{0}}, int64 zero = {{0}}> {{
        patches = Conv <strides = [4, 4]> (image, w0, bias)
        flat = Reshape(patches, rows)
        sequence = Transpose <perm = [0, 2, 1]> (flat)
        led = Concat <axis = 1> (leader, sequence)
        placed = Add(led, positions)
        normed = LayerNormalization(placed, gain, bias)
        {_ATTENTION}
        projected = MatMul(joined, wo)
        active = Gelu(projected)
        damped = Mul(active, gain)
        y = Add(damped, placed)
        summary = Gather <axis = 1> (y, zero)
    }}"""
    weights = {"w0": (8, 3, 4, 4), "leader": (1, 1, 8), "positions": (1, 5, 8)}
    return model(graph, rows=[1, 8, -1], **weights, **_ATTENTION_WEIGHTS)


STRUCTURES = {each.__name__: each for each in (resnet, mobilenet, bert, vit)}
