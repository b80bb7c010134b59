"""The stored format: one run of a suite, and the figures that follow from it."""

import statistics
from collections.abc import Iterable
from datetime import UTC
from typing import Annotated, Any, Final, Literal, NamedTuple

from pydantic import AfterValidator, AwareDatetime, BaseModel, Field

FORMAT: Final = 1
_PEAK_NOISE = 1.1  # a kernel that runs at a peak can be timed so much faster than its probe was

Seconds = Annotated[float, Field(gt=1e-12, lt=1e9)]
Rate = Annotated[float, Field(ge=1, lt=1e30)]
Moment = Annotated[AwareDatetime, AfterValidator(lambda when: when.astimezone(UTC))]
Count = Annotated[int, Field(ge=0, lt=1 << 63)]


class Machine(BaseModel, frozen=True):
    """What a run was timed on. A CPU's momentary clock is no part of it."""

    name: str
    runtime: str
    driver: str
    compute_units: int
    is_cpu: bool
    method: str


class Peaks(BaseModel):
    flops: Rate  # float32, per second
    bandwidth: Rate  # bytes per second, to and from main memory
    cache_bandwidth: dict[Count, Rate] = Field(default_factory=dict)  # by the bytes in use

    def bandwidth_for(self, nbytes: int) -> float:
        """The most that so much data can get: the rate of the next smaller size measured."""
        sizes = self.cache_bandwidth
        floor = max((size for size in sizes if size <= nbytes), default=0)
        return max([self.bandwidth, *(rate for size, rate in sizes.items() if size >= floor)])


class PeerResult(BaseModel):
    version: str
    samples: Annotated[list[Seconds], Field(min_length=1)]

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)


class ProfileRow(BaseModel):
    """A row of a whole network's profile."""

    nodes: list[str]
    workload: str
    kind: str  # of layer, such as "depthwise conv2d"
    template: str
    origin: str
    seconds: Annotated[float, Field(ge=0, lt=1e9)]


class KindTotal(NamedTuple):
    kind: str
    steps: int
    seconds: float
    share: float  # of all steps' time


class Result(BaseModel):
    """One workload or network. It has samples, one a round, or else an error."""

    name: str
    group: str
    workload: dict[str, Any]
    flops: Count  # by the textbook method
    bytes: Count
    executed_flops: Count | None = None  # by this kernel, those wasted on tails included
    origin: str | None = None
    template: str | None = None
    config: dict[str, Any] | None = None
    source_hash: str | None = None
    samples: list[Seconds] = Field(default_factory=list)
    peers: dict[str, PeerResult] = Field(default_factory=dict)
    unranked: dict[str, PeerResult] = Field(default_factory=dict)  # shown, but in no ratio
    peer_errors: dict[str, str] = Field(default_factory=dict)
    error: str | None = None
    steps: list[ProfileRow] = Field(default_factory=list)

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

    def by_kind(self) -> list[KindTotal]:
        """A network's profile by kind of layer, the costliest first."""
        times: dict[str, list[float]] = {}
        for step in self.steps:
            times.setdefault(step.kind, []).append(step.seconds)
        whole = sum(step.seconds for step in self.steps) or 1
        totals = [KindTotal(kind, len(t), sum(t), sum(t) / whole) for kind, t in times.items()]
        return sorted(totals, key=lambda total: -total.seconds)

    def share_of_peak(self, peaks: Peaks | None) -> tuple[float, str] | None:
        """The share of whichever peak bounds the kernel, and that peak's name, if one is known."""
        if peaks is None or not (seconds := self.seconds):
            return None
        templates = [self.template or "", *(step.template for step in self.steps)]
        if self.executed_flops is None and any("winograd" in each for each in templates):
            return None  # a network or an older run, which do not store the arithmetic saved
        # Neither the arithmetic that a kernel saves nor that which it wastes is to its credit.
        computing = min(self.flops, self.executed_flops or self.flops) / peaks.flops
        moving = self.bytes / peaks.bandwidth_for(self.bytes)
        is_narrow = (
            self.workload.get("dtype", "").endswith(("16", "8")) or "precision" in self.workload
        )
        if computing > moving and is_narrow:
            return None  # only the peak of float32 is measured
        share = max(computing, moving) / seconds
        if share > _PEAK_NOISE:
            return None  # that peak is no bound, as when an older run's data stayed in cache
        return min(share, 1.0), "arithmetic" if computing > moving else "bandwidth"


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
    ratio: float | None  # the geometric mean
    lowest: float | None
    counted: int  # every row that has a ratio: only one that failed or has no peer lacks it
    rows: int


def group_means(results: Iterable[Result]) -> list[GroupMean]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.group, []).append(result)
    means = []
    for group, rows in groups.items():
        ratios = [ratio for row in rows if (ratio := row.ratio)]
        mean = statistics.geometric_mean(ratios) if ratios else None
        means.append(GroupMean(group, mean, min(ratios, default=None), len(ratios), len(rows)))
    return means
