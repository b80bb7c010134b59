"""A recorded space is a Kernel Tuner cache file, which holds the time of every config."""

import gzip
import json
import math
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from autotune.errors import Error
from autotune.search.features import Features, knob_features
from autotune.search.search_space import Candidate, History, SearchSpace
from autotune.space import Config, Listing, Space

MAX_BYTES = 2**30  # This limits the unpacked size.
_MAX_NESTING = 32
_TEMPLATE = "recorded"
_GZIP_MAGIC = b"\x1f\x8b"


class Recording(NamedTuple):
    """This holds a cache file. A search is given only `search_space`, which has no times."""

    search_space: SearchSpace
    seconds: Mapping[Candidate, float]  # A failure has math.inf.
    keys: Mapping[Candidate, str]  # These are the file's own keys.

    @property
    def knobs(self) -> set[str]:
        return set(self.search_space.spaces[_TEMPLATE].knobs)

    def as_history(self) -> History:
        return History(self.search_space, self.seconds)


class ListedSearchSpace(SearchSpace):
    """In this space, only the listed configs are valid."""

    def __init__(self, candidates: list[Candidate]) -> None:
        self._configs = [candidate.config for candidate in candidates]
        self._valid = set(candidates)
        knobs = {name: [config[name] for config in self._configs] for name in self._configs[0]}
        self.spaces = {_TEMPLATE: Space(**knobs)}
        self.size = len(candidates)

    def features(self, candidate: Candidate) -> Features | None:
        return knob_features(candidate.config) if candidate in self._valid else None

    def listing(self, template: str) -> Listing:
        return self

    def at(self, index: int) -> Config:
        return self._configs[index]


def read_recording(path: Path) -> Recording:
    """Read a `.json` or `.json.gz` cache, even one that an interrupted run left open."""
    match _parse(path, _text(path)):
        case {"tune_params_keys": list(names), "cache": dict(entries)} if _are_words(names):
            return _recording(path, names, entries)
    raise Error(f'{path} is no Kernel Tuner cache: it needs "tune_params_keys" and "cache"')


def _are_words(names: list[Any]) -> bool:
    return all(isinstance(name, str) for name in names)


def _recording(path: Path, names: list[str], entries: dict[str, Any]) -> Recording:
    seconds, keys = {}, {}
    for key, entry in entries.items():
        for name in (*names, "time"):
            if not isinstance(entry, dict) or name not in entry:
                raise Error(f"{path}: the entry {key!r} lacks {name!r}; mend or remove it")
        # Read as a failure, a number in quotes would quietly change the optimum.
        if isinstance(time := entry["time"], str) and re.match(r"\s*[-+.]?\d", time):
            raise Error(f"{path}: the entry {key!r} has the time {time!r}; write a plain number")
        if time != "InvalidConfig":  # Kernel Tuner never compiled a config with this mark.
            try:
                config = {name: _knob_value(entry[name]) for name in names}
            except RecursionError:
                deep = f"a knob that nests deeper than {_MAX_NESTING} levels"
                raise Error(f"{path}: the entry {key!r} has {deep}; mend or remove it") from None
            candidate = Candidate(_TEMPLATE, config)
            seconds[candidate], keys[candidate] = _seconds(time), key
    if not any(map(math.isfinite, seconds.values())):
        raise Error(f"{path} holds no config that ran; give a cache with times in it")
    return Recording(ListedSearchSpace(list(seconds)), seconds, keys)


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            # The contents decide, since browsers unpack a download and keep its name.
            is_packed = file.peek(2).startswith(_GZIP_MAGIC)
            data = (gzip.GzipFile(fileobj=file) if is_packed else file).read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise Error(f"{path} is too large; a cache can have {MAX_BYTES >> 20} MiB unpacked")
        return data.decode(json.detect_encoding(data))
    except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _parse(path: Path, text: str) -> Any:
    try:
        return json.loads(text, object_hook=_without_samples)
    except (ValueError, RecursionError) as error:
        complaint = f"{path} is no Kernel Tuner cache: it is not JSON ({error})"
    # Kernel Tuner appends an entry a line, and closes the braces only when it finishes.
    for whole in (text, text.rstrip().rpartition("\n")[0]):
        try:
            return json.loads(whole.rstrip().rstrip(",") + "}}", object_hook=_without_samples)
        except (ValueError, RecursionError):
            continue
    raise Error(complaint)


def _without_samples(entry: dict[str, Any]) -> dict[str, Any]:
    """Drop an entry's individual timings, which would take most of the memory."""
    if "time" in entry and isinstance(entry.get("times"), list):
        del entry["times"]
    return entry


def _knob_value(value: Any, levels: int = _MAX_NESTING) -> Any:
    if isinstance(value, list):
        if not levels:
            raise RecursionError
        return tuple(_knob_value(item, levels - 1) for item in value)
    is_number = isinstance(value, int | float) and abs(value) < 1e300
    return value if is_number or isinstance(value, str) else json.dumps(value, sort_keys=True)


def _seconds(milliseconds: Any) -> float:
    """Convert a time to seconds. A cache marks a failure with a word or, if it is old, 1e20."""
    ran = type(milliseconds) in (int, float) and 0 < milliseconds < 1e20
    return milliseconds / 1e3 if ran else math.inf
