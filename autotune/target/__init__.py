"""A target says which kind of device to generate code for, and within which limits."""

from autotune.target.kinds import register_kind
from autotune.target.target import Target, TargetLike

__all__ = ["Target", "TargetLike", "register_kind"]
