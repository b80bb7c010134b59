"""A key says which calls of a kernel are tuned as one, and how near two such calls are."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from autotune.ops.user.function import Signature
from autotune.triton.configs import plain

_SHARING_RATIO = 1.25  # Sizes that are all within this factor share a record.
_UNLIKE = 4.0  # Another dtype or flag counts as this many doublings of a size.
# This stands for the knobs' names in a log's key, so that a config with a new knob loses nothing.
_MARK = ("triton",)


class Key(NamedTuple):
    values: dict[str, Any]  # These are the arguments that the decorator's `key` names.
    dtypes: str  # These are those of all tensors, in order.

    @staticmethod
    def of(names: Sequence[str], arguments: Mapping[str, Any], dtypes: Iterable[object]) -> "Key":
        values = {name: plain(arguments[name]) for name in names if name in arguments}
        return Key(values, ",".join(str(each).removeprefix("torch.") for each in dtypes))

    @staticmethod
    def from_signature(signature: object, kernel: str) -> "Key | None":
        """Return the key of a logged workload, if that is a call of this kernel."""
        if not isinstance(signature, Signature) or not signature.arguments:
            return None
        *values, (_, dtypes) = signature.arguments
        is_ours = (signature.name, signature.knobs) == (kernel, _MARK)
        return Key(dict(values), str(dtypes)) if is_ours else None

    def signature(self, kernel: str) -> Signature:
        return Signature(kernel, (*self.values.items(), ("dtypes", self.dtypes)), _MARK)

    def distance(self, other: "Key") -> float:
        """Return how many doublings apart the two are, in the values that this one has."""
        sizes = sum(_apart(value, other.values.get(name)) for name, value in self.values.items())
        return sizes + _apart(self.dtypes, other.dtypes)

    def shares_with(self, other: "Key") -> bool:
        return (self.dtypes, self.values.keys()) == (other.dtypes, other.values.keys()) and all(
            _apart(value, other.values[name]) < math.log2(_SHARING_RATIO)
            for name, value in self.values.items()
        )


def _apart(one: Any, other: Any) -> float:
    if type(one) is type(other) is int and min(one, other) > 0:
        return abs(math.log2(one / other))
    return 0 if one == other else _UNLIKE
