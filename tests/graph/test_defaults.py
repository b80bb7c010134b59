"""An input that has an initializer is a constant, until it is given."""

import numpy as np
import pytest

import autotune
from tests.graph.networks import assert_agrees, inputs_for, lowered, model, saved


def listing(rows="3", last="Identity"):
    graph = f"""(float[8, 8] w, float[{rows}, 8] x, float[8] b) => (y) {{
        product = MatMul(x, w) sum = Add(product, b) y = {last}(sum)
    }}"""
    return model(graph, w=(8, 8), b=(8,))


def test_weights_that_are_listed_as_inputs_compile_as_those_that_are_not():
    unlisted = listing()
    del unlisted.graph.input[::2]
    assert [c.workload for c in lowered(listing())] == [c.workload for c in lowered(unlisted)]


@pytest.mark.slow
@pytest.mark.parametrize("last", ["Identity", "Hardmax"])  # ONNX Runtime runs the second.
def test_a_default_is_used_or_replaced_in_each_call(last, tmp_path):
    proto = listing("rows", last)
    compiled = autotune.compile(saved(proto, tmp_path / "m.onnx"), "llvm")
    assert list(compiled.inputs) == ["x"]
    for seed, names in enumerate(["xb", "x", "xwb", "xb"]):
        shapes = {"x": (seed + 2, 8), "w": (8, 8), "b": (8,)}
        assert_agrees(compiled, proto, inputs_for({n: (shapes[n], "float32") for n in names}, seed))
    x = np.ones((2, 8), np.float32)
    for given, named, message in [
        ([x], {"b": x}, "does not fit the input 'b'"),
        ([x, x[0]], {"b": x[0]}, "each once"),
        ([], {"b": x[0]}, "each once"),
        ([x], {"c": x[0]}, "unknown input 'c'"),
    ]:
        with pytest.raises(autotune.Error, match=message):
            compiled(*given, **named)
