"""These streams of candidates need no cost model."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from random import Random

from autotune.search.features import ODD, knob_features
from autotune.search.search_space import Candidate, SearchSpace

_MOST_MISSES = 200_000  # A stream ends after this many invalid configs in a row, or about 10 s.
_INITIAL_DRAWS = 24


def enumerate_configs(
    search_space: SearchSpace, template: str, random: Random | None
) -> Iterator[Candidate]:
    """Yield each config of a template once, valid or not. `random` shuffles their order."""
    listing = search_space.listing(template)
    for index in _shuffled(listing.size, random) if random else range(listing.size):
        yield Candidate(template, listing.at(index))


def powers_of_two_first(stream: Iterator[Candidate]) -> Iterator[Candidate]:
    """Reorder the head of a stream, so that knobs which are powers of two come first."""

    def odd_knobs(candidate: Candidate) -> float:
        features = knob_features(candidate.config)
        return sum(value for name, value in features.items() if name.startswith(ODD))

    yield from chain(sorted(islice(stream, _INITIAL_DRAWS), key=odd_knobs), stream)


def neighbours(search_space: SearchSpace, centre: Candidate, random: Random) -> list[Candidate]:
    """Return the candidates that are one move from `centre`, valid or not, in a random order."""
    configs = list(search_space.spaces[centre.template].neighbours(centre.config))
    random.shuffle(configs)
    return [Candidate(centre.template, config) for config in configs]


def valid(search_space: SearchSpace, candidates: Iterable[Candidate]) -> Iterator[Candidate]:
    misses = 0
    for candidate in candidates:
        if search_space.features(candidate) is not None:
            misses = 0
            yield candidate
        elif (misses := misses + 1) == _MOST_MISSES:
            return


def round_robin(streams: Iterable[Iterable[Candidate]]) -> Iterator[Candidate]:
    """Yield one item from each stream in turn, until all have ended."""
    waiting = deque(map(iter, streams))
    while waiting:
        stream = waiting.popleft()
        if candidate := next(stream, None):
            waiting.append(stream)
            yield candidate


def _shuffled(size: int, random: Random) -> Iterator[int]:
    """Yield a Fisher-Yates shuffle of a range that is too long to hold. Only swaps are kept."""
    swapped: dict[int, int] = {}
    for place in range(size):
        other = random.randrange(place, size)
        yield swapped.get(other, other)
        swapped[other] = swapped.get(place, place)
