"""A CPU may have units for products of narrow types. Each is a flag among a target's options."""

from typing import NamedTuple


class Unit(NamedTuple):
    title: str
    implied_by: str  # a pattern for `-mcpu` and `-mattr`, as LLVM spells them


UNITS = {
    "vnni": Unit(
        "VNNI",
        r"\+avx(512)?vnni\b|(cascade|cooper|ice|tiger|rocket|alder|raptor)lake|rapids|znver[4-9]",
    ),
    "amx": Unit("AMX", r"\+amx-bf16\b|rapids"),
    "bf16": Unit(
        "bfloat16 instructions",  # vdpbf16ps on x86, and bfmmla on AArch64
        r"\+(avx512)?bf16\b|cooperlake|rapids|znver[4-9]|neoverse-(v\d|n[2-9])",
    ),
    "dotprod": Unit("sdot", r"\+dotprod\b|neoverse|apple-m|cortex-(a55|a7[5-9]|a[57]\d\d|x\d)"),
}
