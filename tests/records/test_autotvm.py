import json
from random import Random

import pytest

from autotune import Error, Target, ops, read_log
from autotune.dispatch import Lookup, log_sources
from autotune.templates import template_classes, templates_for
from tests.logs import write_log
from tests.support import fault, outside_data

TENSORS = [["TENSOR", [1, 8, 14, 14], "float32"], ["TENSOR", [8, 2, 3, 3], "float32"]]
ENTITY = [
    *([f"tile_{axis}", "sp", [-1, 1, 2, 1]] for axis in "fyx"),
    ["auto_unroll_max_step", "ot", 256],
    ["unroll_explicit", "ot", 1],
]
DEPTHWISE = ops.conv2d((1, 8, 14, 14), (16, 1, 3, 3), padding=1, groups=8)


def format_2(target="cuda -model=v100", task="depthwise_conv2d_nchw.cuda"):
    arguments = [*TENSORS, [1, 1], [1, 1, 1, 1], [1, 1], "float32"]
    config = {"index": 0, "code_hash": None, "entity": ENTITY}
    described = {"input": [target, task, arguments, {}], "config": config}
    return json.dumps({**described, "result": [[1e-5, 3e-5], 0, 1, 1], "version": 0.2})


def format_1(*dilation):
    arguments = [*TENSORS, [1, 1], [1, 1], *dilation, "float32"]
    config = {"i": 0, "t": "direct", "c": None, "e": ENTITY}
    described = ["cuda -model=v100", "topi_nn_depthwise_conv2d_nchw", arguments, {}, [], config]
    return json.dumps({"i": described, "r": [[1e-5, 3e-5], 0, 1, 1], "v": 0.1})


def tophub_targets():
    yield from (f"cuda -model={m}" for m in ("titanx", "1080ti", "tx2", "jetson-nano", "v100"))
    yield from ("rocm -model=gfx900", "rocm -model=gfx906", "vulkan -model=v1000")
    yield from ("llvm -mcpu=skylake-avx512", "opencl -model=1080ti", "opencl -model=gfx900")
    yield from ("opencl -device=mali -model=rk3399", "opencl -model=rk3399 -device=mali")
    yield "opencl -device=intel_graphics -model=unknown"
    for keys in "opencl,gpu", "adreno,opencl,gpu -device=adreno":
        limits = "-max_num_threads=256 -texture_spatial_limit=16384 -thread_warp_size=1"
        yield f"opencl -keys={keys} {limits}"
    for model in "sim", "ultra96", "pynq_1x16_i8w8a32_15_15_18_17", "pynq_4x8_i8w8a32_15_16_16_18":
        yield f"ext_dev -device=vta -keys=cpu -model={model}"
    every = [(o, neon) for o in ("target", "mtriple") for neon in ("", " -mattr=+neon")]
    for model, triple, forms in [
        ("kirin970", "arm64-linux-android", every),
        ("snapdragon835", "arm64-linux-android", every),
        ("rk3399", "aarch64-linux-gnu", every),
        ("pynq", "armv7a-linux-eabi", every),
        ("bcm2837", "armv7l-linux-gnueabihf", every[:2] + every[3:]),
        ("ultra96", "aarch64-linux-gnu", every[1::2]),
        ("vtacpu", "armv7a-linux-eabi", every[::2]),
    ]:
        yield from (f"llvm -device=arm_cpu -model={model} -{o}={triple}{n}" for o, n in forms)
    yield from (f"llvm -device=arm_cpu -model={model}" for model in ("pynq", "ultra96"))


@pytest.mark.filterwarnings("error")
def test_all_of_tophubs_targets_are_read(tmp_path):
    records = read_log(write_log(tmp_path / "a.log", *map(format_2, set(tophub_targets()))))
    assert len(records) == 45
    assert sum("mtriple" in r.target.options for r in records if r.target.kind.name == "llvm") == 23


@pytest.mark.parametrize("line", [format_2(), format_1(), format_1([1, 1])], ids=["2", "1a", "1b"])
@pytest.mark.parametrize(("target", "origin"), [("cuda -model=v100", "tuned"), ("mali", "adapted")])
def test_autotvms_records_are_used(tmp_path, line, target, origin):
    log = write_log(tmp_path / "a.log", line)
    [record] = read_log(log)
    assert (record.workload, record.seconds) == (DEPTHWISE, pytest.approx(2e-5))
    selection = Lookup(DEPTHWISE, Target(target), None, log_sources(log)).first()
    assert (selection.origin, selection.config["tile_f"]) == (origin, [8, 1, 2, 1])


