"""The sizes and the pixels of pools and of Resize, which ONNX's own helpers get wrong."""

from random import Random

import numpy as np
import pytest

from tests.graph.networks import lowered, model
from tests.graph.test_folding import assert_folds_as_onnx_runtime_runs, folded

SCALES = [0.7, 1 / 3, 2 / 3, 0.4, 0.6, 0.8, 0.9, 1, 1.01, 1.1, 1.2, 1.6, 2.3, 10 / 3]
PLACES = ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def of_an_image(random, body, opset, **weights):
    height, width = (random.choice([5, 6, 9, 10, 15, 20, 30, 50]) for _ in range(2))
    graph = f"(float[1, 2, {height}, {width}] x) => (float[] y) {{ {body} }}"
    return model(graph, opset, **weights)


@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool"])
def test_pools_with_ceil_mode(kind):
    random = Random(kind)
    for _ in range(60):
        taps = [random.randint(1, 4) for _ in range(2)]
        pads = f"pads = {[random.randrange(n) for n in taps * 2]}"
        attributes = [
            f"ceil_mode = 1, kernel_shape = {taps}, strides = {random.choices([1, 2, 3, 4], k=2)}",
            random.choice([pads, pads, pads, 'auto_pad = "VALID"']),
            *[f"count_include_pad = {random.randrange(2)}"] * (kind == "AveragePool"),
        ]
        body = f"y = {kind} <{', '.join(attributes)}> (x)"
        assert lowered(of_an_image(random, body, random.choice([10, 11, 19, 22])))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_by_fractional_scales_and_to_sizes(mode):
    random = Random(mode)
    for _ in range(100 if mode == "nearest" else 25):
        attributes = f'mode = "{mode}", nearest_mode = "{random.choice(ROUNDINGS)}"'
        attributes += f', coordinate_transformation_mode = "{random.choice(PLACES)}"'
        if random.random() < 0.6:
            operands, given = "given", np.float32([1, 1, *random.choices(SCALES, k=2)])
        else:
            policy = random.choice(["stretch", "stretch", "not_larger", "not_smaller"])
            attributes += f', axes = [2, 3], keep_aspect_ratio_policy = "{policy}"'
            operands, given = '"", given', [random.randint(7, 45) for _ in range(2)]
        body = f'y = Resize <{attributes}> (x, "", {operands})'
        assert lowered(of_an_image(random, body, 19, given=given))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiasing_leaves_alone_an_axis_that_keeps_its_length(mode):
    body = f'y = Resize <mode = "{mode}", antialias = 1> (x, "", given)'
    graph = f"(float[1, 2, 5, 8] x) => (float[] y) {{ {body} }}"
    assert lowered(model(graph, 19, given=np.float32([1, 1, 1.1, 0.5])))


def test_a_nan_beside_the_edge_reaches_the_pixels_that_it_does_in_the_runtimes():
    x = np.float32([[[[1, np.nan, 2, 3, 4, np.nan, 5]]]])
    graph = '() => (float[] y) { y = Resize <mode = "linear"> (x, "", given) }'
    assert_folds_as_onnx_runtime_runs(model(graph, x=x, given=np.float32([1, 1, 1, 2])))


@pytest.mark.parametrize(("kind", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_the_first_forms_of_resize(kind, opset):
    random, scales = Random(kind), [each for each in SCALES if each >= 1 or kind == "Resize"]
    for mode in ["nearest", "linear"] * 10:
        given = np.float32([1, 1, *random.choices(scales, k=2)])
        body = f'y = {kind} <mode = "{mode}"> (x, given)'
        assert lowered(of_an_image(random, body, opset, given=given))


def test_later_nodes_see_the_right_size_whatever_the_file_stores():
    graph = """(float[1, 1, 5, 10] x) => (int64[4] y) <float[1, 1, 3, 6] pooled> {
        resized = Resize(x, "", scales)
        pooled = MaxPool <kernel_shape = [1, 1], strides = [5, 1], ceil_mode = 1> (resized)
        y = Shape(pooled)
    }"""
    [sizes] = folded(model(graph, 17, scales=np.float32([1, 1, 1, 0.7])))
    assert sizes.tolist() == [1, 1, 1, 7]
