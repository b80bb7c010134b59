"""Targets with a CPU's units for narrow types. Any processor runs them, in plain C."""

from autotune.templates import template_classes

EMULATED_BF16 = "llvm -emulate=1 -vector_width=16 -vnni=1 -bf16=1 -amx=0"  # as on Zen 4
EMULATED_AMX = "llvm -emulate=1 -vector_width=16 -vnni=1 -bf16=1 -amx=1"  # as on Sapphire Rapids
# This maps the name of each template that needs a unit to that unit.
UNIT_TEMPLATES = {
    name: unit for name, each in template_classes().items() if (unit := getattr(each, "unit", None))
}