SIGNAL, IMAGE, VOLUME = (1, 4, 9), (1, 4, 9, 9), (1, 4, 9, 9, 9)
OTHER_TASKS = {
    "conv1d_nwc.cuda": (
        ops.conv1d(SIGNAL, (3, 9, 2), stride=2, padding=(1, 0), layout="NWC"),
        [[2], [1, 0], [1], "float32"],
    ),
    "conv3d_ncdhw.cuda": (
        ops.conv3d(VOLUME, (2, 2, 3, 3, 3), padding=1, groups=2),
        [[1] * 3, [1] * 6, [1] * 3, 2, "float32"],
    ),
    "conv2d_transpose_nchw.cuda": (
        ops.conv2d_transpose(IMAGE, (4, 2, 3, 3), stride=2, output_padding=(0, 1)),
        [[2, 2], [0] * 4, "float32", [0, 1]],
    ),
    "deformable_conv2d_nchw.cuda": (
        ops.deformable_conv2d(IMAGE, (1, 36, 7, 7), (2, 4, 3, 3)),
        [[1, 1], [0] * 4, [1, 1], 2, 1, "float32"],
    ),
    "correlation_nchw.cuda": (ops.correlation(IMAGE, stride2=2), [1, 4, 1, 2, [4] * 4, 1]),
    "dense_int8.cuda": (ops.dense((4, 8), (4, 8), dtype="int8"), [None, "int32"]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("task", OTHER_TASKS)
def test_a_record_that_no_template_can_use_is_passed_over_with_the_reason(tmp_path, task):
    (workload, options), line = OTHER_TASKS[task], json.loads(format_2(task=task))
    line["input"][2] = [["TENSOR", *tensor] for tensor in workload.inputs.values()] + options
    log = write_log(tmp_path / "a.log", json.dumps(line), format_2(task=task))
    known, malformed = read_log(log)
    assert known.operator_names == (workload.op, task) and malformed.operator_names == (task,)
    lookup = Lookup(workload, Target("cuda -model=v100"), None, log_sources(log))
    assert lookup.first().origin == "default"
    assert lookup.passed_over == [f"{log}:1: the template {task} is not on offer here"]


def test_tophubs_transposed_convolutions_are_understood():
    records = read_log(outside_data("tophub/cuda_v0.10.log"))
    names = [record.operator_names[0] for record in records if "transpose" in record.template]
    malformed = "conv2d_transpose_nchw.cuda"  # its output padding is inside its weight
    assert sorted(names) == ["conv1d_transpose", *["conv2d_transpose"] * 13, malformed]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "count"),
    [("cuda_v0.10", 825), ("cuda_v0.07", 688), ("mali_v0.06", 528), ("opencl_v0.04", 97)],
)
def test_tophub_is_read_whole(name, count):
    assert len(read_log(outside_data(f"tophub/{name}.log"))) == count


@pytest.mark.slow
def test_tophubs_configs_give_valid_plans_and_right_answers():
    records = read_log(outside_data("tophub/cuda_v0.10.log"))
    ours = [record for record in records if record.template in template_classes()]
    assert len(ours) == 792
    fitted = {}
    for record in ours:
        [template] = templates_for(record.workload, record.target, record.template)
        config = template.project(record.config)
        assert template.is_valid(config)
        if record.workload.flops < 2e7:
            fitted.setdefault(record.template, []).append((record.workload, config))
    assert len(fitted) == 3
    for name, small in fitted.items():
        for workload, config in Random(0).sample(small, 2):
            assert fault(workload, "opencl -device=gpu", name, config) is None


@pytest.mark.parametrize(
    "target",
    [
        "cuda -keys=cuda,gpu -arch=sm_70 -l2_cache_size_bytes=6291456 -model=v100",
        "cuda -model=v100 -link-params=0 -mattr=+ptx70 -host='llvm -fast-math=1'",
        "opencl -keys=opencl,gpu -max_function_args=128 -model=v100",
    ],
)
@pytest.mark.filterwarnings("error")
def test_options_of_a_later_tvm_are_read_past_but_a_typed_target_is_checked(tmp_path, target):
    [record] = read_log(write_log(tmp_path / "late.log", format_2(target)))
    assert (record.target.model, record.workload) == ("v100", DEPTHWISE) and target in record.text
    with pytest.raises(Error, match=r"unknown .* option"):
        Target(target)
