"""Between the layers of a network, a float32 tensor may be stored in bfloat16."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from autotune.errors import Error
from autotune.ops.workload import Workload


@dataclass(frozen=True, repr=False, kw_only=True)
class Narrowable(Workload):
    """The tensors named in `narrow` lie in memory as bfloat16, and the arithmetic is as before.

    Narrow data of a layer with an epilogue is in the key, since it changes the templates and their
    packing. Nothing else that is narrow is.
    """

    narrow: tuple[str, ...] = ()

    @property
    def narrowable(self) -> Collection[str]:
        """These names of inputs, and "out", have their dtypes from `stored_as`."""
        return ()

    def stored_as(self, name: str, dtype: str) -> str:
        return "bfloat16" if name in self.narrow else dtype

    def can_narrow(self, *names: str) -> bool:
        tensors, wide = self.inputs | self.outputs, set(names).difference(self.narrow)
        return all(name in self.narrowable and tensors[name].dtype == "float32" for name in wide)

    def narrowed(self, *names: str) -> Self:
        """Return the workload with these float32 tensors in bfloat16 too."""
        for name in names:
            if not self.can_narrow(name):
                raise Error(f"{self.op} cannot store {name!r} in bfloat16")
        return replace(self, narrow=tuple(sorted({*self.narrow, *names})))

    def __repr__(self) -> str:
        if not self.narrow:
            return super().__repr__()
        return f"{replace(self, narrow=())!r}.narrowed({', '.join(map(repr, self.narrow))})"
