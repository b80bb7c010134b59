"""The registry of target kinds holds the options that each accepts and the rules that it has."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args, get_origin

from autotune.errors import Error, unknown
from autotune.target.units import UNITS

TARGET = "target"  # An option of this type holds another target.


@dataclass(frozen=True, eq=False)
class Kind:
    name: str
    device_type: int  # This is DLPack's number for the device.
    default_keys: tuple[str, ...]
    options: Mapping[str, Any]  # This maps each option's name to its type.
    defaults: Mapping[str, Any]
    _attributes: dict[str, tuple[int, Any]] = field(default_factory=dict, repr=False)

    def attribute(self, name: str, default: Any = None) -> Any:
        return self._attributes[name][1] if name in self._attributes else default

    def set_attribute(self, name: str, value: Any, priority: int = 10) -> None:
        """Set an attribute. The value with the highest priority wins, and a tie is an error."""
        held = self._attributes.get(name)
        if held and held[0] == priority:
            raise Error(f"{name} of {self.name} is already set at priority {priority}")
        if not held or held[0] < priority:
            self._attributes[name] = (priority, value)


KINDS: dict[str, Kind] = {}

_COMMON: dict[str, Any] = {
    **{"keys": list[str], "tag": str, "device": str, "model": str, "libs": list[str]},
    **{"host": TARGET, "target_host": TARGET, "from_device": int, "system-lib": bool},
}


def register_kind(
    name: str,
    *,
    device_type: int,
    keys: Sequence[str] = (),
    options: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> Kind:
    """Add a kind of target. `options` maps names to bool, int, str, list[...] or dict[str, ...]."""
    if not isinstance(name, str) or not re.fullmatch(r"\w+", name):
        raise Error(f"a kind's name is letters, digits and underscores, not {name!r}")
    if name in KINDS:
        raise Error(f"the target kind {name} is already registered")
    schema = {**_COMMON, **(options or {})}
    for option, option_type in schema.items():
        if not _is_option_type(option_type):
            raise Error(f"the option {option} needs a type such as int, str or list[str]")
    if extra := (defaults or {}).keys() - schema.keys():
        raise unknown(f"{name} option", min(extra, key=str), schema)
    KINDS[name] = Kind(name, device_type, tuple(keys), schema, dict(defaults or {}))
    return KINDS[name]


def _is_option_type(option_type: Any) -> bool:
    if get_origin(option_type) in (list, dict):
        return _is_option_type(get_args(option_type)[-1])
    return option_type in (bool, int, str, TARGET)


# A log keeps our own options beside its target string, which TVM must be able to parse.
OWN_OPTIONS = {
    **dict.fromkeys(["compute_units", "vector_width", "max_shared_memory_per_block"], int),
    "vector_registers": int,
    **dict.fromkeys([*UNITS, "emulate"], bool),
}

_THREADS = {"max_num_threads": int}
_GPU = {**_THREADS, **OWN_OPTIONS, "thread_warp_size": int, "max_threads_per_block": int}
_CUDA = {"mcpu": str, "arch": str, "registers_per_block": int}
_LLVM = {"mcpu": str, "mtriple": str}
_NVIDIA = {"max_num_threads": 1024, "thread_warp_size": 32}
_256 = {"max_num_threads": 256}

# fmt: off
_BUILT_IN: list[tuple[str, int, str, Mapping[str, Any], Mapping[str, Any]]] = [
    # name, device type, keys, options, defaults
    ("cuda",        2,  "cuda gpu",    _GPU | _CUDA, _NVIDIA),
    ("nvptx",       2,  "cuda gpu",    _GPU | _LLVM,
     {**_NVIDIA, "mcpu": "sm_20", "mtriple": "nvptx64-nvidia-cuda"}),
    ("rocm",        10, "rocm gpu",    _GPU | _LLVM,
     {**_256, "thread_warp_size": 64, "mcpu": "gfx900", "mtriple": "amdgcn-amd-amdhsa-hcc"}),
    ("opencl",      4,  "opencl gpu",  _GPU | {"texture_spatial_limit": int}, _256),
    ("vulkan",      7,  "vulkan gpu",  _THREADS, _256),
    ("metal",       8,  "metal gpu",   _THREADS, _256),
    ("webgpu",      15, "webgpu gpu",  _THREADS, _256),
    ("llvm",        1,  "cpu",
     {**_LLVM, **OWN_OPTIONS, "mattr": list[str], "mfloat-abi": str, "runtime": str}, {}),
    ("c",           1,  "cpu",         {"mcpu": str, "runtime": str}, {}),
    ("sdaccel",     4,  "sdaccel hls", {}, {}),
    ("aocl",        5,  "aocl hls",    {}, {}),
    ("aocl_sw_emu", 5,  "aocl hls",    {}, {}),
    ("hexagon",     14, "hexagon",
     {**_LLVM, "mattr": list[str], "llvm-options": list[str]}, {}),
    ("micro_dev",   13, "micro_dev",   {}, {}),
    ("stackvm",     1,  "",            {}, {}),
    ("hybrid",      1,  "",            {}, {}),
    ("ext_dev",     12, "",            {}, {}),
    ("composite",   1,  "",            {"devices": list[TARGET]}, {}),  # type: ignore[valid-type]
]

# Templates and devices look up these rules. A kind with no dialect has no backend.
_RULES: dict[str, tuple[Any, ...]] = {
    #                          cuda     nvptx    rocm     opencl
    "dialect":                ("cuda",  "cuda",  "hip",   "opencl"),
    "backend":                ("cuda",  "cuda",  "hip",   "opencl"),
    "architectures":          ("sm_",   "sm_",   "gfx",   "sm_|gfx"),  # how their names start
    "shared_bytes":           (49152,   49152,   65536,   16384),  # unless the target says
    "unroll_explicit":        ((0, 1),  (1,),    (1,),    (0, 1)),
    "partial_reduce_threads": (32,      32,      32,      16),  # on each of two axes
    "shuffle_bits":           ((16, 32, 64), (32,), (32,), ()),
    "tensor_cores":           (True,    False,   False,   False),
}
# fmt: on

for _name, _device_type, _keys, _options, _defaults in _BUILT_IN:
    register_kind(
        _name, device_type=_device_type, keys=_keys.split(), options=_options, defaults=_defaults
    )
for _rule, _values in _RULES.items():
    for _name, _value in zip(("cuda", "nvptx", "rocm", "opencl"), _values, strict=True):
        KINDS[_name].set_attribute(_rule, _value)
    # The processor's own backend compiles OpenCL C too.
    KINDS["llvm"].set_attribute(_rule, "llvm" if _rule == "backend" else _values[-1])

# `-libs` takes these names, which are modules of devices/libraries/.
_LIBRARIES = {
    **dict.fromkeys(("cuda", "nvptx"), ("cublas", "cudnn")),
    **{"rocm": ("rocblas",), "opencl": ("clblast",), "llvm": ("cblas",)},
}
for _name, _value in _LIBRARIES.items():
    KINDS[_name].set_attribute("libraries", _value)

PRESETS: dict[str, dict[str, Any]] = {
    "mali": {"kind": "opencl", "device": "mali"},
    "bifrost": {"kind": "opencl", "device": "bifrost"},
    "adreno": {"kind": "opencl", "device": "adreno"},
    "intel_graphics": {"kind": "opencl", "device": "intel_graphics", "thread_warp_size": 16},
}
