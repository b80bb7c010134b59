"""Targets with a CPU's units for narrow types. Any processor runs them, in plain C."""

EMULATED_BF16 = "llvm -emulate=1 -vector_width=16 -vnni=1 -bf16=1 -amx=0"  # as on Zen 4
EMULATED_AMX = "llvm -emulate=1 -vector_width=16 -vnni=1 -bf16=1 -amx=1"  # as on Sapphire Rapids
