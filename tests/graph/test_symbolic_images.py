"""Convolutional networks that are compiled once must agree with ONNX Runtime at every size."""

import numpy as np
import pytest

import autotune
from autotune.extent import NeedsSize, at, is_symbolic
from autotune.measure.mismatch import disagreement
from tests.graph import networks
from tests.graph.networks import compiler, expected, inputs_for, model

IMAGES = [(1, 1, 1), (2, 7, 13), (3, 16, 1), (1, 31, 8), (1, 2, 67)]


def _opened(proto):
    """Make the batch and the image's size symbolic."""
    dimensions = proto.graph.input[0].type.tensor_type.shape.dim
    for axis, name in (0, "n"), (2, "h"), (3, "w"):
        dimensions[axis].dim_param = name
    proto.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "n"
    return proto


def _image_model(nodes, opset=20, shape="n, 4, h, w", **weights):
    result = ", ".join("?" for _ in shape.split(","))
    return model(f"(float[{shape}] x) => (float[{result}] y) {{ {nodes} }}", opset, **weights)


def _inputs(tensors, size):
    return inputs_for(at(tensors, dict(zip("nhw", size, strict=True))))


def assert_compiled_once(proto, sizes=IMAGES):
    compiled = autotune.compile(proto, "llvm")
    assert is_symbolic(compiled.inputs)
    for size in sizes:
        networks.assert_agrees(compiled, proto, _inputs(compiled.inputs, size))
    assert not compiled._resized
    return compiled


def assert_lowered_once(proto, sizes=IMAGES):
    """Run the symbolic calls' NumPy references, which is quicker than compiling their kernels."""
    made = compiler(proto)
    network = made.network(made.signature.shapes)
    for size in sizes:
        named = dict(zip("nhw", size, strict=True))
        assert all(at(each, named) >= 0 for each in network.conditions)
        inputs = _inputs({name: view.tensor for name, view in network.inputs.items()}, size)
        held = network.weights | {network.inputs[name].buffer: x for name, x in inputs.items()}
        for call in network.calls:
            workload = at(call.workload, named)
            given = zip(call.arguments, workload.inputs.values(), strict=True)
            arrays = (held[name].ravel()[: each.size].reshape(each.shape) for name, each in given)
            held[call.output] = workload.reference(*arrays).astype(workload.output.dtype)
        outputs = [at(view, named).read(held[view.buffer]) for view in network.outputs.values()]
        assert disagreement(expected(proto, inputs), outputs) is None, size


@pytest.mark.slow
def test_resnet():
    assert_compiled_once(_opened(networks.resnet()))


@pytest.mark.slow
def test_a_depthwise_layer_is_fused_with_the_next():
    nodes = """
        mixed = Conv <auto_pad = "SAME_UPPER", strides = [2, 2], group = 16> (x, w1, b1)
        active = Relu(mixed)
        y = Conv(active, w2)
    """
    proto = _image_model(nodes, shape="n, 16, h, w", w1=(16, 1, 3, 3), b1=(16,), w2=(5, 16, 1, 1))
    assert "separable_conv2d" in [each.op for each in assert_compiled_once(proto).workloads]


@pytest.mark.slow
def test_a_unet_resizes_to_the_size_of_its_skip_connection():
    nodes = """
        low = AveragePool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (x)
        sizes = Shape(x)
        smooth = Resize <mode = "linear"> (low, , , sizes)
        blocky = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">
            (low, , , sizes)
        joined = Concat <axis = 1> (x, smooth, blocky)
        y = ConvTranspose <strides = [2, 2]> (joined, v)
    """
    assert_compiled_once(_image_model(nodes, v=(12, 3, 2, 2)))


