"""This module chooses the config for a new key: from a record, or else by trials."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

from autotune.errors import Error
from autotune.records import ErrorNumber
from autotune.search.search_space import Candidate
from autotune.triton import device, journal
from autotune.triton.knowledge import KILLED, Knowledge
from autotune.triton.logbook import Logbook
from autotune.triton.source import is_interpreted
from autotune.triton.trials import DeviceLost, Outcome, Trials

Call = tuple[Sequence[Any], dict[str, Any]]

_BEST_FEW = 4
_STARTS = 3


class Tuning:
    """This tunes one key of one kernel. `timings` is empty unless something was timed."""

    def __init__(self, tuner: Any, book: Logbook, call: Call) -> None:
        self._tuner, self._configs, self._book, self._call = tuner, book.configs, book, call
        self._known = Knowledge(book)
        self.timings: dict[Candidate, Any] = {}

    def choose(self) -> Candidate:
        if winner := self._known.winner():
            return self._announced(winner)
        # Queued work may be waiting for a rank that would then wait for the journal.
        device.synchronize(is_interpreted(self._tuner))
        with journal.held(self._book.log, self._book.name) as held:
            self._known = Knowledge(self._book)  # Another rank may have tuned it.
            if winner := self._known.winner():
                return self._announced(winner)
            killed = Outcome(error=ErrorNumber.RUNTIME, message=f"{KILLED} the process")
            self._trials = Trials(
                self._tuner,
                self._configs,
                self._call,
                lambda running: held.note(self._lines(dict.fromkeys(running, killed))),
                held.is_wary,
            )
            try:
                return self._shared() or self._tuned()
            except DeviceLost as lost:
                message = f"{KILLED} the GPU's context: {lost.outcome.message}"
                self._book.append(self._lines({lost.candidate: killed._replace(message=message)}))
                raise
            finally:  # Both are in cycles, which would hold the clones until a collection.
                self._trials.first_exception = None
                del self._trials

    def _shared(self) -> Candidate | None:
        """Return the winner of a size that differs little, if it is right at this one too."""
        if not (winner := self._known.shared_winner()):
            return None
        trials, others = self._trials, (each for each in self._known.unsuspected if each != winner)
        pair = {winner, next((each for each in others if trials.compile([each])), winner)}
        for candidate in sorted(pair, key=self._configs.candidates.index):
            trials.check(candidate)
        return winner if trials.checked == pair and not trials.agreement.dissenters else None

    def _tuned(self) -> Candidate:
        known, trials = self._known, self._trials
        settled = dict(known.fresh)  # These need no trial.
        first = self._first()
        if good := _working(known.fresh):
            trials.timed_before.update(good)
            trials.check(first[0])
            settled = _working(known.stale) | settled
        elif best_few := [*_working(known.stale)][:_BEST_FEW]:
            trials.measure([*first, *best_few])
            if all(each in trials.seconds for each in best_few) and not trials.agreement.dissenters:
                good = _working(known.stale)
                settled = good | settled
        if trials.checked.intersection(good):  # The others agreed with it when they were timed.
            trials.agreement.groups[0].members += [c for c in good if c not in trials.checked]

        untried = [each for each in self._configs.candidates if each not in settled]
        if good and known.was_list_tuned:
            untried = [each for each in untried if each in known.once_wrong]
        untried = [each for each in untried if each not in known.killers]
        if len(untried) <= (budget := self._tuner.settings.trials):
            trials.measure([*(each for each in first if each in untried), *untried])
        else:
            from autotune.triton.searching import search  # Its models are slow to import.

            starts = [*first, *known.recommended()[:_STARTS]]
            seen = settled | dict.fromkeys(known.killers, math.inf)
            search(trials, self._configs, budget, starts, known.history(), seen)
        if not trials.checked:  # Nothing else runs, so faulty calls may have been the killers.
            trials.measure([c for c in self._configs.candidates if c in known.killers][:budget])
        return self._conclude()

    def _first(self) -> list[Candidate]:
        """Return the config that the others are checked against: the first with a good name."""
        known = self._known
        usable = [each for each in self._configs.candidates if each not in known.killers]
        good = _working(known.fresh)
        return ([each for each in usable if each in good] or known.unsuspected or usable)[:1]

    def _conclude(self) -> Candidate:
        """Log the trials, say what was wrong, and return the fastest config that is trusted."""
        trials, name = self._trials, self._book.name
        groups = trials.agreement.groups
        trusted = trials.agreement.trusted if groups else None
        members = trusted.members if trusted else []
        seconds = {c: s for c, s in _working(self._known.fresh).items() if c in members}
        seconds = {c: s for c, s in (seconds | trials.seconds).items() if c not in trials.failures}
        if not (trusted and seconds):
            # The call is likelier to be at fault than every config, so nothing is logged.
            raise trials.first_exception or Error(f"every config of {name} is on record as failing")
        self.timings = {each: trials.timings[each] for each in trials.seconds}
        winner = min(seconds, key=seconds.__getitem__)

        count, first = sum(len(group.members) for group in groups), groups[0].members[0]
        dissenters = trials.agreement.dissenters
        if trusted is groups[0] and 2 * dissenters > count:
            _warn(
                f"{dissenters} of {count} configs of {name} disagree with the first and with each "
                f"other ({groups[1].difference}), so none can be trusted and nothing is logged. "
                f"{winner.config} runs, which gives the first's result. If an argument may differ "
                "from config to config, give it a tolerance, as in tolerance={'scratch': math.inf}"
            )
            return winner
        wrong = {
            member: Outcome(error=ErrorNumber.WRONG_ANSWER, message=message)
            for group in groups
            if group is not trusted
            for message in [group.difference or f"most configs disagree: {trusted.difference}"]
            for member in group.members
        }
        # The winner is logged even if it was timed earlier, which marks this list as tuned.
        timed = {each: Outcome(seconds[each]) for each in (*trials.seconds, winner)}
        self._book.append(self._lines(timed | trials.failures | wrong))
        if trusted is not groups[0]:
            _warn(
                f"most configs of {name} ({len(members)} of {count}) disagree with the first, "
                f"{first.config} ({trusted.difference}). They agree with each other, so the "
                "fastest of them runs; check the kernel"
            )
        elif wrong:
            _warn(
                f"{len(wrong)} of {count} configs of {name} give a wrong answer and are left out, "
                f"such as {groups[1].members[0].config} ({groups[1].difference})"
            )
        return winner

    def _announced(self, winner: Candidate) -> Candidate:
        """A record that overrules the first config is worth a word in every process."""
        first = self._configs.candidates[0]
        if message := self._known.wrong_here.get(first):
            _warn(f"the first config of {self._book.name}, {first.config}, is left out: {message}")
        return winner

    def _lines(self, outcomes: dict[Candidate, Outcome]) -> list[str]:
        return [self._book.line(c.config, *each) for c, each in outcomes.items()]


def _working(seconds: dict[Candidate, float]) -> dict[Candidate, float]:
    return {each: time for each, time in seconds.items() if math.isfinite(time)}


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
