import platform
from dataclasses import replace

import pytest

from autotune import Target, devices, ops
from autotune.bench.runner import empty_run
from autotune.devices import host
from autotune.devices.llvm import device, instructions
from autotune.errors import DeviceError
from autotune.templates import templates_for

RAPIDS = ["avx", "avx512f", "avx512_vnni", "avx512_bf16", "amx_tile", "amx_bf16", "amx_int8"]
NEEDS_AMX = {"architecture": "x86_64", "instructions": ["amx_bf16", "avx512f"]}

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it pretends to be a Xeon")


def pretend(monkeypatch, features, answer):
    asked = []
    monkeypatch.setattr(host, "features", lambda: features)
    monkeypatch.setattr(host, "_syscall", lambda *numbers: asked.append(numbers) or answer)
    return asked


@pytest.mark.parametrize(
    ("written", "units"),
    [
        ("-mcpu=znver3", ""),
        ("-mcpu=icelake-server", "vnni"),
        ("-mcpu=znver4", "bf16 vnni"),
        ("-mcpu=emeraldrapids", "amx bf16 vnni"),
        ("-mcpu=sapphirerapids -amx=0", "bf16 vnni"),
        ("-mcpu=cortex-a72", ""),
        ("-mcpu=neoverse-n1", "dotprod"),
        ("-mcpu=neoverse-v1", "bf16 dotprod"),
        ("-mattr=+dotprod", "dotprod"),
    ],
)
def test_a_processors_name_implies_its_units(written, units):
    assert sorted(Target(f"llvm {written}").units) == units.split()


@on_x86
def test_amx_is_a_unit_only_once_linux_has_allowed_it(monkeypatch):
    asked = pretend(monkeypatch, RAPIDS, 0)
    [allowed] = device.present()
    assert allowed.target.units == {"vnni", "bf16", "amx"} and asked == [(158, 0x1023, 18)]
    assert device.misfit(allowed, NEEDS_AMX) is None

    pretend(monkeypatch, RAPIDS, -1)
    [refused] = device.present()
    assert refused.target.units == {"vnni", "bf16"}
    assert "does not let this process use AMX" in device.misfit(refused, NEEDS_AMX)
    assert device.misfit(refused, NEEDS_AMX | {"instructions": ["avx512f"]}) is None
    with pytest.raises(DeviceError, match="does not let this process use AMX"):
        device.LlvmDevice(allowed)


@on_x86
def test_a_processor_without_amx_is_not_asked_and_says_what_it_lacks(monkeypatch):
    asked = pretend(monkeypatch, RAPIDS[:3], 0)
    [info] = device.present()
    assert info.target.units == {"vnni"} and not asked
    assert device.misfit(info, NEEDS_AMX) == "it lacks the instructions amx_bf16"


def test_only_a_unit_that_a_kernel_really_uses_is_needed():
    source, rapids = '__asm__("tdpbf16ps %tmm4, %tmm2, %tmm0");', "llvm -mcpu=sapphirerapids"
    assert instructions.in_assembly(source, Target(rapids)) == {"AMX_BF16"}
    assert not instructions.in_assembly("*acc += a * b;", Target(rapids))
    assert not instructions.in_assembly(source, Target(f"{rapids} -emulate=1"))


def test_a_unit_that_only_the_processors_name_implies_may_be_missing(monkeypatch):
    [info] = device.present()
    refused = replace(info, target=Target("llvm -model=xeon -vector_width=16 -vnni=1 -bf16=1"))
    monkeypatch.setattr(devices, "discover", lambda backend: ([refused], ""))
    monkeypatch.setattr("autotune.devices.llvm.require_runnable", lambda target: None)
    assert devices.require_device("llvm -mcpu=sapphirerapids")[0].units == {"vnni", "bf16"}
    with pytest.raises(DeviceError, match="has no AMX"):
        devices.require_device("llvm -mcpu=sapphirerapids -amx=1")


def test_an_emulated_run_is_of_another_machine():
    [info] = device.present()
    real, emulated = (empty_run(Target(f"llvm -emulate={n}"), info).device for n in (0, 1))
    assert real.name == info.name != emulated.name


def test_an_emulated_target_has_just_the_units_that_it_names():
    rapids = Target("llvm -model=xeon -vector_width=16 -vnni=1 -bf16=1 -amx=1")
    assert devices.completed(Target("llvm -bf16=1 -emulate=1"), rapids).units == {"bf16"}
    milan = Target("llvm -model=epyc -vector_width=8")
    tiles = devices.completed(Target("llvm -amx=1 -emulate=1"), milan)
    layer = ops.dense((64, 64), (64, 64), precision="bfloat16")
    assert templates_for(layer, tiles)[0].name == "dense_amx.cpu"