WINDOWS = [
    'Conv <auto_pad = "SAME_LOWER", strides = [2, 3]> (x, k)',
    'Conv <auto_pad = "SAME_UPPER", strides = [4, 1]> (x, k)',
    "Conv <pads = [2, 0, 2, 3], dilations = [2, 3], strides = [3, 1]> (x, k)",
    "ConvTranspose <pads = [1, 0, 1, 1], strides = [2, 3], output_padding = [1, 0]> (x, k)",
    'ConvTranspose <auto_pad = "SAME_UPPER", strides = [2, 2]> (x, k)',
    'MaxPool <kernel_shape = [3, 2], auto_pad = "SAME_UPPER", strides = [2, 2]> (x)',
    "MaxPool <kernel_shape = [2, 3], pads = [1, 1, 1, 1], strides = [3, 2], ceil_mode = 1> (x)",
    "AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1> (x)",
    "GlobalMaxPool(x)",
    "LRN <size = 3> (x)",
]


@pytest.mark.parametrize("node", WINDOWS)
def test_windows(node):
    assert_lowered_once(_image_model(f"y = {node}", k=(4, 4, 3, 2)))


def test_signals_and_volumes():
    signal = _image_model("y = Conv <pads = [1, 1]> (x, k)", shape="n, 4, w", k=(5, 4, 3))
    assert_lowered_once(signal)
    nodes = """c = Conv <pads = [1, 1, 1, 1, 1, 1]> (x, k)
        y = MaxPool <kernel_shape = [1, 1, 1], strides = [2, 2, 2]> (c)"""
    assert_lowered_once(_image_model(nodes, shape="n, 2, h, 3, w", k=(3, 2, 3, 3, 3)))


def test_a_quantized_convolution():
    nodes = """q = QuantizeLinear(x, scale, zero)
        c = QLinearConv <pads = [1, 1, 1, 1], strides = [2, 2]>
            (q, scale, zero, k, scale, none, one, zero)
        y = DequantizeLinear(c, one, zero)"""
    numbers = {"scale": np.float32(0.125), "one": np.float32(1), "zero": np.uint8(100)}
    k = np.random.default_rng(0).integers(-60, 60, (6, 4, 3, 3), np.int8)
    assert_lowered_once(_image_model(nodes, **numbers, none=np.int8(0), k=k))


FILTERS = [
    'mode = "linear"',
    *(f'nearest_mode = "{each}"' for each in ("round_prefer_floor", "round_prefer_ceil", "ceil")),
    'nearest_mode = "floor"',
]


@pytest.mark.parametrize("options", FILTERS)
@pytest.mark.parametrize(
    "places", ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"]
)
def test_resizing(options, places):
    resize = f'Resize <{options}, coordinate_transformation_mode = "{places}">'
    scales = np.array([1, 1, 3, 0.75], np.float32)
    by_scales = _image_model(f"y = {resize} (x, , scales)", scales=scales)
    assert_lowered_once(by_scales, [(1, 1, 2), (2, 7, 13), (1, 16, 32)])
    nodes = f"""shape = Shape(x)
        turned = Gather(shape, order)
        y = {resize} (x, , , turned)"""
    assert_lowered_once(_image_model(nodes, order=[0, 1, 3, 2]), [*IMAGES, (1, 5, 5), (1, 6, 14)])


def test_any_resizing_takes_a_symbolic_batch():
    nodes, scales = 'y = Resize <mode = "cubic"> (x, , scales)', np.float32([1, 1, 0.7, 2.1])
    assert_lowered_once(_image_model(nodes, shape="n, 4, 10, 5", scales=scales))


@pytest.mark.parametrize(
    ("mode", "scale", "reason"), [("cubic", 2, "only nearest"), ("linear", 0.7, "on rounding")]
)
def test_resizing_that_needs_the_size_says_why(mode, scale, reason):
    nodes = f'y = Resize <mode = "{mode}"> (x, , scales)'
    made = compiler(_image_model(nodes, scales=np.float32([1, 1, scale, scale])))
    with pytest.raises(NeedsSize, match=reason):
        made.network(made.signature.shapes)


def test_a_table_of_positions_fixes_the_length_before_a_stride():
    """So it is in Whisper's encoder, whose input has three symbols and one usual shape."""
    nodes = "a = Conv <strides = [2], pads = [1, 1]> (x, taps) y = Add(a, positions)"
    proto = _image_model(nodes, shape="n, h, w", taps=(4, 5, 3), positions=(4, 15))
    assert_lowered_once(proto, [(1, 5, 30), (3, 5, 30)])
