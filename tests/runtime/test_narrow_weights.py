"""A model whose weights have a few bits holds them once, for every size, and can be saved."""

import numpy as np
import pytest

import autotune
from autotune.extent import symbol
from tests.graph.networks import ANY_CPU, ANY_GPU, compiler, expected, inputs_for, saved
from tests.graph.test_weights import matmul_nbits, tied
from tests.support import CPU, GPU


@pytest.mark.parametrize("target", [ANY_CPU, ANY_GPU])
def test_the_gemv_the_gemm_and_the_gather_share_one_copy(target):
    schedule, weights = compiler(tied("n"), target, weights="int4").schedule(
        {"ids": (symbol("n"),)}
    )
    assert len({step.template for step in schedule.steps}) == 3
    assert sorted(schedule.constants) == sorted(weights)
    assert sum(each.nbytes for each in weights.values()) == (48 + 64) * 64 * 5 // 8


@pytest.mark.slow
@pytest.mark.parametrize("target", ["llvm", CPU, GPU])
def test_it_is_near_float32_at_any_size_and_the_same_once_loaded(target, tmp_path):
    compiled = autotune.compile(proto := tied("n"), target, weights="int8")
    compiled.save(tmp_path / "narrow.autotune")
    loaded = autotune.load(tmp_path / "narrow.autotune")
    for count in 1, 3, 70:
        inputs = inputs_for({"ids": ((count,), "int64")})
        result, wanted = compiled(**inputs), expected(proto, inputs)["y"]
        assert 0 < abs(result - wanted).max() < 0.02 * abs(wanted).max()
        np.testing.assert_array_equal(loaded(**inputs), result)


@pytest.mark.slow
def test_a_quantized_layer_is_tuned_with_its_model_and_found_again(cli, tmp_path):
    path = saved(matmul_nbits(zeros="packed", rows="1", b=(21,)), tmp_path / "narrow.onnx")
    status, _, err = cli("tune", "--model", path, "--target", "llvm", "--trials", "2")
    assert status == 0, err
    assert autotune.compile(path, "llvm", require="tuned").launches == 1
