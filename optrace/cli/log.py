"""`optrace log`: listing a run's calls, or only those that touch a memory address, or the call that made a NaN.

A *run* is one execution of a recorded program. Its *gaps* are groups of calls that are missing from its logs. A *scope*
is a choice of steps (turns of the program's main loop), modules (layers of its model) and ranks (its processes).
A `LoggedCall` has `begin`, the line that was logged before the call ran, and `end`, which is None if it never ended.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Argument, Exit, Option

from optrace.cli.gap_notes import complain_of_gaps
from optrace.cli.log_address import AddressSearch, parse_address
from optrace.cli.log_follow import RunFollower
from optrace.cli.log_lines import LineFormatter, json_row
from optrace.cli.options import Json, Modules, Ops, Ranks, Run, Steps
from optrace.cli.output import complain, print_json
from optrace.cli.recording_hint import recording_command
from optrace.cli.selection import default_path, describe_partial_recording
from optrace.model.errors import UsageError, did_you_mean
from optrace.model.mask import OpMask
from optrace.model.scope import ChosenCalls
from optrace.model.scope.matching import ScopeFilter
from optrace.store.log.event_log import EventLog, is_event_log
from optrace.store.log.gaps import Gap, find_gaps
from optrace.store.log.logged_call import RUNNING_CASE_PREFIX, LoggedCall
from optrace.store.log.recorded_scope import RecordedScope
from optrace.store.log.runs import find_logs, logs_of_run, read_calls, recorded_scope

_LINES_PER_PRINT = 256  # Printing each line by itself would take much of the command's time.


def command(
    path: Annotated[Path | None, Argument(metavar="[PATH]", help="Recorded cases, or a GEN_CASE_LOG file.")] = None,
    address: Annotated[str | None, Option(metavar="0x...", help="Only calls whose tensors cover this address.")] = None,
    nan: Annotated[bool, Option("--nan", help="Only the first call that made a NaN or an Inf.")] = False,
    tail: Annotated[int | None, Option(min=0, metavar="N", help="Only the last N calls.")] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on listing new calls until the run ends.")] = False,
    ops: Ops = None,
    steps: Steps = None,
    modules: Modules = None,
    ranks: Ranks = None,
    run: Run = None,
    json: Json = False,
) -> None:
    """List a run's calls in order."""
    path = default_path(path)
    scope = ChosenCalls.parse(steps, modules, ranks)
    if nan:
        if address is not None or tail is not None:
            raise UsageError("--nan names one call, so it takes neither --address nor --tail")
        if follow:
            raise UsageError("--nan takes no --follow; optrace watch --nan names a NaN while the program runs")
        from optrace.cli.log_nan import print_nan_origins  # It is slow to import, and only --nan needs it.

        raise Exit(print_nan_origins(path, ops, run, json, scope))
    listing = _Listing(_CallFilter(ops, scope), None if address is None else parse_address(address), tail)
    if follow:
        # This waits until there is a run to follow.
        follower = RunFollower(path, run, shows_running_calls=not json)
        listing.print_calls(_follow(follower, listing), json)
        logged_run = _open_run(path, follower.run)
    else:
        logged_run = _open_run(path, run)
        listing.print_calls([listing.select_with_tail(logged_run.calls)], json)
    raise Exit(listing.conclude(logged_run))


class _LoggedRun(NamedTuple):
    """What the logs of one run have."""

    calls: Iterator[LoggedCall]
    read_gaps: Callable[[], list[Gap]]  # Call it after reading `calls`, or it has to read the logs itself.
    scope: RecordedScope  # the steps, modules and ranks that the user chose to record


def _open_run(path: Path, run: str | None) -> _LoggedRun:
    # An event log is one file that all processes share. Otherwise each process has a log in the folder of cases.
    if is_event_log(path):
        event_log = EventLog(path, run)
        return _LoggedRun(event_log.calls(), event_log.gaps, event_log.scope())
    logs = logs_of_run(find_logs(path), run)
    return _LoggedRun(read_calls(logs, path), partial(find_gaps, logs), recorded_scope(logs))


