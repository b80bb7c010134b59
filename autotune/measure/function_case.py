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
    first: Config | None  # Without a reference, this config gives the right answer.
    is_on_host: bool
    nbytes: int

    @staticmethod
    def of(workload: Function) -> "FunctionCase":
        call = workload.call
        first = None if call.reference else UserFunction(workload, Target("llvm")).default
        code, arguments = snapshot.of_code(call), snapshot.of_arguments(call)
        nbytes = max(workload.bytes, len(arguments.pickled))
        return FunctionCase(code, arguments, first, workload.device == HOST, nbytes)

    def without_answer(self, cause: str) -> str:
        """Say why no config can be checked."""
        if self.first is None:
            return f"reference= failed: {cause}"
        cure = "put values that work first, or give reference="
        return f"the first values, {self.first}, give the right answer, but failed: {cause}; {cure}"
