"""Weights in texture memory, on PoCL's images. tests/checkers runs them under Oclgrind."""

import json
from types import SimpleNamespace

import numpy as np
import pyopencl
import pytest

import autotune
from autotune import Target, devices, ops
from autotune.devices import opencl
from autotune.dispatch import Lookup, log_sources
from autotune.errors import DeviceError
from autotune.export import export
from autotune.templates import templates_for
from autotune.tensor import Texture
from tests.draws import TEXTURED
from tests.graph import networks
from tests.logs import favouring, log_line, write_log
from tests.support import GPU, fault

IMAGES = f"{GPU} -texture_spatial_limit=128"
PHONE = "adreno -model=a740"
PHONE_IMAGES = f"{PHONE} -texture_spatial_limit=128"
DENSE, NAME = TEXTURED[0], "dense_tiled.gpu"
TEXTURE = {"weight_scope": "texture"}


def template(workload=DENSE, target=IMAGES):
    return next(each for each in templates_for(workload, Target(target)) if each.optional_knobs)


def log_of(path, target, **knobs):
    config = template(target=target).default | knobs
    return write_log(path / "a.log", log_line(1e-6, config, DENSE.without_epilogue(), target, NAME))


@pytest.mark.parametrize("workload", TEXTURED)
def test_a_texture_gives_the_right_answer(workload):
    chosen = template(workload)
    assert fault(workload, IMAGES, chosen.name, chosen.default | TEXTURE) is None


def test_the_knob_is_there_only_where_the_weight_fits_an_image():
    assert template().default["weight_scope"] == "global"
    for workload, target in [
        (DENSE, GPU),
        (DENSE, "cuda"),
        (ops.dense((9, 129), (21, 129)), IMAGES),
        (ops.dense((9, 8), (513, 8)), IMAGES),
        (ops.dense((9, 8), (21, 8), dtype="bfloat16"), IMAGES),
    ]:
        assert "weight_scope" not in template(workload, target).space.knobs
    assert "weight_scope" in template(ops.dense((9, 128), (512, 128))).space.knobs


def test_a_gpu_reports_its_image_limit_and_keeps_to_it():
    native = opencl._native_devices()[0]
    names = "name version platform driver_version global_mem_size max_mem_alloc_size"
    names += " max_compute_units max_work_group_size local_mem_size"
    gpu = SimpleNamespace(**{name: getattr(native, name) for name in names.split()}, extensions="")
    gpu.type, gpu.image2d_max_width, gpu.image2d_max_height = pyopencl.device_type.GPU, 8192, 4096
    for gpu.image_support, side in (False, 0), (True, 4096):
        assert (probed := opencl._describe(0, gpu).target).max_texture_side == side
    asked = Target("opencl -texture_spatial_limit=9999")
    assert devices.completed(asked, probed).max_texture_side == 4096
    with pytest.raises(DeviceError, match="has no 1×1000000 images"):
        device = devices.open_device(devices.require_device(GPU)[1])
        device.allocate_for(Texture((10**6, 1, 4), "float32"))


@pytest.mark.parametrize(("logged", "asked"), [(PHONE, PHONE_IMAGES), (PHONE_IMAGES, PHONE)])
def test_a_record_in_global_memory_serves_with_and_without_images(tmp_path, logged, asked):
    log = log_of(tmp_path, logged)
    assert "texture_spatial_limit" not in json.loads(log.read_text())["input"][0]
    selection = Lookup(DENSE, Target(asked), None, log_sources(log)).first()
    assert (selection.origin, selection.is_stale) == ("tuned", False)


def test_explain_shows_the_scope_and_an_export_does_without(tmp_path, cli):
    log = log_of(tmp_path, PHONE_IMAGES, **TEXTURE)
    flags = "--data", "9,70", "--weight", "21,70", "--logs", log, "--target", PHONE_IMAGES
    assert "texture: float32 (70, 6, 4) in texture memory" in cli("explain", "dense", *flags)[1]
    shown = json.loads(cli("explain", "dense", *flags, "--json")[1])
    assert shown["buffers"]["texture"]["scope"] == "texture"
    [entry] = export(DENSE, tmp_path / "out", PHONE_IMAGES, logs=log)["entries"]
    assert "image2d_t" not in (tmp_path / "out" / entry["source"]).read_text()


def test_a_kernel_packs_a_bound_weight_and_any_other():
    kernel = autotune.build(DENSE, IMAGES, template=NAME, config=template().default | TEXTURE)
    data, weight, bias = arrays = DENSE.make_inputs(np.random.default_rng(0))
    for result in kernel(*arrays), kernel.bind(weight=weight, bias=bias)(data):
        np.testing.assert_allclose(result, DENSE.reference(*arrays), atol=1e-4)


@pytest.mark.slow
def test_a_network_keeps_textures_in_its_cache_and_out_of_its_arena(tmp_path):
    graph = """(float[3, 8] x, float[5, 6] varying) => (float[3, 5] y) {
        h = Gemm<transB = 1>(x, weight)
        y = Gemm<transB = 1>(h, varying)
    }"""
    proto = networks.model(graph, weight=(6, 8))
    path = networks.saved(proto, tmp_path / "net.onnx")
    log = favouring(tmp_path / "a.log", proto, NAME, target=IMAGES, **TEXTURE)
    for _ in "compiled", "cached":
        model = autotune.compile(path, IMAGES, logs=log)
        assert [each.scope for each in model._schedule.buffers.values()].count("texture") == 2
        networks.assert_agrees(model, proto)


@pytest.mark.slow
def test_a_symbolic_network_keeps_textures_out_of_its_arena(tmp_path):
    graph = "(float[{0}, 6] x, float[5, 6] varying) => (float[{0}, 5] y) {{ {1} }}"
    fixed, proto = (
        networks.model(graph.format(rows, "y = Gemm<transB = 1>(x, varying)")) for rows in (64, "n")
    )
    log = favouring(tmp_path / "a.log", fixed, NAME, target=IMAGES, **TEXTURE)
    model = autotune.compile(proto, IMAGES, logs=log)
    assert "texture" in [each.scope for each in model._schedule.buffers.values()]
    tensors = {"x": ((70, 6), "float32"), "varying": ((5, 6), "float32")}
    networks.assert_agrees(model, proto, networks.inputs_for(tensors))
