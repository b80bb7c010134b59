import json
import os
import pickle
import threading

import pytest

from autotune import Error, Target, devices, ops, register_kind
from autotune.target import gpus
from autotune.target.kinds import KINDS
from autotune.templates import templates_for
from tests.logs import CONV


@pytest.fixture
def kind():
    options = {"fast": bool, "lanes": int, "units": list[int], "sizes": dict[str, int], "note": str}
    yield register_kind("npu", device_type=12, keys=["npu"], options=options, defaults={"lanes": 4})
    del KINDS["npu"]


def test_the_canonical_string_is_tvms():
    expected = "cuda -keys=cuda,gpu -max_num_threads=1024 -model=1080ti -thread_warp_size=32"
    spellings = [
        "cuda -model=1080ti",
        "cuda --model 1080ti -tag=x",
        {"kind": "cuda", "model": "1080ti"},
    ]
    assert {str(Target(each)) for each in [*spellings, json.dumps(spellings[-1])]} == {expected}


@pytest.mark.parametrize("name", list(KINDS))
def test_every_kind_round_trips(name):
    target = Target(f"{name} -libs=a,b -system-lib")
    assert Target(str(target)) == target == pickle.loads(pickle.dumps(target))
    assert (target.kind.name, target.libs, target.model) == (name, ["a", "b"], "unknown")


def test_keys_are_the_given_ones_then_the_device_then_the_defaults():
    assert Target("opencl -device=mali -keys=x,gpu").keys == ("x", "gpu", "mali", "opencl")
    assert Target("intel_graphics").warp_size == 16
    assert Target("adreno -model=a") == Target("opencl -device=adreno -model=a")


def test_a_registered_kind_has_typed_options_that_round_trip(kind):
    given = {"fast": True, "units": [1, 2], "sizes": {"a b": 3}, "note": "it's -x=1"}
    target = Target(
        {"kind": "npu", **given, "target_host": {"kind": "llvm", "mattr": ["+a", "+b"]}}
    )
    again = Target(str(target))
    assert again.options == target.options
    assert (again.options["lanes"], again.options["units"]) == (4, (1, 2))
    assert again.options["target_host"].options["mattr"] == ("+a", "+b")
    composite = Target({"kind": "composite", "devices": ["cuda", {"kind": "opencl"}]})
    assert Target(str(composite)).options["devices"] == (Target("cuda"), Target("opencl"))


def test_the_attribute_of_highest_priority_stands(kind):
    for value, priority in ("low", 5), ("high", 20), ("middle", 10):
        kind.set_attribute("colour", value, priority)
    assert kind.attribute("colour") == "high"
    with pytest.raises(Error, match="already set at priority 20"):
        kind.set_attribute("colour", "tie", 20)


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        ("cdua", "did you mean 'cuda'"),
        ("cuda -modle=x", "did you mean 'model'"),
        ("cuda -model=a -model=b", "twice"),
        ("cuda -model=", "expected -option=value"),
        ("cuda -model", "takes str"),
        ("cuda -max_num_threads=many", "takes int"),
        ("cuda -max_num_threads=0", "at least 1"),
        ("vulkan -thread_warp_size=32", "unknown vulkan option"),
        ({"model": "x"}, 'needs a "kind"'),
        ({"kind": "cuda", "max_num_threads": True}, "takes int"),
        ({"kind": "cuda", "target_host": {"kind": "llvm", "mcpuu": "x"}}, "did you mean 'mcpu'"),
        ('{"kind": ', "cannot read"),
        (3, "a string, a dict or a Target"),
    ],
)
def test_a_wrong_target_is_refused_with_its_cause(description, cause):
    with pytest.raises(Error, match=cause):
        Target(description)


def test_a_scope_nests_and_belongs_to_its_thread():
    seen = []
    with Target("rocm") as outer:
        with Target("cuda -model=v100") as inner:
            thread = threading.Thread(target=lambda: seen.append(Target.current()))
            thread.start()
            thread.join()
            assert devices.place(None).target == inner
        assert Target.current() == outer
    assert seen == [None] and Target.current() is None


