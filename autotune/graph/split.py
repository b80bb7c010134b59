"""A split is plain data, which the cache keeps."""

from typing import Any, NamedTuple

from autotune.runtime import serialization
from autotune.tensor import Shape, Tensor

TOO_LIGHT = "it is little work, and next to nodes that are left"


class Part(NamedTuple):
    """A part is what one stage of a pipeline computes."""

    nodes: dict[str, str]  # the kind of each, by name
    kinds: list[str]  # of its nodes and those in their bodies, if the part is left
    inputs: dict[str, str]  # Each has its ONNX type, serialized and in hexadecimal.
    outputs: list[str]
    shapes: dict[str, Shape] | None  # These are the inputs'. It is None if the part is left.
    example: dict[str, int]  # a typical size for each symbol in `shapes`


class Split(NamedTuple):
    parts: list[Part]
    left: dict[str, str]  # why each node is left, by name
    account: str  # This is the error for a caller who can leave no node.
    inputs: dict[str, Tensor | None]
    outputs: dict[str, Tensor | None]
    results: list[str]  # the value of each output
    settled: list[tuple[str, Any]]  # as a survey has it
    example: dict[str, int]

    def as_text(self) -> str:
        return serialization.dumps([[*map(list, self.parts)], *self[1:]]).decode()

    @staticmethod
    def from_text(text: str) -> "Split":
        parts, *others = serialization.loads(text.encode())
        return Split([Part(*each) for each in parts], *others)
