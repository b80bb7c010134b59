"""Each pattern that a pass fuses, with random variations. Each takes a 4-D tensor and gives one."""

import math

import numpy as np

IMAGE_AXES, ALL_AXES = (2, 2, 3), (0, 1, 2, 3)


def separable(g, x):
    channels, size = g.shape(x)[1], g.pick(3, 3, 5)
    pads = [size // 2 + g.pick(0, 0, 1) for _ in range(4)]
    steps = {"group": channels, "pads": pads, "strides": [g.pick(1, 1, 2)] * 2}
    y = g.disturbed(_conv(g, x, (channels, 1, size, size), **steps), *IMAGE_AXES)
    if g.chance(0.5):
        y = g.disturbed(g.node(*g.pick(("Relu", y), ("Clip", y, 0.0, 6.0))), *ALL_AXES)
    y = g.disturbed(_conv(g, y, (g.pick(channels, 8, 5), g.shape(y)[1], 1, 1)))
    return g.either_way("Add", y, x) if g.shape(y) == g.shape(x) else y


def batch_norm(g, x):
    y = g.disturbed(_any_conv(g, x), *ALL_AXES)
    scale, shift, mean, spread = (g.normal(g.shape(y)[1]) for _ in range(4))
    statistics = map(g.weight, (scale, shift, mean, abs(spread) + 0.5))
    return g.node("BatchNormalization", y, *statistics, epsilon=g.pick(1e-5, 0.5))


def epilogue(g, x):
    depth = g.shape(x)[-1]
    if g.chance(0.6):
        y = _any_conv(g, x)
    else:
        y = g.node("MatMul", x, g.weight(g.normal(depth, g.pick(depth, 4, 9), scale=depth**-0.5)))
    return _steps(g, y, [x])


def elementwise(g, x):
    """A single number is merged into each call that reads it."""
    mean = g.node("ReduceMean", g.node("Abs", x), g.pick([0, 1, 2, 3], [0, 1, 2, 3], [2, 3]))
    y = g.node("Div", g.disturbed(x), g.node("Add", g.node("Abs", g.disturbed(mean)), 1.0))
    return _steps(g, g.either_way("Mul", y, mean), [x])


def activation(g, x):
    """A written-out activation, or a lookalike that has one constant or operand of its own."""
    x = g.disturbed(_any_conv(g, x)) if g.chance(0.5) else x
    other = g.node("Neg", x) if g.chance(0.1) else x

    def near(value):
        return value * g.pick(1.02, -1.0, 2.0) if g.chance(0.12) else value

    def then(kind, tensor, *operands):
        if kind in ("Add", "Mul"):
            return g.either_way(kind, g.disturbed(tensor), *operands)
        return g.node(kind, g.disturbed(tensor), *operands)

    form = g.pick("gelu", "gelu_tanh", "silu", "hardswish", "hardsigmoid")
    if form == "silu":
        return then("Mul", then("Sigmoid", x), other)
    if form.startswith("hard"):
        ramp = then("Clip", then("Add", x, near(3.0)), 0.0, abs(near(6.0)))
        return then("Div", then("Mul", ramp, other) if form == "hardswish" else ramp, near(6.0))
    if form == "gelu":
        curve = then("Erf", then("Div", x, near(math.sqrt(2))))
    else:
        cubic = then("Add", then("Mul", then("Pow", x, 3.0), near(0.044715)), x)
        curve = then("Tanh", then("Mul", cubic, near(math.sqrt(2 / math.pi))))
    first, second = g.pick((other, near(0.5)), (near(0.5), other))
    return then("Mul", then("Mul", then("Add", curve, near(1.0)), first), second)


def layer_norm(g, x):
    choices = [-1], [3], [1], [2, 3], [1, 2, 3], [1, 3]
    axes = g.pick(*choices)
    mean = g.disturbed(g.node("ReduceMean", x, axes))
    centred = g.disturbed(g.node("Sub", x, mean))
    twin = g.disturbed(g.node("Sub", x, mean)) if g.chance(0.3) else centred
    squares = g.disturbed(g.node(*g.pick(("Pow", twin, 2.0), ("Mul", twin, twin))))
    variance = g.node("ReduceMean", squares, g.pick(*choices) if g.chance(0.1) else axes)
    # A disturbance can make the variance negative, or leave nothing of it but rounding.
    variance = g.node("Abs", moved) if (moved := g.disturbed(variance)) != variance else variance
    epsilon = np.full(g.pick([], [1], [1, 1, 1, 1]), g.pick(1e-3, 0.5), np.float32)
    y = g.node("Div", centred, g.node("Sqrt", g.either_way("Add", variance, g.weight(epsilon))))
    return _steps(g, y, [x]) if g.chance(0.5) else y


def attention(g, x):
    batch, heads, length, depth = g.shape(x)
    count = g.pick(length, 1, 6)
    leading = (batch, heads) if g.chance(0.85) else (1, 1)
    keys, values = (g.pick(g.input, g.weight)(g.normal(*leading, count, depth)) for _ in range(2))

    def scaled(tensor, probability):
        if g.chance(probability):
            factor = g.pick(0.5, 0.3, -0.5)
            divided = g.chance(0.5) and g.node("Div", tensor, 1 / factor)
            tensor = divided or g.either_way("Mul", tensor, factor)
        return g.disturbed(tensor)

    keys = g.node("Transpose", keys, perm=[0, 1, 3, 2])
    scores = scaled(g.disturbed(g.node("MatMul", scaled(x, 0.3), scaled(keys, 0.3)), 2), 0.7)
    if g.chance(0.7):
        shape = [g.pick(1, each) for each in g.shape(scores)[g.pick(0, 0, 2) : -1]]
        mask = g.normal(*shape, count) * g.pick(0, 1)
        mask[..., 1:][g.normal(*shape, count - 1) > 0.5] = g.pick(-np.inf, -3e38, -1e4)
        if g.allows_nan:
            mask.reshape(-1, count)[-1] = -np.inf  # a row with nothing to attend to
        scores = g.either_way("Add", scores, g.pick(g.input, g.constant)(mask))
        weights = g.node("Softmax", scores, axis=g.pick(-1, 3))
    else:
        weights = g.node("Softmax", scores, **g.pick({"axis": 3}, {"axis": 3}, {"axis": 2}, {}))
    weights = g.disturbed(weights, 2)
    if g.chance(0.3):
        weights = g.node("Where", g.node("IsNaN", weights), g.pick(0.0, 0.0, 1.0), weights)
    return g.node("MatMul", g.disturbed(weights), g.disturbed(values, 3))


def window(g, x):
    """These are fused with nothing, but ONNX's helpers misjudge their sizes and their values."""
    if g.opset >= 11 and g.chance(0.4):
        scales = np.float32([1, 1, *(g.pick(0.7, 1 / 3, 1.5, 2.0) for _ in range(2))])
        if (scales * g.shape(x)).min() >= 1:
            mode = g.pick("nearest", "linear")
            return g.node("Resize", x, "" if g.opset >= 13 else np.float32([]), scales, mode=mode)
    if min(g.shape(x)[2:]) < 3:
        return x
    steps = {"kernel_shape": [g.pick(2, 3)] * 2, "strides": [g.pick(1, 2, 3)] * 2}
    steps |= {"pads": [g.pick(0, 1)] * 4} | ({"ceil_mode": g.pick(0, 1)} if g.opset >= 10 else {})
    # ONNX Runtime's MaxPool keeps a NaN or drops it, by its place in the window.
    return g.node("AveragePool" if g.allows_nan else g.pick("MaxPool", "AveragePool"), x, **steps)


def quantized(g, x):
    """Scales are powers of two, so sums are exact and even a tie must be rounded alike."""

    def requantized(tensor, scale):
        zero = g.pick(np.int8(0), np.int8(-3), np.uint8(128), np.uint8(100))
        values = g.node("QuantizeLinear", g.disturbed(tensor, *ALL_AXES), scale, zero)
        if g.chance(0.2):
            g.output(values)
        values = g.sliced(values, g.pick(*ALL_AXES)) if g.chance(0.2) else values
        return g.disturbed(g.node("DequantizeLinear", values, scale, zero), *ALL_AXES)

    x = requantized(x, 1 / 16)
    _, channels, height, width = g.shape(x)
    size, is_conv = min(g.pick(1, 2), height, width), g.chance(0.6)
    shape = (g.pick(4, 7, channels), channels, size, size) if is_conv else (width, g.pick(width, 5))
    axis = g.pick(0, 1) if g.opset >= 13 and g.chance(0.6) else None
    each = [] if axis is None else [shape[axis]]
    scales = np.asarray(2 ** g.whole(-7, -5, *each))
    zeros = g.whole(*g.pick((0, 1), (-3, 4)), *each, dtype=np.int8)
    along = {} if axis is None else {"axis": axis}
    weight = g.weight(g.whole(-20, 21, *shape, dtype=np.int8))
    weight = g.node("DequantizeLinear", weight, scales, zeros, **along)
    if is_conv:
        bias = [g.weight(g.whole(-8, 9, shape[0]) / 8)] * g.pick(0, 1)
        y = g.node("Conv", x, weight, *bias, pads=[g.pick(0, 1) for _ in range(4)])
    else:
        y = g.node("MatMul", x, weight)
    return requantized(g.node("Relu", g.disturbed(y)) if g.chance(0.5) else y, 1 / 8)


def _conv(g, x, shape, **attributes):
    weight = g.weight(g.normal(*shape, scale=math.prod(shape[1:]) ** -0.5))
    bias = [g.weight(g.normal(shape[0]))] if g.chance(0.6) else []
    return g.node("Conv", x, weight, *bias, **attributes)


def _any_conv(g, x):
    """Inside a network Winograd may spread a NaN, so a graph with one has no 3×3 window here."""
    channels, size = g.shape(x)[1], g.pick(1, 2) if g.allows_nan else g.pick(1, 2, 3, 3)
    groups = g.pick(1, 1, channels)
    filters = g.pick(channels, 2 * channels) if groups > 1 else g.pick(channels, 8, 3)
    pads = [size // 2] * 2 + [(size - 1) // 2] * 2
    return _conv(g, x, (filters, channels // groups, size, size), group=groups, pads=pads)


def _steps(g, y, earlier):
    """Elementwise nodes, whose other operands are of every kind that an epilogue tells apart."""
    for _ in range(g.pick(1, 2, 3, 4)):
        y = g.disturbed(y, *ALL_AXES)
        shape = g.shape(y)
        earlier = [each for each in (*earlier, y) if g.shape(each) == shape]
        along = g.pick(*ALL_AXES, 1, 3)
        shapes = (), shape, (shape[along], *[1] * (3 - along))
        if g.chance(0.3):
            y = g.node(g.pick("Relu", "Sigmoid", "Tanh", "Neg", "LeakyRelu"), y)
        elif g.chance(0.3):
            y = g.either_way(g.pick("Add", "Mul"), y, g.pick(*earlier))
        elif g.chance(0.15):
            y = g.node("Div", y, g.weight(abs(g.normal(*g.pick(*shapes))) + 0.5))
        else:
            kind = g.pick("Add", "Sub", "Mul", "Max", "Min")
            y = g.either_way(kind, y, g.weight(g.normal(*g.pick(*shapes))))
    return y


FUSED = [separable, batch_norm, epilogue, elementwise, activation, layer_norm, attention]
