"""Counting how often, and from where, the logged runs called each case.

A run is a program with its child processes and ranks. Each process lists its calls in a call log.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from optrace.model.scope.matching import ScopeFilter
from optrace.store.case import Case
from optrace.store.log.call_log import CallLog
from optrace.store.log.entries import CallBegin
from optrace.store.log.gaps import Gap, find_gaps
from optrace.store.log.logged_call import LoggedCall
from optrace.store.log.runs import run_names


@dataclass
class CaseUsage:
    """What the call logs of some runs say about each case. The tables are keyed by the cases' ids."""

    runs: list[str] = field(default_factory=list)  # their names, oldest first
    calls: Counter[str] = field(default_factory=Counter)
    first_call: dict[str, CallBegin] = field(default_factory=dict)
    unfinished_call: dict[str, LoggedCall] = field(default_factory=dict)
    gaps: list[Gap] = field(default_factory=list)  # the calls that the logs lack, or have without a case

    def status(self, case: Case) -> str:
        """Return the case's status, or `unfinished` if any call of it never ended.

        A call that repeats earlier inputs gets no file of its own, so only the log shows that it never ended.
        """
        return "unfinished" if case.id in self.unfinished_call else case.status


def chosen_calls(logs: list[CallLog], scope_filter: ScopeFilter | None = None) -> Iterator[LoggedCall]:
    """Yield the calls of one log after another. With a filter, yield only those in its steps, modules and ranks."""
    for log in logs:
        if scope_filter is None or not scope_filter.scope:
            yield from log.calls_in_end_order()
            continue
        for call in log.calls_in_end_order():
            if scope_filter.is_chosen(call.begin.step, call.begin.module, log.header.rank):
                yield call


def count_usage(logs: list[CallLog], scope_filter: ScopeFilter | None = None) -> CaseUsage:
    """Read all the calls in these logs, and return what those that the filter chooses say about each case."""
    usage = CaseUsage(run_names(logs))
    for call in chosen_calls(logs, scope_filter):
        case_id = call.case_id
        if case_id is None:
            continue
        usage.calls[case_id] += 1
        usage.first_call.setdefault(case_id, call.begin)
        if call.end is None:
            usage.unfinished_call[case_id] = call
    usage.gaps = find_gaps(logs)
    return usage
