"""What the cache keeps of a model, and under which names."""

import os
import pickle
from dataclasses import replace

import numpy as np
import onnx
import pytest

import autotune
from autotune import Error, Target, ops, paths
from autotune.graph.packing import packed_names, source_of
from autotune.graph.source import Source
from autotune.runtime import serialization
from autotune.templates import render, templates_for
from tests.graph import networks
from tests.graph.networks import ANY_CPU, ANY_GPU, assert_agrees

pytestmark = pytest.mark.usefixtures("shared_kernels")


def names(workload, target=ANY_CPU, weight="w", **knobs):
    template = templates_for(workload, Target(target))[0]
    program = template.program(template.default | knobs)
    return packed_names(program, template.target, weight), program.constants


def test_weights_of_one_shape_that_are_packed_otherwise_have_other_names():
    layer = ops.deformable_conv2d((1, 256, 4, 4), (1, 18, 4, 4), (32, 256, 3, 3), padding=1)
    made = [
        names(layer, depth=128),
        names(layer, depth=256),
        names(layer, depth=128, weight="other"),
        names(layer, f"{ANY_CPU} -mcpu=znver3", depth=128),
    ]
    assert all(tensors == made[0][1] for _, tensors in made)
    assert len({each["packed"] for each, _ in made}) == len(made)


def test_the_datas_size_and_the_epilogue_are_not_in_the_name():
    plain, other = ops.dense((40, 32), (48, 32)), ops.dense((70, 32), (48, 32), activation="gelu")
    assert names(plain) == names(other) != ({}, {})


def test_a_kernels_source_is_all_that_it_can_reach():
    source = """
        #define WIDE 11
        #define NARROW (WIDE - 12)
        #define ROWS 13
        typedef struct { float x[14]; } pair;
        typedef struct { float x[15]; } unused;
        TABLE int places[] = {16, NARROW};
        #if defined(__AVX2__) && 17
        FUNCTION int place(int i) { pair p; return places[i] + 18; }
        #endif
        FUNCTION int other(void) {
        #define LEAKED 19
            return ROWS + 20;
        }
        int unrecognised(void) { return 21; }
        KERNEL(22, 1, 1)
        pack(float *out) { if (out) { out[place(0)] = LEAKED + 23; } }  // 24
        KERNEL run(float *out) { out[ROWS] = other() + 25; }
    """
    kept = source_of(source, {"pack"})
    assert [n for n in range(11, 26) if str(n) not in kept] == [13, 15, 20, 24, 25]
    pasting = source.replace("WIDE - 12", "RO ## WS")
    assert source_of(pasting, {"pack"}) == pasting


@pytest.mark.parametrize("target", [ANY_CPU, f"{ANY_GPU} -libs=cudnn,cublas"])
@pytest.mark.parametrize("name", networks.STRUCTURES)
def test_a_schedule_comes_back_from_json_as_it_was(name, target):
    schedule, _ = networks.compiler(networks.STRUCTURES[name](), target).schedule({})
    loaded = serialization.loads(serialization.dumps(schedule))
    assert loaded == schedule and repr(loaded) == repr(schedule)
    assert loaded != replace(schedule, arena_bytes=schedule.arena_bytes + 1)


def test_a_cached_compile_unpickles_nothing(tmp_path, monkeypatch):
    path = networks.saved(proto := networks.layers(), tmp_path / "m.onnx")
    for _ in range(2):
        render._ENVIRONMENT.cache.clear()  # so that the templates come from the disk
        networks.compiler(proto).schedule({})
        model = autotune.compile(path, "llvm")
        for name in "load", "loads", "Unpickler":
            monkeypatch.setattr(pickle, name, None)
    monkeypatch.setattr(Source, "read", None)
    assert autotune.compile(path, "llvm").workloads == model.workloads


def test_a_model_in_memory_leaves_no_weights_on_disk():
    proto = networks.padded_layers()
    model = autotune.compile(proto, "llvm", shapes={"x": (2, 32)})
    assert_agrees(model, proto, {"x": np.ones((3, 32), np.float32)})
    files = [*paths.cache().glob("*/*")]
    assert files and not (paths.cache() / "models").exists()
    bias = proto.graph.initializer[1].raw_data
    assert not any(bias in file.read_bytes() for file in files)


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_model_takes_no_new_size_once_its_weight_file_has_changed(tmp_path, is_cached):
    external = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    path = networks.saved(networks.padded_layers(), tmp_path / "m.onnx", **external)
    old, weights = onnx.load(path), tmp_path / "weights"
    for _ in range(1 + is_cached):
        model = autotune.compile(path, "llvm", shapes={"x": (2, 32)})
    before = weights.stat()
    (-np.fromfile(weights, np.float32)).tofile(weights)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_agrees(autotune.compile(path, "llvm", shapes={"x": (3, 32)}), onnx.load(path))
    assert_agrees(model, old)
    with pytest.raises(Error, match="weights has changed"):
        model(np.ones((3, 32), np.float32))
    assert Source(path).files == [path, weights]


def test_a_write_through_a_map_of_the_weight_file_is_seen(tmp_path):
    """Only the first write to a page changes the file's times."""
    external = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    path = networks.saved(networks.padded_layers(), tmp_path / "m.onnx", **external)
    weights = np.memmap(tmp_path / "weights", np.float32)
    for _ in range(2):
        weights *= -1
        model = autotune.compile(path, "llvm", shapes={"x": (2, 32)})
        assert_agrees(model, onnx.load(path))
    weights *= -1
    with pytest.raises(Error, match="weights has changed"):
        model(np.ones((3, 32), np.float32))


def test_the_precision_is_part_of_a_models_name(tmp_path, monkeypatch):
    autotune.compile(path := networks.saved(networks.layers(), tmp_path / "m.onnx"), "llvm")
    reads, read = [], Source.read
    monkeypatch.setattr(Source, "read", lambda *given: reads.append(given) or read(*given))
    autotune.compile(path, "llvm", precision="exact")
    assert len(reads) == 1
    with pytest.raises(Error, match="precision"):
        autotune.compile(path, "llvm", precision="fast")
