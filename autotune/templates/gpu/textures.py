"""The knob weight_scope can pack a GEMM's weight into an OpenCL image."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from autotune.errors import InvalidConfig
from autotune.extent import is_symbolic
from autotune.plan import Plan
from autotune.space import Config, Space
from autotune.templates.gpu.gemm import Operand, W
from autotune.templates.gpu.mainloop_simt import SimtMainloop
from autotune.templates.template import ceil_div
from autotune.tensor import Texture


class Textured(SimtMainloop[W]):
    """The image has a row for each k. A texel holds four lines of one problem of the batch.

    The operator's file defines weight_index(batch, line, k), for the weight as it is given.
    """

    optional_knobs: ClassVar[Config] = {"weight_scope": "global"}

    def knobs(self) -> Space:
        space = super().knobs()
        fits = max(self._texture.shape[:2]) <= self.target.max_texture_side
        if fits and self.workload.dtype in ("float32", "float16"):
            space.knobs |= Space(weight_scope=["global", "texture"]).knobs
        return space

    def candidates(self) -> Iterator[Config]:
        return map(self.translated, super().candidates())

    def plan(self, config: Config) -> Plan:
        if config.get("weight_scope") != "texture":
            return super().plan(config)
        if is_symbolic(self._texture.shape):
            raise InvalidConfig("a texture needs a weight of a fixed size")
        plan = self._reading_texture.plan(config | self.optional_knobs)
        packing = self.elementwise("to_texture", ("weight", "texture"), self._texture.size // 4)
        return replace(plan, constants={"texture": self._texture}, packing=(packing,))

    @property
    def _is_left(self) -> bool:
        """The weight is operand A if the data is B."""
        return self.matrices.b.buffer == "data"

    @cached_property
    def _texture(self) -> Texture:
        batch, m, n, k, *_ = self.matrices.gemm
        lines = m if self._is_left else n
        return Texture((k, batch * ceil_div(lines, 4), 4), self.workload.dtype)

    @cached_property
    def _reading_texture(self) -> "Textured[W]":
        """Return a copy of this template whose weight's operand is the texture."""
        twin, texture = copy(self), Operand("texture", k_major=False, run=4)
        old = self.matrices
        vars(twin)["matrices"] = (
            old._replace(a=texture) if self._is_left else old._replace(b=texture)
        )
        return twin
