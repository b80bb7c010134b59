"""The stored format: one run of a suite, and the figures that follow from it."""

import statistics
from collections.abc import Iterable
from datetime import UTC
from typing import Annotated, Any, Final, Literal, NamedTuple

from pydantic import AfterValidator, AwareDatetime, BaseModel, Field

FORMAT: Final = 1
# On a CPU a launch costs about 40 µs, so under this a ratio says little about the kernel.
SHORTEST_COUNTED_SECONDS = 100e-6

Seconds = Annotated[float, Field(gt=1e-12, lt=1e9)]
Rate = Annotated[float, Field(ge=1, lt=1e30)]
Moment = Annotated[AwareDatetime, AfterValidator(lambda when: when.astimezone(UTC))]
Count = Annotated[int, Field(ge=0, lt=1 << 63)]


class Machine(BaseModel, frozen=True):
    """What must be equal for times to be comparable. A CPU's momentary clock is no part of it."""

    name: str
    runtime: str
    driver: str
    compute_units: int
    is_cpu: bool
    method: str


class Peaks(BaseModel):
    flops: Rate  # float32, per second
    bandwidth: Rate  # bytes per second, to and from main memory


class PeerResult(BaseModel):
    version: str
    samples: Annotated[list[Seconds], Field(min_length=1)]

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)


class Result(BaseModel):
    """One workload. It has samples, one a round, or else an error."""

    name: str
    group: str
    workload: dict[str, Any]
    flops: Count
    bytes: Count
    origin: str | None = None
    template: str | None = None
    config: dict[str, Any] | None = None
    source_hash: str | None = None
    samples: list[Seconds] = Field(default_factory=list)
    peers: dict[str, PeerResult] = Field(default_factory=dict)
    peer_errors: dict[str, str] = Field(default_factory=dict)
    error: str | None = None

    @property
    def seconds(self) -> float | None:
        return statistics.median(self.samples) if self.samples else None

    @property
    def best_peer(self) -> str | None:
        return min(self.peers, key=lambda name: self.peers[name].seconds, default=None)

    @property
    def peer_seconds(self) -> float | None:
        return min((peer.seconds for peer in self.peers.values()), default=None)

    @property
    def ratio(self) -> float | None:
        """The best peer's time over ours: above 1, ours is faster."""
        ours, theirs = self.seconds, self.peer_seconds
        return theirs / ours if ours and theirs else None

    def counts(self, is_cpu: bool) -> bool:
        """Whether the ratio goes into its group's mean."""
        too_short = is_cpu and (self.peer_seconds or 0) < SHORTEST_COUNTED_SECONDS
        return self.ratio is not None and not too_short

    def share_of_peak(self, peaks: Peaks | None) -> tuple[float, str] | None:
        """The share of whichever peak bounds the workload, and that peak's name."""
        if peaks is None or not (seconds := self.seconds):
            return None
        computing, moving = self.flops / peaks.flops, self.bytes / peaks.bandwidth
        if computing <= moving:
            return moving / seconds, "bandwidth"
        is_measured = self.workload.get("dtype") != "float16"  # tensor cores' peak is not
        return (computing / seconds, "arithmetic") if is_measured else None


class Run(BaseModel):
    format: Literal[1]
    started: Moment
    version: str  # autotune's
    commit: str | None = None
    device: Machine
    target: str
    peaks: Peaks | None = None
    results: list[Result]


class GroupMean(NamedTuple):
    group: str
    ratio: float | None  # the geometric mean of the rows that count
    lowest: float | None  # among those rows
    counted: int
    rows: int


def group_means(results: Iterable[Result], is_cpu: bool) -> list[GroupMean]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.group, []).append(result)
    means = []
    for group, rows in groups.items():
        ratios = [ratio for row in rows if (ratio := row.ratio) and row.counts(is_cpu)]
        mean = statistics.geometric_mean(ratios) if ratios else None
        means.append(GroupMean(group, mean, min(ratios, default=None), len(ratios), len(rows)))
    return means
