"""A model with bfloat16 between its layers, as a saved file and as a C library."""

import numpy as np
import pytest

import autotune
from autotune.dispatch import log_sources
from autotune.export.model import export_model
from autotune.graph.numerics import Numerics
from autotune.measure.mismatch import mismatch
from tests.export import networks, projects
from tests.graph.networks import expected, inputs_for, model, saved
from tests.units import EMULATED_BF16

pytestmark = pytest.mark.slow


def layers(rows):
    graph = f"(float[{rows}, 256] x) => (y) {{ a = MatMul(x, w) y = MatMul(a, w) }}"
    return model(graph, w=(256, 256))


def test_it_is_saved(tmp_path):
    compiled = autotune.compile(layers("n"), EMULATED_BF16, precision="bfloat16")
    assert compiled._schedule.values["a"].dtype == "bfloat16"
    compiled.save(path := tmp_path / "layers.autotune")
    inputs = inputs_for({"x": ((5, 256), "float32")})
    np.testing.assert_array_equal(autotune.load(path)(**inputs), compiled(**inputs))


def test_it_is_exported(tmp_path):
    path, project = saved(proto := layers(9), tmp_path / "layers.onnx"), tmp_path / "project"
    sources, numerics = log_sources(None), Numerics("bfloat16")
    export_model(path, project, EMULATED_BF16, None, sources, {}, "tuned", None, numerics)
    inputs = networks.write_inputs(project, tmp_path)
    sample = projects.build(project, projects.clang_option()) / "sample"
    projects.succeeds(sample, tmp_path, "--trace")
    found = {
        each["name"]: np.fromfile(tmp_path / each["file"], each["dtype"]).reshape(each["shape"])
        for each in networks.manifest_of(project)["stored"]
    }
    assert found["a"].dtype == "bfloat16"
    assert mismatch(found["y"], expected(proto, inputs)["y"], 1e-2) is None
