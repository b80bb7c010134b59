"""TopK and GridSample, against ONNX Runtime."""

import numpy as np
import pytest

import autotune
from autotune.ops.selection import top_k
from tests.graph.networks import (
    assert_agrees,
    compiler,
    expected,
    inputs_for,
    lowered,
    model,
    saved,
)
from tests.support import GPU, fault

AWKWARD = np.float32([1, np.nan, 3, 3, -np.nan, 2, -0.0, 0, -0.0, np.inf, -np.inf, -3, 1e-40])


def best(shape, attributes="", k=3, dtype="float"):
    graph = (
        f"({dtype}[{shape}] x) => ({dtype}[] y, int64[] i) {{ y, i = TopK {attributes} (x, k) }}"
    )
    return model(graph, k=[k])


@pytest.mark.parametrize("dtype", ["float", "int64", "int32"])
@pytest.mark.parametrize("attributes", ["", "<axis = 0>", "<axis = 1, largest = 0>"])
def test_the_best_along_each_axis(dtype, attributes):
    lowered(best("4, 5, 30", attributes, dtype=dtype))


def test_k_was_once_an_attribute():
    lowered(model("(float[2, 9] x) => (float[] y, int64[] i) { y, i = TopK <k = 4> (x) }", 9))


def test_k_cannot_pass_the_length():
    with pytest.raises(autotune.Error, match="TopK"):
        compiler(best("2, 5", k=6)).network({})


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("target", ["llvm", pytest.param(GPU, marks=pytest.mark.slow)])
def test_ties_zeros_and_nan_are_in_onnx_runtimes_order(largest, target):
    x = np.random.default_rng(0).choice(AWKWARD, (2, 2500))
    workload = top_k(x.shape, 1900, largest=largest)
    wanted = expected(best("2, 2500", f"<largest = {largest}>", 1900), {"x": x})["i"]
    assert np.array_equal(workload.reference(x), wanted)
    assert fault(workload, target, arrays=[x]) is None


def sampled(attributes, data="2, 3, 4, 5", grid="2, 6, 7, 2", opset=20):
    ends = f"(float[{data}] x, float[{grid}] g) => (float[] y)"
    return model(f"{ends} {{ y = GridSample <{attributes}> (x, g) }}", opset)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligned", [0, 1])
def test_each_way_to_sample(mode, padding, aligned):
    attributes = f'mode = "{mode}", padding_mode = "{padding}", align_corners = {aligned}'
    lowered(sampled(attributes))
    lowered(sampled(attributes, data="2, 3, 1, 2"))
    if mode != "cubic":  # ONNX Runtime has that only for images.
        lowered(sampled(attributes, "2, 3, 4, 2, 5", "2, 3, 1, 7, 3"))


def test_a_grid_must_suit_its_data():
    with pytest.raises(autotune.Error, match="GridSample"):
        compiler(sampled('mode = "linear"', grid="3, 6, 7, 2")).network({})


def test_a_point_that_is_not_finite_reads_nothing_outside():
    proto = sampled('mode = "bilinear"', "1, 9, 4, 5", "1, 1, 6, 2", opset=16)
    inputs = inputs_for({"x": ((1, 9, 4, 5), "float32"), "g": ((1, 1, 6, 2), "float32")})
    inputs["g"][0, 0, :, 0] = np.nan, np.inf, -np.inf, 1e30, 1e12, -1e12
    assert_agrees(autotune.compile(proto, "llvm"), proto, inputs)


def head():
    """Like YOLOv10's, it keeps the best anchors and then their best classes. It also samples."""
    graph = """(float[batch, anchors, 5] scores, float[batch, anchors, 2] centres,
                float[batch, 8, height, width] image) => (float[] y, int64[] labels, float[] seen) {
        highest = ReduceMax <axes = [-1], keepdims = 0> (scores)
        unused, chosen = TopK(highest, k)
        column = Unsqueeze(chosen, last)
        places = Tile(column, by_class)
        kept = GatherElements <axis = 1> (scores, places)
        flat = Flatten(kept)
        y, pairs = TopK(flat, k)
        labels = Mod(pairs, classes)
        twice = Tile(column, by_axis)
        points = GatherElements <axis = 1> (centres, twice)
        bent = Atan(points)
        grid = Unsqueeze(bent, second)
        seen = GridSample(image, grid)
    }"""
    constants = {"by_class": [1, 1, 5], "by_axis": [1, 1, 2], "classes": 5}
    return model(graph, 17, k=[7], last=[-1], second=[1], **constants)


@pytest.mark.slow
def test_a_head_takes_any_size():
    compiled = autotune.compile(head(), "llvm")
    assert compiled._schedule.example
    for batch, anchors, side in (1, 7, 1), (3, 2100, 9):
        shapes = (batch, anchors, 5), (batch, anchors, 2), (batch, 8, side, side + 1)
        tensors = {name: (s, "float32") for name, s in zip(compiled.inputs, shapes, strict=True)}
        assert_agrees(compiled, head(), inputs_for(tensors))


@pytest.mark.slow
def test_check_lets_a_near_tie_go_either_way(cli, tmp_path):
    """Each row has the same terms in another order, so the sums differ only by their rounding."""
    random = np.random.default_rng(0)
    rows = random.permuted(np.tile(random.standard_normal(300, np.float32), (200, 1)), axis=1)
    graph = """(float[200, 300] x) => (float[] y, int64[] i) {
        sums = ReduceSum <axes = [1], keepdims = 0> (x) y, i = TopK(sums, k)
    }"""
    proto = model(graph, 11, k=[50])
    _, chosen = autotune.compile(proto, "llvm")(rows)
    assert not np.array_equal(chosen, expected(proto, {"x": rows})["i"])
    np.save(tmp_path / "x.npy", rows)
    path = saved(proto, tmp_path / "m.onnx")
    assert cli("check", path, "--target=llvm", "--input", tmp_path / "x.npy")[0] == 0
