"""This module says what the records tell of one key of a kernel."""

import math
from itertools import chain, zip_longest
from random import Random

from autotune.records import ErrorNumber
from autotune.search.search_space import Candidate, History
from autotune.triton.config_list import TEMPLATE, ConfigList
from autotune.triton.logbook import Entry, Logbook, Page

KILLED = "it killed"  # The message of a config that must not run again begins so.
_HISTORIES = 12


class Knowledge:
    """A record is fresh if it is of today's code and Triton, and else it is stale."""

    def __init__(self, book: Logbook) -> None:
        self._configs = configs = book.configs
        self._pages = book.pages()
        here = [page for page in self._pages if page.is_here]
        self._sharing = [page for page in here if book.key.shares_with(page.key)]
        own = [entry for page in here if page.key == book.key for entry in page.entries]
        self._own = own
        self.fresh = self._seconds([entry for entry in own if entry.is_fresh])
        self.wrong_here = {
            configs.candidate(entry.values): entry.message
            for entry in own
            if entry.is_fresh and entry.error == ErrorNumber.WRONG_ANSWER
        }
        # After an edit, a size that shared a record has no stale ones of its own to time again.
        earlier = own or next((page.entries for page in self._sharing), [])
        stale = [entry for entry in earlier if not entry.is_fresh]
        self.stale = {c: s for c, s in self._seconds(stale).items() if c not in self.fresh}
        self.was_list_tuned = any(e.is_of_this_list and not e.error for e in earlier)
        self.once_wrong = set(self._seconds([e for e in stale if _is_suspect(e)]))

        everything = [entry for page in self._pages for entry in page.entries]
        fatal = [e for e in everything if e.is_fresh and e.message.startswith(KILLED)]
        self.killers = set(self._seconds(fatal))
        cleared = {each for each, seconds in self.fresh.items() if math.isfinite(seconds)}
        self._suspects = set(self._seconds(list(filter(_is_suspect, everything)))) - cleared
        self.unsuspected = [each for each in configs.candidates if each not in self._suspects]

    def winner(self) -> Candidate | None:
        """Return the best config, if this very list was tuned for this key, code and device."""
        return self._winner(self._own)

    def shared_winner(self) -> Candidate | None:
        winners = (self._winner(page.entries) for page in self._sharing)
        return next((each for each in winners if each and each not in self._suspects), None)

    def recommended(self) -> list[Candidate]:
        """Return the nearest record's best config, then each other record's, then the seconds."""
        columns = [self._working(page) for page in self._pages]
        return list(dict.fromkeys(filter(None, chain(*zip_longest(*columns)))))

    def ranked(self) -> list[Candidate]:
        """Return every config, likeliest first. One that was ever wrong comes last."""
        recorded = chain(*map(self._working, self._pages))
        return list(dict.fromkeys([*recorded, *self.unsuspected, *self._configs.candidates]))

    def varied(self) -> list[Candidate]:
        """Return the best of each record and then the others at random, none of them suspect."""
        first, *others = self.unsuspected or self._configs.candidates
        Random(0).shuffle(others)
        return list(dict.fromkeys([first, *self.recommended()[:_HISTORIES], *others]))

    def history(self) -> list[History]:
        found = []
        for page in self._pages[:_HISTORIES]:
            theirs = ConfigList(entry.values for entry in page.entries)
            seconds = {theirs.candidate(e.values): e.seconds for e in reversed(page.entries)}
            found.append(History(theirs, seconds))
        return found

    def _winner(self, entries: list[Entry]) -> Candidate | None:
        fresh = [entry for entry in entries if entry.is_fresh and not entry.error]
        if not any(entry.is_of_this_list for entry in fresh):
            return None
        return next(iter(self._seconds(fresh)), None)

    def _working(self, page: Page) -> list[Candidate]:
        """Return a page's good configs. If the list has none of them, the nearest stands in."""
        good = [entry for entry in page.entries if not entry.error]
        if not (listed := list(self._seconds(good))) and good and self.unsuspected:
            space, wanted = self._configs.spaces[TEMPLATE], self._configs.candidate(good[0].values)
            if wanted.config.keys() == space.knobs.keys():
                listed = [
                    min(self.unsuspected, key=lambda c: space.distance(c.config, wanted.config))
                ]
        return [each for each in listed if each not in self._suspects]

    def _seconds(self, entries: list[Entry]) -> dict[Candidate, float]:
        """Return the time of each config that is in the list, by its first entry."""
        seconds: dict[Candidate, float] = {}
        for entry in entries:
            if (candidate := self._configs.candidate(entry.values)) in self._configs:
                seconds.setdefault(candidate, entry.seconds)
        return seconds


def _is_suspect(entry: Entry) -> bool:
    return entry.error in (ErrorNumber.WRONG_ANSWER, ErrorNumber.RUNTIME)
