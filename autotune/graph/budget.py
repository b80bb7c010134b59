"""A budget limits what is computed at compile time. What exceeds it is left to the kernels."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import onnx_ir as ir

from autotune.errors import Error

_BYTES, _BYTES_PER_WEIGHT = 512 << 20, 16
_SECONDS, _SECONDS_PER_WEIGHT = 20, 1e-7
_ITERATIONS = 10_000
_SMALL = 8192  # bytes; a result this small may be a shape, which nothing can do without


class OverBudget(Error):
    def __init__(self, limit: str) -> None:
        super().__init__(f"computing it at compile time would pass the limit of {limit}")


def require_table(nbytes: int) -> None:
    """A kernel needs its table of indices, so only a fixed limit applies to that."""
    if nbytes > _BYTES:
        raise OverBudget("memory")


@dataclass
class Budget:
    """The fields hold what is left. More weights raise the budget, as each may need converting."""

    nbytes: int
    seconds: float
    iterations: int = _ITERATIONS

    @staticmethod
    def of(graph: ir.Graph) -> "Budget":
        nodes = list(graph.all_nodes())
        values = {value for node in nodes for value in node.inputs if value is not None}
        attributes = [each for node in nodes for each in node.attributes.values()]
        tensors = [value.const_value for value in values]
        tensors += [each.value for each in attributes if each.type == ir.AttributeType.TENSOR]
        weights = sum(tensor.size for tensor in tensors if tensor is not None)
        return Budget(
            _BYTES + weights * _BYTES_PER_WEIGHT, _SECONDS + weights * _SECONDS_PER_WEIGHT
        )

    def allows(self, nbytes: int) -> bool:
        return nbytes <= _SMALL or (nbytes <= self.nbytes and self.seconds > 0)

    def require(self, nbytes: int) -> None:
        if not self.allows(nbytes):
            raise OverBudget("memory" if nbytes > self.nbytes else "time")

    def spend_iterations(self, count: int) -> None:
        if count > self.iterations:
            raise OverBudget(f"{_ITERATIONS:,} iterations")
        self.iterations -= max(count, 0)

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Count this thread's processor time, which other work on the machine does not add to."""
        start = time.thread_time()
        try:
            yield
        finally:
            self.seconds -= time.thread_time() - start
