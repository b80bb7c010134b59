"""What is computed at compile time: its values, and the limits on its memory and time."""

import tracemalloc

import numpy as np
import pytest

import autotune
from autotune import Error
from autotune.graph import budget
from autotune.graph.nodes import LOWERINGS
from autotune.graph.reading import constant
from autotune.graph.rewrites.constants import fold_constants
from autotune.graph.source import Source
from autotune.measure.mismatch import disagreement
from tests.graph.networks import compiler, expected, lowered, model

MEGABYTE = 2**20


def folded(proto):
    """The outputs, with None for one that is left to run time."""
    graph = Source(proto).read({})
    fold_constants(graph, budget.Budget.of(graph))
    return [constant(value) for value in graph.outputs]


def assert_folds_as_onnx_runtime_runs(proto):
    results = folded(proto)
    assert all(each is not None for each in results)
    assert disagreement(expected(proto, {}), results) is None


WEIGHTS = {"variance": (4,), "row": (4,), "taps": (4, 2, 2, 2), "axis": np.int64(1)}
WEIGHTS |= {"scales": np.float32([1, 1, 1.4, 1.8]), "none": np.float32([]), "flat": [2, 4, 25]}
WEIGHTS |= {"w": (1, 6, 25), "r": (1, 6, 2)}


@pytest.mark.parametrize(
    ("body", "opsets"),
    [
        ("y = Softmax(x)", [7, 11, 13]),
        ("y = LogSoftmax <axis = 2> (x)", [7, 11, 13]),
        ("y = BatchNormalization(x, row, row, row, variance)", [7, 9, 14, 15]),
        ("y = LRN <size = 3, alpha = 0.5> (x)", [7, 13]),
        ("y = LpNormalization <p = 1> (x)", [7, 22]),
        ("y = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], ceil_mode = 1> (x)", [10, 22]),
        ("y = AveragePool <kernel_shape = [2, 2], strides = [3, 2], ceil_mode = 1> (x)", [10, 19]),
        ("y = ConvTranspose <group = 2, strides = [2, 1]> (x, taps)", [7, 11]),
        ("y = Upsample(x, scales)", [9]),
        ('y = Resize <mode = "linear"> (x, scales)', [10]),
        ('y = Resize <mode = "cubic"> (x, none, scales)', [11, 19]),
        (
            'y = ConvTranspose <strides = [2, 3], auto_pad = "SAME_LOWER", '
            "output_padding = [1, 1]> (x, taps)",
            [7, 11, 22],
        ),
        ("y = CumSum <reverse = 1, exclusive = 1> (x, axis)", [11, 14]),
        ("s = Reshape(x, flat) y = GRU <hidden_size = 2, linear_before_reset = 1> (s, w, r)", [14]),
    ],
)
def test_a_node_gives_the_same_on_a_constant_as_on_an_input(body, opsets):
    for opset in opsets:
        lowered(model(f"(float[2, 4, 5, 5] x) => (float[] y) {{ {body} }}", opset, **WEIGHTS))
        graph = f"() => (float[] y) {{ {body} }}"
        assert_folds_as_onnx_runtime_runs(model(graph, opset, x=(2, 4, 5, 5), **WEIGHTS))


@pytest.mark.parametrize(
    "body",
    [
        "y = Hardmax(x)",
        "d = Cast <to = 11> (x) s = Softmax(d) y = Cast <to = 1> (s)",
        "s = SplitToSequence <axis = 1> (x) y = SequenceAt(s, two)",
        """last, y = Loop(two, "", x) <body = g (int64 n, bool on, float[2, 3, 4] a) => (
            bool more, float[] b, float[] c) { more = Identity(on) b = Softmax(a) c = Neg(b) }>""",
        """y = Loop(nine, yes, x) <body = g (int64 n, bool on, float[] a) => (
            bool more, float[] b) { more = Less(n, two) b = Concat <axis = 0> (a, x) }>""",
        """y = Scan <num_scan_inputs = 1, body = g (float[3, 4] a) => (float[] b) {
            b = Softmax <axis = 0> (a) }> (x)""",
    ],
)
def test_what_has_no_kernel_keeps_the_meaning_of_its_operator_set(body):
    numbers = {"two": np.int64(2), "nine": np.int64(9), "yes": np.True_}
    proto = model(f"() => (float[] y) {{ {body} }}", 11, x=(2, 3, 4), **numbers)
    assert_folds_as_onnx_runtime_runs(proto)


