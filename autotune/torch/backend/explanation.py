"""`explain` says what the backend compiled, and what it left to PyTorch."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from autotune.errors import Error
from autotune.ops.workload import Workload
from autotune.target import Target

_NAMES_SHOWN = 3


@dataclass(repr=False)
class Explanation:
    """The three lists have an entry for each step. `left` maps operators' names to reasons."""

    schedules: int = 0
    workloads: list[Workload] = field(default_factory=list)
    origins: list[str] = field(default_factory=list)
    target: Target | None = None
    left: dict[str, str] = field(default_factory=dict)
    modules: list[str] = field(default_factory=list)  # These hold the steps' first operators.
    is_autocast: bool = False  # A schedule stands in for operators on bfloat16.

    def add(self, other: "Explanation") -> None:
        self.schedules += other.schedules
        self.workloads += other.workloads
        self.origins += other.origins
        self.modules += other.modules
        self.is_autocast |= other.is_autocast
        self.target = self.target or other.target
        for name, reason in other.left.items():
            self.leave(name, reason)

    def leave(self, name: str, reason: str) -> None:
        unique, count = name, 1
        while unique in self.left:
            unique = f"{name} #{(count := count + 1)}"
        self.left[unique] = reason

    def __repr__(self) -> str:
        lines = [f"schedules: {self.schedules}"]
        if self.target:
            origins = (f"{self.origins.count(each)} {each}" for each in sorted({*self.origins}))
            lines.append(f"steps on {self.target.kind.name}: {', '.join(origins)}")
        names = defaultdict(list)
        for name, reason in self.left.items():
            names[reason].append(name)
        for reason, listed in names.items():
            more = len(listed) - _NAMES_SHOWN
            shown = ", ".join(listed[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
            lines.append(f"left {shown}: {reason}")
        return "\n".join(lines)


_noted: ContextVar[list[Explanation] | None] = ContextVar("noted", default=None)


def is_noting() -> bool:
    return _noted.get() is not None


def note(explanation: Explanation) -> None:
    """Each graph calls this when it runs."""
    if (noted := _noted.get()) is not None:
        noted.append(explanation)


@contextmanager
def noting() -> Iterator[list[Explanation]]:
    """Collect an explanation of each graph that runs inside the `with`."""
    noted: list[Explanation] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def merged(explanations: list[Explanation]) -> Explanation:
    whole = Explanation()
    for each in explanations:
        whole.add(each)
    return whole


def explain(compiled: Callable[..., Any], /, *inputs: Any, **named: Any) -> Explanation:
    """Call what `torch.compile` or `optimize` returned, and say how that call ran."""
    with noting() as noted:
        compiled(*inputs, **named)
    if not noted:
        raise Error(
            'no graph reached the backend: explain takes torch.compile(model, backend="autotune"), '
            "and torch._dynamo.explain tells why none was captured"
        )
    return merged(noted)
