"""The built-in networks are written in ONNX's text format, at batch 1 and with weights of 1."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from autotune import ops
from autotune.ops.workload import Workload
from autotune.tensor import Shape

_CLASSES = 1000  # ImageNet's


def convolution(
    channels: int, size: int, filters: int, kernel: int, stride: int = 1, groups: int = 1
) -> Workload:
    """Return a square convolution, padded so that only the stride shrinks the image."""
    return ops.conv2d(
        (1, channels, size, size),
        (filters, channels // groups, kernel, kernel),
        stride=stride,
        padding=kernel // 2,
        groups=groups,
    )


def product(rows: int, depth: int, columns: int, dtype: str = "float32") -> Workload:
    """Return the dense layer of the sizes (M, K, N)."""
    return ops.dense((rows, depth), (columns, depth), dtype=dtype)


class Architecture:
    """This class writes a network. Each method adds nodes, and returns the result's name."""

    def __init__(self, inputs: str) -> None:
        self.layers: list[Workload] = []  # as `export` and `bench` take them: NCHW, with no bias
        self._inputs, self._nodes, self._weights = inputs, list[str](), dict[str, Shape]()
        self._readers = Counter[str | Shape]()

    def node(self, kind: str, *inputs: str | Shape) -> str:
        """An input that is given as a shape is a weight of that shape."""
        result, names = f"t{len(self._nodes)}", []
        for each in inputs:
            if not isinstance(each, str):
                # Layers share weights to save memory, but not if they read one tensor: they
                # would then be merged into one call.
                name = f"w{self._readers[inputs[0]]}_{'x'.join(map(str, each))}"
                self._weights[name], each = each, name
            names.append(each)
        self._readers.update(inputs[:1])
        self._nodes.append(f"{result} = {kind} ({', '.join(names)})")
        return result

    def number(self, value: float) -> str:
        return self.node(f"Constant <value_float = {value:f}>")

    def conv(
        self,
        x: str,
        channels: int,
        size: int,
        filters: int,
        k: int,
        stride: int = 1,
        group: int = 1,
    ) -> str:
        self.layers.append(convolution(channels, size, filters, k, stride, group))
        kind = f"Conv <strides = {[stride] * 2}, pads = {[k // 2] * 4}, group = {group}>"
        return self.node(kind, x, (filters, channels // group, k, k), (filters,))

    def dense(self, x: str, rows: int, depth: int, columns: int) -> str:
        self.layers.append(product(rows, depth, columns))
        return self.node("Gemm <transB = 1>", x, (columns, depth), (columns,))

    def reshape(self, x: str, *shape: int) -> str:
        return self.node("Reshape", x, self.node(f"Constant <value_ints = {list(shape)}>"))

    def classifier(self, x: str, channels: int) -> "Architecture":
        self.dense(self.node("Flatten", self.node("GlobalAveragePool", x)), 1, channels, _CLASSES)
        return self

    def to_onnx(self) -> Any:
        """Return an `onnx.ModelProto` whose output is the last node's result."""
        import onnx

        signature = f"({self._inputs}) => (float[1, classes] t{len(self._nodes) - 1})"
        header = '<ir_version: 9, opset_import: ["": 20]>'
        model = onnx.parser.parse_model(f"{header} net {signature} {{ {' '.join(self._nodes)} }}")
        for name, shape in self._weights.items():
            weight = onnx.numpy_helper.from_array(np.ones(shape, np.float32), name)
            model.graph.initializer.append(weight)
        return model


def _resnet(blocks: tuple[int, ...], *, bottleneck: bool) -> Architecture:
    net, channels, size = Architecture("float[1, 3, 224, 224] image"), 64, 56
    x = net.node("Relu", net.conv("image", 3, 224, 64, 7, stride=2))
    x = net.node("MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>", x)
    for stage, count in enumerate(blocks):
        width = 64 << stage
        filters = 4 * width if bottleneck else width
        for block in range(count):
            stride = 2 if stage > 0 and block == 0 else 1
            # This is version 1.5, as in torchvision: a bottleneck's 3×3 layer takes the stride.
            y = net.node("Relu", net.conv(x, channels, size, width, 1)) if bottleneck else x
            y = net.conv(y, width if bottleneck else channels, size, width, 3, stride)
            y = net.conv(
                net.node("Relu", y), width, size // stride, filters, 1 if bottleneck else 3
            )
            if channels != filters:
                x = net.conv(x, channels, size, filters, 1, stride)
            x, channels, size = net.node("Relu", net.node("Add", y, x)), filters, size // stride
    return net.classifier(x, channels)


# A row has a stage's expansion, filters and blocks, and the stride of its first block.
MOBILENET_V2_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def _mobilenet_v2() -> Architecture:
    def relu6(x: str) -> str:
        return net.node("Clip", x, net.number(0), net.number(6))

    net, channels, size = Architecture("float[1, 3, 224, 224] image"), 32, 112
    x = relu6(net.conv("image", 3, 224, 32, 3, stride=2))
    for expansion, filters, count, first_stride in MOBILENET_V2_STAGES:
        for block in range(count):
            wide, stride = channels * expansion, first_stride if block == 0 else 1
            y = relu6(net.conv(x, channels, size, wide, 1)) if expansion > 1 else x
            y = relu6(net.conv(y, wide, size, wide, 3, stride, group=wide))
            y = net.conv(y, wide, size // stride, filters, 1)
            x, channels, size = net.node("Add", x, y) if block else y, filters, size // stride
    return net.classifier(relu6(net.conv(x, channels, size, 1280, 1)), 1280)


def _bert_base() -> Architecture:
    """It starts from the sum of the embeddings, and ends in a two-way classifier."""
    length, hidden, heads, head = 128, 768, 12, 64

    def projected(x: str, order: list[int]) -> str:
        y = net.reshape(net.dense(x, length, hidden, hidden), 1, length, heads, head)
        return net.node(f"Transpose <perm = {order}>", y)

    def norm(x: str) -> str:
        return net.node("LayerNormalization <epsilon = 1e-12>", x, (hidden,), (hidden,))

    net = Architecture(f"float[{length}, {hidden}] x, float[1, 1, 1, {length}] mask")
    x, by_head = norm("x"), [0, 2, 1, 3]
    for _ in range(12):
        q, k, v = (projected(x, order) for order in (by_head, [0, 2, 3, 1], by_head))
        scores = net.node("Mul", net.node("MatMul", q, k), net.number(head**-0.5))
        y = net.node("MatMul", net.node("Softmax", net.node("Add", scores, "mask")), v)
        net.layers += [
            ops.batch_matmul((heads, length, head), (heads, length, head)),
            ops.softmax((heads, length, length)),
            ops.batch_matmul((heads, length, length), (heads, head, length)),
        ]
        y = net.reshape(net.node(f"Transpose <perm = {by_head}>", y), length, hidden)
        x = norm(net.node("Add", net.dense(y, length, hidden, hidden), x))
        y = net.node("Gelu", net.dense(x, length, hidden, 4 * hidden))
        x = norm(net.node("Add", net.dense(y, length, 4 * hidden, hidden), x))
    first = net.node("Gather", x, net.node("Constant <value_ints = [0]>"))
    net.dense(net.node("Tanh", net.dense(first, 1, hidden, hidden)), 1, hidden, 2)
    return net


NETWORKS: dict[str, Callable[[], Architecture]] = {
    "resnet18": lambda: _resnet((2, 2, 2, 2), bottleneck=False),
    "resnet50": lambda: _resnet((3, 4, 6, 3), bottleneck=True),
    "mobilenet_v2": _mobilenet_v2,
    "bert_base": _bert_base,
}