def test_a_float_keeps_its_lowest_byte_on_a_constant_and_on_an_input():
    x, body = np.float32([-1, -20.5, 200, 300]), "y = Cast <to = 2> (x)"
    [on_constant] = folded(model(f"() => (uint8[] y) {{ {body} }}", x=x))
    on_input = autotune.compile(model(f"(float[4] x) => (uint8[] y) {{ {body} }}"), "llvm")(x)
    assert on_constant.tolist() == on_input.tolist() == [255, 236, 200, 44]


def test_scales_of_16_bits_do_not_round_the_sums():
    x, w = np.random.default_rng(0).integers(256, size=(2, 32, 32)).astype(np.uint8)
    body = "y = QLinearMatMul(x, small, zero, w, small, zero, large, zero)"
    scales = {"small": np.float16(0.007), "large": np.float16(0.03), "zero": np.uint8(128)}
    assert_folds_as_onnx_runtime_runs(
        model(f"() => (uint8[] y) {{ {body} }}", 21, x=x, w=w, **scales)
    )


def refusal(body, **weights):
    with pytest.raises(Error) as raised:
        graph = f"(float[1] x) => (float[] y) {{ {body} y = Add(c, x) }}"
        compiler(model(graph, **weights)).network({})
    return str(raised.value)


OPERANDS = {"s": (3, 1, 2), "w": (1, 2, 2), "image": (1, 1, 5, 5)}
OPERANDS |= {"wide_image": np.arange(25.0).reshape(1, 1, 5, 5)}  # No kernel takes float64.
OPERANDS |= {"wide_grid": np.linspace(-2, 2, 18).reshape(1, 3, 3, 2)}
OPERANDS |= {"box": np.float32([[0, 0, 3, 3]]), "first": [0], "theta": (1, 2, 3)}
OPERANDS |= {"row": [1, 1, 1, 3], "square": [1, 1, 3, 3]}
OPERANDS |= {"tiny": np.float32(1e-12), "step": np.float32(0.1), "zero": np.int16(0)}


@pytest.mark.parametrize(
    ("node", "wrong", "right"),
    [
        (
            'RNN <hidden_size = 2, activations = ["FORM"]> (s, w, w)',
            ("ThresholdedRelu", 20),
            ("Relu", 20),
        ),
        ("LpPool <kernel_shape = [2, 2], ceil_mode = FORM> (image)", ("1", 20), ("0", 20)),
        ("RoiAlign(image, box, first)", ("", 10), ("", 16)),
        (
            'GridSample <padding_mode = "border", mode = "FORM"> (wide_image, wide_grid)',
            ("cubic", 20),
            ("linear", 20),
        ),
        ("AffineGrid <align_corners = 1> (theta, FORM)", ("row", 20), ("square", 20)),
        ("QuantizeLinear(image, FORM, zero)", ("tiny", 21), ("step", 21)),
    ],
)
def test_a_form_that_the_evaluator_of_onnx_gets_wrong_is_refused(node, wrong, right):
    def alone(form, opset):
        body = f"made = {node.replace('FORM', form)} y = Cast <to = 1> (made)"
        return model(f"() => (float[] y) {{ {body} }}", opset, **OPERANDS)

    with pytest.raises(Error, match="such as 'made'"):
        compiler(alone(*wrong)).network({})
    assert_folds_as_onnx_runtime_runs(alone(*right))


@pytest.mark.parametrize("kind", ["Gather", "GatherElements"])
def test_an_index_out_of_range_is_not_folded(kind):
    assert folded(model(f"() => (float[] y) {{ y = {kind}(t, i) }}", t=(3,), i=[3])) == [None]


def chain(length, body="y = Mul(cLAST, x)"):
    """Each of its constants has 4 MB."""
    adds = " ".join(f"c{n + 1} = Add(c{n}, row)" for n in range(length))
    body = f"c0 = Expand(row, shape) {adds} {body.replace('LAST', str(length))}"
    return model(f"(float[16] x) => (float[] y) {{ {body} }}", row=(16,), shape=[2**16, 16])


def lowering_peak(proto):
    tracemalloc.start()
    try:
        network = compiler(proto).network({})
        return network, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_chain_holds_few_of_its_constants_at_once():
    compiler(chain(1)).network({})  # so that imports are not counted
    network, peak = lowering_peak(chain(12))
    assert [len(call.workload.steps) for call in network.calls] == [1]
    assert peak < 16 * MEGABYTE


