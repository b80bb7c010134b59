"""The test case of a Python function holds its code and its arguments."""

from dataclasses import dataclass

from autotune.measure import snapshot
from autotune.measure.snapshot import Snapshot
from autotune.ops.user.function import HOST, Function
from autotune.space import Config
from autotune.target import Target
from autotune.templates.function import UserFunction


@dataclass(frozen=True)
class FunctionCase:
    """This is all that a worker learns of a function's workload."""

    code: Snapshot
    arguments: Snapshot
    first: Config  # Without a reference, this config gives the right answer.
    has_reference: bool
    is_on_host: bool
    nbytes: int

    @staticmethod
    def of(workload: Function) -> "FunctionCase":
        call = workload.call
        first = UserFunction(workload, Target("llvm")).default
        code, arguments = snapshot.of_call(call)
        nbytes = len(arguments.pickled) + arguments.arrays.nbytes
        is_on_host = workload.device == HOST
        return FunctionCase(code, arguments, first, bool(call.reference), is_on_host, nbytes)

    def without_answer(self, cause: str) -> str:
        """Say why no config can be checked."""
        if self.has_reference:
            return f"reference= failed: {cause}"
        failed = f"those failed ({cause}); put values that work first, or give reference="
        return f"trials are checked against the first values, {self.first}, but {failed}"
