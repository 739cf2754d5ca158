"""Counting a call that failed under `optrace watch`, telling the user at once, and writing the call as a test case.

A *signature* is one op with one set of shapes, dtypes and other arguments. A verdict's `cause` is a fixed word for the
kind of failure, such as "values" or "input changed".
"""

import itertools
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from optrace.live.live_call import PlaceInProgram
from optrace.live.reporting.results import CallCounter, PrivateCounter, WatchResults
from optrace.model.errors import Unsupported
from optrace.recording import identity, notices
from optrace.recording.observers.call_writer import folder_for
from optrace.recording.observers.case_saving import save_case
from optrace.recording.settings import Settings
from optrace.replay.checking.verdict import Verdict
from optrace.runtime.bounded_cache import BoundedCache
from optrace.store.budget import PAST_DISK_LIMIT
from optrace.store.case import Case
from optrace.store.folder import CaseFolder
from optrace.store.log.entries import CallEnd
from optrace.store.log.logged_call import shorten_site

call_numbers = itertools.count(1)  # numbers the calls that this process writes to its logs

_ANNOUNCED_PER_OP = 3  # how many failures of each op are printed while the program runs


@dataclass
class _SimilarFailures:
    """The failures that have one signature and one cause."""

    saved_ids: set[str] = field(default_factory=set)  # of the cases that were written for them
    # Further failures are added to this counter, which belongs to the latest failure that was written.
    counter: CallCounter = field(default_factory=PrivateCounter)


class FailureReporter:
    """Counts, prints and writes the failures of one watch. Of similar failures, only the first ones are written."""

    def __init__(self, results: WatchResults) -> None:
        self._results = results
        self._similar: BoundedCache[Hashable, _SimilarFailures] = BoundedCache(1 << 16)
        self._announced: Counter[str] = Counter()  # by op
        self._folders: set[CaseFolder] = set()  # those that were written to

    def report(self, verdict: Verdict, case: Case, place: PlaceInProgram, settings: Settings) -> None:
        """Count the failure of a call, and write its case unless enough similar ones have been written.

        That limit is `settings.cases_per_signature`, which the user sets with GEN_CASE_LIMIT. By default it is 1.
        """
        key = (case.signature, verdict.status, verdict.cause, verdict.is_in_backward)
        similar = self._similar.get(key) or self._similar.put(key, _SimilarFailures())
        if len(similar.saved_ids) < (settings.cases_per_signature or 1):
            reason = f"{verdict.reason} ({place.describe(identity.rank())})"
            verdict = self._save(replace(verdict, op=case.op, reason=reason), case, place, settings)
            similar.saved_ids.add(verdict.id)
            similar.counter = self._results.counter_for(verdict)
            self._announce(verdict)
        similar.counter.calls += 1

    def _save(self, verdict: Verdict, case: Case, place: PlaceInProgram, settings: Settings) -> Verdict:
        """Write the case. Return the verdict with the case's id and path, or else with why it was not written."""
        try:
            folder = folder_for(settings)
            self._folders.add(folder)
            case_id = save_case(folder, case)
        except (OSError, Unsupported) as error:
            return replace(verdict, id="", path="", reason=f"{verdict.reason}; its case was not written: {error}")
        if case_id is None:
            return replace(verdict, id="", path="", reason=f"{verdict.reason}; its case is {PAST_DISK_LIMIT}")
        # If the program is also being recorded, the recording's log has the call already.
        if not settings.writes_cases:
            _log_call(folder, case, case_id, place)
        return replace(verdict, id=case_id, path=folder.case_path(case.op, case_id))

    def _announce(self, verdict: Verdict) -> None:
        self._announced[verdict.op] += 1
        if self._announced[verdict.op] <= _ANNOUNCED_PER_OP:
            case = f"; its case is {shorten_site(verdict.path)}" if verdict.path else ""
            notices.say("warning", f"{verdict.status.upper()} {verdict.op}: {verdict.reason}{case}")

    def close(self) -> None:
        for folder in self._folders:
            folder.log.close()


def _log_call(folder: CaseFolder, case: Case, case_id: str, place: PlaceInProgram) -> None:
    """Add the call to the folder's log, from which commands such as `optrace log` learn where and when it was made."""
    outcome = case.record.outcome
    # The log has an address for each input and output tensor. Here they are not known, so each is 0.
    input_addresses = [0] * len(case.record.tensors)
    begin = place.log_line(next(call_numbers), case.op, case_id, input_addresses)
    output_addresses = [0] * len(outcome.tensors) if outcome else []
    end = CallEnd(call=begin.call, time=begin.time, case=case_id, at=output_addresses, raised=case.status == "raised")
    with suppress(OSError):  # The case can be used without these lines.
        folder.log.append(begin)
        folder.log.append_when_possible(end)
