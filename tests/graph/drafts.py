"""An ONNX graph under construction, and the disturbances that go between its nodes."""

from random import Random

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

OPSETS = [9, 10, 11, 11, 12, 13, 14, 15, 17, 18, 19, 20, 21, 22, 23]
# What a node took as attributes before an operator set, and takes as inputs since.
_MOVED = {
    "Slice": (10, ["starts", "ends", "axes", "steps"]),
    "Clip": (11, ["min", "max"]),
    "Pad": (11, ["pads"]),
    "ReduceMean": (18, ["axes"]),
}


def run(proto, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feeds)


class Draft:
    """Tensors are names. ONNX Runtime runs each node as it is added."""

    def __init__(self, seed):
        self.random, self._numbers = Random(seed), np.random.default_rng(seed)
        self.opset = self.random.choice(OPSETS)
        self.allows_nan = self.chance(0.25)
        # A pattern with a disturbance at every joint would never be fused, and so test nothing.
        self._disturbance_rate = self.random.choice([0.05, 0.15, 0.4])
        self.feeds, self.outputs = {}, {}
        self._nodes, self._constants, self._values = [], {}, {}

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return self.random.choice(choices)

    def shape(self, tensor):
        return self._values[tensor].shape

    def normal(self, *shape, scale=1):
        return np.asarray(self._numbers.standard_normal(shape) * scale, np.float32)

    def whole(self, low, high, *shape, dtype=np.float32):
        return np.asarray(self._numbers.integers(low, high, shape), dtype)

    def constant(self, array):
        return self._leaf(array, self._constants)

    def input(self, array):
        return self._leaf(array, self.feeds)

    def weight(self, array):
        """Most weights are constant, but a pass must also cope with one that is not."""
        return self.input(array) if self.chance(0.12) else self.constant(array)

    def output(self, tensor, even_if_small=False):
        """A tensor that may be nothing but rounding errors has no right value."""
        is_large = even_if_small or (abs(self._values[tensor].astype(float)) > 0.05).any()
        if is_large and tensor not in (*self.outputs, *self.feeds, *self._constants):
            self.outputs[tensor] = self._values[tensor]

    def node(self, kind, *given, **attributes):
        """An operand is a tensor, or the value of a constant."""
        since, names = _MOVED.get(kind, (0, []))
        if self.opset < since:
            given, attributes = given[:1], attributes | dict(zip(names, given[1:], strict=False))
        inputs = [each if isinstance(each, str) else self.constant(each) for each in given]
        name = f"{kind.lower()}{len(self._nodes)}"
        self._nodes.append(node := helper.make_node(kind, inputs, [name], name, **attributes))
        feeds = {each: self._values[each] for each in inputs if each}
        [self._values[name]] = run(self._model([node], feeds, [name], {}), feeds)
        return name

    def either_way(self, kind, left, right):
        return self.node(kind, *self.pick((left, right), (right, left)))

    def model(self):
        return self._model(self._nodes, self.feeds, self.outputs, self._constants)

    def disturbed(self, tensor, *free_axes):
        """Perhaps do something to it that a pass must notice. Only `free_axes` may get shorter."""
        if free_axes and self.chance(0.15 + self._disturbance_rate / 2):
            tensor = self.sliced(tensor, self.pick(*free_axes))
        if not self.chance(self._disturbance_rate):
            return tensor
        kinds = [self._shown, self._read_twice, self._viewed, self._shifted, self._rolled]
        return self.pick(*kinds, *[self._spoiled] * 2 * self.allows_nan)(tensor)

    def sliced(self, tensor, axis):
        """A slice from the start is the subtlest, since it begins where its buffer does."""
        length = self.shape(tensor)[axis]
        if length < 3:
            return tensor
        cut = self.random.randint(1, length // 3)
        start, end = self.pick((0, -cut), (0, -cut), (cut, length), (1, -1))
        steps = [[2]] if self.opset >= 10 and self.chance(0.15) else []
        return self.node("Slice", tensor, [start], [end], [axis], *steps)

    def _shown(self, tensor):
        self.output(tensor)
        return tensor

    def _read_twice(self, tensor):
        self.output(self.node(self.pick("Neg", "Abs", "Transpose"), tensor))
        return tensor

    def _viewed(self, tensor):
        """The same buffer and shape, but most often with the elements in another order."""
        shape = list(self.shape(tensor))
        axis = self.random.randrange(len(shape))
        if self.opset >= 10 and self.chance(0.4):
            return self.node("Slice", tensor, [-1], [-shape[axis] - 1], [axis], [-1])
        if self.chance(0.2):
            return self.node("Identity", tensor)
        order = self.random.sample(range(len(shape)), len(shape))
        return self.node("Reshape", self.node("Transpose", tensor, perm=order), shape)

    def _shifted(self, tensor):
        """By powers of two, which keep the sums of quantized values exact."""
        shape = [self.pick(1, length) for length in self.shape(tensor)]
        values = 2 ** self.whole(-1, 2, *self.pick([], [1], shape))
        return self.either_way(self.pick("Add", "Mul", "Sub"), tensor, self.weight(values))

    def _rolled(self, tensor):
        shape = self.shape(tensor)
        axis = self.random.randrange(len(shape))
        if shape[axis] == 1:
            return tensor
        rest = self.node("Slice", tensor, [1], [shape[axis]], [axis])
        if self.chance(0.5):
            return self.node("Pad", rest, [int(n == axis) for n in range(2 * len(shape))])
        return self.node("Concat", rest, self.node("Slice", tensor, [0], [1], [axis]), axis=axis)

    def _spoiled(self, tensor):
        return self.node("Add", tensor, self.input(self.with_nan(np.zeros(self.shape(tensor)))))

    def with_nan(self, array):
        array = np.array(array, np.float32)
        array.flat[self.random.randrange(array.size)] = np.nan
        return array

    def _leaf(self, array, held):
        array = np.asarray(array, np.float32 if isinstance(array, float) else None)
        name = f"{'x' if held is self.feeds else 'c'}{len(held)}"
        held[name] = self._values[name] = array
        return name

    def _model(self, nodes, feeds, outputs, constants):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        weights = [numpy_helper.from_array(array, name) for name, array in constants.items()]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(nodes, "random", inputs, results, weights)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)