class _CallFilter:
    """Selects the calls that `--ops`, `--steps`, `--modules` and `--ranks` match, and remembers what it saw."""

    def __init__(self, ops: str | None, scope: ChosenCalls) -> None:
        self.has_selected = False
        self.fatal_watched_calls: list[LoggedCall] = []  # calls during which a process of `optrace watch` died
        self.scope_filter = ScopeFilter(scope)
        self._ops = ops
        # An `OpMask` is the parsed list of op names and patterns. `op in mask` says whether it selects the op.
        self._mask = OpMask(ops)
        self._is_op_selected: dict[str, bool] = {}  # for each op that was seen

    def select(self, calls: Iterable[LoggedCall]) -> Iterator[LoggedCall]:
        is_op_selected = self._is_op_selected
        is_whole_scope = not self.scope_filter.scope  # An empty scope chooses every call.
        for call in calls:
            begin = call.begin
            if begin.op not in is_op_selected:
                is_op_selected[begin.op] = begin.op in self._mask
            is_in_scope = is_whole_scope or self.scope_filter.is_chosen(begin.step, begin.module, call.process.rank)
            if is_in_scope and is_op_selected[begin.op]:
                self.has_selected = True
                # `optrace watch` saves a call while it runs, as a case whose id has this prefix.
                if call.end is None and begin.case.startswith(RUNNING_CASE_PREFIX):
                    self.fatal_watched_calls.append(call)
                yield call

    def explain_no_calls(self, has_gaps: bool) -> str:
        """Return the message to print if no call was selected."""
        conditions = []
        if self._ops:
            seen_ops = self._is_op_selected
            hints = "".join(did_you_mean(name, seen_ops) for name in self._mask.unmatched(seen_ops))
            conditions.append(f"matches {self._ops!r}{hints}")
        if self.scope_filter.scope:
            conditions.append(f"lies within {self.scope_filter.scope}")
        if text := " and ".join(conditions):
            return f"the log is not complete, and lists nothing that {text}" if has_gaps else f"no call {text}"
        return "the log is not complete, and lists nothing here" if has_gaps else "there are no calls here in this run"


class _Listing:
    """Selects and prints calls as the user's options say, and afterwards reports what the listing lacks."""

    def __init__(self, call_filter: _CallFilter, address: int | None, tail: int | None) -> None:
        self.formatter = LineFormatter(address)
        self._filter = call_filter
        self._address = address
        self._search = None if address is None else AddressSearch(address)
        self._tail = tail

    def select(self, calls: Iterable[LoggedCall]) -> Iterator[LoggedCall]:
        selected = self._filter.select(calls)
        return selected if self._search is None else self._search.select(selected)

    def select_with_tail(self, calls: Iterable[LoggedCall]) -> Iterable[LoggedCall]:
        """Return the selected calls, or with `--tail N` only the last N of them."""
        selected = self.select(calls)
        return selected if self._tail is None else deque(selected, maxlen=self._tail)

    def print_calls(self, batches: Iterable[Iterable[LoggedCall]], json: bool) -> None:
        """Print the calls. Each batch has reached stdout before the next is asked for."""
        if json:
            print_json(json_row(call, self._address) for batch in _flushing(batches) for call in batch)
            return
        for batch in _flushing(batches):
            lines = map(self.formatter.format, batch)
            while some_lines := list(islice(lines, _LINES_PER_PRINT)):
                print("\n".join(some_lines))

    def conclude(self, run: _LoggedRun) -> int:
        """Report what the listing lacks, and return the exit status.

        The status is 2 if a log is damaged. It is also 2 if nothing was found, and some calls could not be examined.
        """
        gaps = run.read_gaps()
        complain_of_gaps(gaps)
        for note in (*describe_partial_recording(run.scope), *self._filter.scope_filter.describe_unmatched()):
            complain(note)
        for call in self._filter.fatal_watched_calls:
            complain(f"watch kept no values of {call.begin.op}; record them with: {recording_command(call)}")
        may_have_missed_a_match = False
        if not self._filter.has_selected:
            complain(self._filter.explain_no_calls(has_gaps=bool(gaps)))
            may_have_missed_a_match = bool(gaps)
        elif self._search is not None:
            # This says on stderr what the search for the address missed.
            may_have_missed_a_match = self._search.conclude(has_gaps=bool(gaps))
        return 2 if may_have_missed_a_match or any(gap.is_damage for gap in gaps) else 0


def _follow(follower: RunFollower, listing: _Listing) -> Iterator[Iterable[LoggedCall]]:
    """Yield the selected calls in batches: first those that the run has made so far, and then its new ones."""
    listing.formatter.is_run_live = True
    yield listing.select_with_tail(follower.read_available())
    for calls in follower.read_later():
        listing.formatter.is_run_live = not follower.has_ended
        yield listing.select(calls)


def _flushing(batches: Iterable[Iterable[LoggedCall]]) -> Iterator[Iterable[LoggedCall]]:
    """Yield the batches, and flush stdout after each has been printed."""
    for batch in batches:
        yield batch
        sys.stdout.flush()
