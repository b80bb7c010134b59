"""Streams of candidates that need no model."""

from collections import deque
from collections.abc import Iterable, Iterator
from random import Random

from autotune.search.landscape import Candidate, Landscape

_PATIENCE = 200_000  # invalid configs in a row that end a stream: some 10 s of planning


def listed(landscape: Landscape, template: str, random: Random | None) -> Iterator[Candidate]:
    """Each config of a template once, valid or not; without `random`, in the space's order."""
    listing = landscape.listing(template)
    for index in _shuffled(listing.size, random) if random else range(listing.size):
        yield Candidate(template, listing.at(index))


def neighbours(landscape: Landscape, centre: Candidate, random: Random) -> list[Candidate]:
    """Those one move away, valid or not, in a random order."""
    configs = list(landscape.spaces[centre.template].neighbours(centre.config))
    random.shuffle(configs)
    return [Candidate(centre.template, config) for config in configs]


def valid(landscape: Landscape, candidates: Iterable[Candidate]) -> Iterator[Candidate]:
    misses = 0
    for candidate in candidates:
        if landscape.features(candidate) is not None:
            misses = 0
            yield candidate
        elif (misses := misses + 1) == _PATIENCE:
            return


def in_turns(streams: Iterable[Iterable[Candidate]]) -> Iterator[Candidate]:
    """One of each, round and round, until all have ended."""
    waiting = deque(map(iter, streams))
    while waiting:
        stream = waiting.popleft()
        if candidate := next(stream, None):
            waiting.append(stream)
            yield candidate


def _shuffled(size: int, random: Random) -> Iterator[int]:
    """Fisher and Yates's shuffle of a range too long to hold: only the swaps are kept."""
    swapped: dict[int, int] = {}
    for place in range(size):
        other = random.randrange(place, size)
        yield swapped.get(other, other)
        swapped[other] = swapped.get(place, place)