@pytest.mark.parametrize(("limit", "value"), [("_BYTES", 10 * MEGABYTE), ("_SECONDS", -1)])
def test_past_a_limit_the_kernels_compute_the_rest(monkeypatch, limit, value):
    monkeypatch.setattr(budget, limit, value)
    proto = chain(8, f"y = Sum(x, {', '.join(f'c{n}' for n in range(9))})")
    assert sum(len(call.workload.steps) for call in lowered(proto)) > 9
    assert lowering_peak(proto)[1] < 16 * MEGABYTE


def test_the_limit_grows_with_the_weights_however_many_layers_share_them(monkeypatch):
    monkeypatch.setattr(budget, "_BYTES", 0)
    body = " ".join(f"x{n + 1} = MatMul(x{n}, w)" for n in range(8))
    calls = lowered(model(f"(float[2, 64] x0) => (float[] x8) {{ {body} }}", w=(64, 64)))
    assert [call.workload.op for call in calls] == ["dense"] * 8


def test_a_huge_constant_is_never_made():
    body = """ones = ConstantOfShape <value = float[1] {1}> (shape) e = Exp(ones)
        s = ReduceSum(e) y = Add(s, x)"""
    proto = model(f"(float[1] x) => (float[] y) {{ {body} }}", shape=[2**15, 2**14])
    assert lowering_peak(proto)[1] < 16 * MEGABYTE
    body = "e = Expand(one, shape) c = Tan(e)"
    assert "1 Tan" in refusal(body, one=(1,), shape=[2**20, 2**20])
    numbers = {"start": np.float32(0), "end": np.float32(1e9), "step": np.float32(1)}
    assert "the limit of memory" in refusal("c = Range(start, end, step)", **numbers)


@pytest.mark.parametrize("node", ["Trilu(e)", "Attention <is_causal = 1, softcap = 1.0> (c, c, c)"])
def test_a_huge_mask_is_left_to_the_kernels(node):
    body = f"e = Expand(x, square) c = Expand(x, column) y = {node}"
    shapes = {"square": [2**15, 2**15], "column": [1, 1, 2**15, 1]}
    proto = model(f"(float[1] x) => (float[] y) {{ {body} }}", 23, **shapes)
    assert lowering_peak(proto)[1] < 16 * MEGABYTE


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        ('c = Pad <mode = "edge"> (one, pads)', "memory"),
        ("e = Expand(yes, cube) n = NonZero(e) c = Cast <to = 1> (n)", "memory"),
        (
            "e = Expand(one, long) s = SplitToSequence(e) c = ConcatFromSequence <axis = 0> (s)",
            "time",
        ),
    ],
)
def test_what_would_grow_past_a_limit_is_refused(body, limit):
    sizes = {"pads": [0, 2**29], "cube": [4] * 12, "long": [2**20]}
    assert f"the limit of {limit}" in refusal(body, one=(1,), yes=[True], **sizes)


def test_once_the_time_is_up_a_small_result_of_a_large_tensor_is_not_computed(monkeypatch):
    monkeypatch.setattr(budget, "_SECONDS", -1)
    assert "the limit of time" in refusal("c = ReduceLogSumExp(w)", w=(100, 100))
    graph = '(float[1, 200] x) => (float[] y) { y = Resize(x, "", scales) }'
    assert lowered(model(graph, scales=np.float32([1, 2])))


def test_a_long_product_is_left_to_its_kernel():
    body = "a = Expand(one, shape) p = MatMul(a, a) y = Add(p, x)"
    proto = model(f"(float[1] x) => (float[] y) {{ {body} }}", one=(1,), shape=[2100, 2100])
    assert compiler(proto).network({}).calls[0].workload.op == "dense"


def test_nested_loops_share_one_limit():
    def loop(start, result, body):
        ends = f"(int64 n{result}, bool on{result}, float[1] a{result})"
        ends += f" => (bool more{result}, float[1] b{result})"
        body = f"more{result} = Identity(on{result}) {body}"
        return f'{result} = Loop(count, "", {start}) <body = g {ends} {{ {body} }}>'

    body = loop("one", "c", loop("ac", "bc", "bbc = Neg(abc)"))
    assert "the limit of 10,000 iterations" in refusal(body, one=(1,), count=np.int64(9000))


@pytest.mark.parametrize("operand", ["x", "c"])
@pytest.mark.parametrize("fault", [ValueError, TypeError, KeyError])
def test_a_fault_of_ours_is_not_blamed_on_the_model(monkeypatch, operand, fault):
    def broken(*_):
        raise fault

    monkeypatch.setitem(LOWERINGS, "Relu", broken)
    graph = f"(float[2] x) => (float[2] y) {{ r = Relu({operand}) y = Add(r, x) }}"
    with pytest.raises(fault):
        compiler(model(graph, c=(2,))).network({})
