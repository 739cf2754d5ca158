"""Counting how often, and from where, each test case was called when it was recorded.

A case is a saved call, and equal calls share one case. A *run* is one execution of a program, with all its processes.
Each process lists its calls in a call log. A `ScopeFilter` has the user's choice of steps, modules and ranks.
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

    runs: list[str] = field(default_factory=list)  # the names of the runs, oldest first
    calls: Counter[str] = field(default_factory=Counter)  # how often each case was called
    first_call: dict[str, CallBegin] = field(default_factory=dict)  # the line that was logged before its first call
    unfinished_call: dict[str, LoggedCall] = field(default_factory=dict)  # a call of the case that never ended
    gaps: list[Gap] = field(default_factory=list)  # groups of calls that were not logged, or whose cases were not kept

    def status(self, case: Case) -> str:
        """Return how the case's call ended: "ok", "raised", or "unfinished" if any call of it never ended.

        A call that repeats earlier inputs gets no file of its own, so only the log shows that it never ended.
        """
        return "unfinished" if case.id in self.unfinished_call else case.status


def chosen_calls(logs: list[CallLog], scope_filter: ScopeFilter | None = None) -> Iterator[LoggedCall]:
    """Yield the calls of one log after another. With a filter, yield only the calls that it chooses."""
    for log in logs:
        if scope_filter is None or not scope_filter.scope:  # An empty scope chooses every call.
            yield from log.calls_in_end_order()
            continue
        for call in log.calls_in_end_order():
            if scope_filter.is_chosen(call.begin.step, call.begin.module, log.header.rank):
                yield call


def count_usage(logs: list[CallLog], scope_filter: ScopeFilter | None = None) -> CaseUsage:
    """Read these logs, and return the usage of each case. With a filter, count only the calls that it chooses."""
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