def test_a_bare_target_is_completed_by_its_device_and_a_model_is_taken_as_written():
    target, info = devices.require_device("opencl -max_num_threads=8")
    assert (target.model, target.max_threads) == (info.target.model, 8)
    assert target.max_shared_bytes == info.target.max_shared_bytes
    assert devices.place("opencl -model=x") == devices.Placement(Target("opencl -model=x"), None)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("cuda -model=h100", ("sm_90", 132, 227, 32)),
        ("cuda -model=h100-pcie", ("sm_90", 114, 227, 32)),
        ("cuda -model=A100-SXM4-40GB", ("sm_80", 108, 163, 32)),
        ("cuda -model=a100 -arch=sm_75 -compute_units=7", ("sm_75", 7, 64, 32)),
        ("nvptx -model=rtx4090", ("sm_89", 128, 99, 32)),
        ("cuda -model=gtx-1080-ti", ("sm_61", 28, 48, 32)),
        ("rocm -model=mi300x", ("gfx942", 304, 64, 64)),
        ("rocm -model=radeon-rx-7900-xtx", ("gfx1100", 48, 64, 32)),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_common_gpu_is_known_by_its_short_name(target, expected):
    target = devices.place(target).target
    shared = target.max_total_shared_bytes // 1024
    assert (target.architecture, target.compute_units, shared, target.warp_size) == expected
    assert target.max_shared_bytes == (65536 if target.kind.name == "rocm" else 49152)


@pytest.mark.parametrize(
    ("target", "warning"),
    [
        (
            "cuda -model=h1000",
            "h1000 is unknown, so it gets 64 multiprocessors and no tensor cores",
        ),
        ("cuda -model=mi300x", "give -arch and -compute_units"),
        ("cuda -model=h100 -arch=hopper", "-arch=hopper is unknown"),
        ("cuda -model=h100 -arch=sm_91", "-arch=sm_91 is unknown"),
        ("rocm -model=mi210 -mcpu=sm_90", "go like gfx90a"),
    ],
)
def test_an_unknown_model_or_architecture_is_pointed_out(target, warning):
    with pytest.warns(match=warning):
        devices.place(target)


def test_templates_are_chosen_by_key():
    keys = [{t.key for t in templates_for(CONV, Target(n))} for n in ("opencl -device=cpu", "mali")]
    assert keys == [{"cpu"}, {"gpu"}]


def test_what_has_no_backend_says_so():
    with pytest.raises(Error, match="vulkan has no backend"):
        templates_for(ops.softmax((2, 2)), Target("vulkan"))
    with pytest.raises(Error, match="ROCm"):
        devices.require_device("rocm")
    with pytest.raises(Error, match=r"no device 'opencl:99' for opencl. Devices here: .*opencl:0"):
        devices.require_device("opencl", "opencl:99")
    with pytest.warns(match="-libs=cblas is left out: cuda takes cublas, cudnn"):
        assert devices.place("cuda -model=v100 -libs=cblas,cudnn").target.libs == ["cudnn"]


@pytest.mark.parametrize("kind", ["cuda", "nvptx", "rocm", "opencl"])
def test_a_printed_target_names_the_same_gpu(kind):
    def facts(target):
        limits = target.max_threads, target.max_total_shared_bytes, target.compute_units
        return target, target.architecture, target.warp_size, *limits

    written = [f"{kind} -model={model}" for model in gpus.MODELS]
    if kind != "opencl":
        written += [f"{kind} -mcpu={gpu.architecture}" for gpu in gpus.MODELS.values()]
    for target in map(Target, written):
        assert facts(Target(str(target))) == facts(target)


def test_what_is_written_overrules_the_model():
    target = Target("rocm -model=7900xtx -mcpu=gfx1101 -thread_warp_size=64")
    assert (target.architecture, target.warp_size) == ("gfx1101", 64)


@pytest.mark.parametrize(
    ("present", "wanted", "chosen"),
    [
        (["cpu"], "opencl -device=mali", None),
        (["cpu"], "intel_graphics", None),
        (["cpu"], "opencl -device=gpu", "cpu"),
        (["NVIDIA T4"], "adreno", None),
        (["NVIDIA T4"], "opencl -device=cpu", None),
        (["NVIDIA T4", "Mali-G76", "cpu"], "bifrost", "Mali-G76"),
        (["NVIDIA T4", "Intel(R) Arc(TM) A770"], "intel_graphics", "Intel(R) Arc(TM) A770"),
    ],
)
def test_a_family_takes_limits_only_from_one_of_its_own(present, wanted, chosen, monkeypatch):
    def described(name):
        kind = "cpu" if name == "cpu" else "gpu"
        target = Target(f"opencl -device={kind} -model=here -max_num_threads=4096")
        return devices.DeviceInfo("opencl:0", name, "", "", target, 1, 1)

    monkeypatch.setattr(devices, "discover", lambda _: (list(map(described, present)), ""))
    placed = devices.place(wanted)
    assert (placed.info and placed.info.name) == chosen
    assert placed.target.max_threads == (4096 if chosen else 256)


def test_another_architecture_takes_nothing_from_this_processor():
    for machine in "x86_64", "aarch64":
        placed = devices.place(f"llvm -mtriple={machine}-linux-gnu")
        is_ours = machine == os.uname().machine
        assert bool(placed.info) == ("compute_units" in placed.target.options) == is_ours
