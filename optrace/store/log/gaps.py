"""Finding gaps: groups of calls that were made but not logged, or that were logged but not saved as test cases.

A *run* is one execution of a program, with all its processes, and each process has a log. Beside each log lies a
*marker*: an empty file whose name says that the log was begun. If the log's header could not be written, the marker's
name also says how many calls are missing.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from optrace.store.log.call_log import CallLog, has_header
from optrace.store.log.entries import MissingCalls
from optrace.store.log.lines import LineDamage
from optrace.store.log.markers import LogMarker, find_markers, hash_run_name

_UNWRITABLE_REASON = "the log could not be written"


class Gap(NamedTuple):
    """The calls of one process that are missing for the same reason."""

    reason: str
    calls: int | None  # how many calls are missing, or None if that is not known
    rank: int  # the number of the process in a distributed job
    pid: int  # 0 if the process is not known
    time: int = 0  # No missing call began before this time. It is 0 if nothing is known about when they were made.
    ops: tuple[str, ...] = ()  # the names of the first few ops that were called, if they are known
    is_damage: bool = False  # whether the calls were logged, and the log was damaged or lost afterwards
    first_call: int | None = None  # the number of the first missing call in its process, if it is known

    def __str__(self) -> str:
        if self.calls is None:
            text = "calls may be missing"
        else:
            text = "1 call is missing" if self.calls == 1 else f"{self.calls:,} calls are missing"
        if self.pid:
            text += f" in process {self.pid}"
        if self.rank:
            text += f" of rank {self.rank}"
        if self.first_call is not None:
            text += f", from #{self.first_call}"
        if self.ops:
            text += f" ({', '.join(self.ops)})"
        return f"{text}: {self.reason}"


def gap_from_count(missing: MissingCalls, rank: int, pid: int) -> Gap:
    """Return the gap for calls that a process itself counted as missing."""
    ops = tuple(missing.ops)
    return Gap(missing.reason, missing.calls, rank, pid, missing.time, ops, first_call=missing.first_call)


def gaps_from_damage(damage: LineDamage, path: Path, rank: int, pid: int) -> Iterator[Gap]:
    """Yield the gaps that a log's unreadable lines leave.

    The gap of an unreadable last line does not have `is_damage` set, because an ordinary crash leaves such a line.
    """
    if damage.bad_lines:
        others = f" and {damage.bad_lines - 1:,} more" if damage.bad_lines > 1 else ""
        reason = f"line {damage.first_bad_line}{others} of {path} cannot be read"
        yield Gap(reason, None, rank, pid, damage.last_good_time, is_damage=True)
    if damage.is_last_line_bad:
        yield Gap(f"the last line of {path} is cut short", None, rank, pid, damage.last_good_time)


def find_gaps(logs: list[CallLog]) -> list[Gap]:
    """Return the gaps of the runs that these logs of one folder belong to, earliest first.

    A log that has already been read to its end is not read again.
    """
    gaps = [gap for log in logs for gap in _gaps_in_log(log)]
    if logs:
        gaps += _gaps_from_markers(logs)
    return sorted(gaps, key=lambda gap: gap.time)


def find_unwritten_logs(folder: Path) -> list[Gap]:
    """Return a gap for each process, of any run, that could not even begin its log in this folder."""
    markers = [marker for marker in find_markers(folder) if marker.missing_calls]
    return [_gap_of_whole_log(marker) for marker in markers if not has_header(folder / marker.log_name)]


def _gaps_in_log(log: CallLog) -> Iterator[Gap]:
    header = log.header
    overview = log.overview()  # what reading the whole log finds: its size, its bad lines, and its calls without cases
    for missing in (*header.missing, *overview.calls_without_cases.values()):
        yield gap_from_count(missing, header.rank, header.pid)
    damage_gaps = list(gaps_from_damage(overview.damage, log.path, header.rank, header.pid))
    yield from damage_gaps
    # `header.size` is the size that the log had when its process last closed it.
    if not damage_gaps and overview.size < header.size:
        yield Gap(f"{log.path} is shorter than its process left it", None, header.rank, header.pid)


def _gaps_from_markers(logs: list[CallLog]) -> Iterator[Gap]:
    """Yield the gaps that only markers show: lost logs of these runs, and later runs that could write no log."""
    folder = logs[0].path.parent
    logs_by_name = {log.path.name: log for log in logs}
    run_hashes = {hash_run_name(log.header.run) for log in logs}
    for marker in find_markers(folder):
        if log := logs_by_name.get(marker.log_name):
            uncounted = marker.missing_calls - sum(missing.calls for missing in log.header.missing)
            if uncounted > 0:
                yield Gap(_UNWRITABLE_REASON, uncounted, marker.rank, marker.pid)
            continue
        is_relevant = marker.run_hash in run_hashes or _is_from_later_failure(marker, logs)
        if is_relevant and not has_header(folder / marker.log_name):
            yield _gap_of_whole_log(marker)


def _is_from_later_failure(marker: LogMarker, logs: list[CallLog]) -> bool:
    """Return whether the marker's process failed to write its log after these logs began.

    Such a failure is worth reporting, because the user may think that these older logs came from that process.
    """
    if not marker.missing_calls:
        return False
    return os.stat(marker.path(logs[0].path.parent)).st_mtime_ns > max(log.header.time for log in logs)


def _gap_of_whole_log(marker: LogMarker) -> Gap:
    if marker.missing_calls:
        return Gap(_UNWRITABLE_REASON, marker.missing_calls, marker.rank, marker.pid)
    return Gap(f"{marker.log_name} is missing or empty", None, marker.rank, marker.pid, is_damage=True)
