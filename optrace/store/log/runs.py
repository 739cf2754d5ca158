"""Finding the call logs and the calls that a user's path and run name refer to.

A *run* is one execution of a program, with all its processes. Each process lists its calls in a *call log*. The logs
lie in a folder called `gen_case`, which many runs may share. Each call is also saved there as a test case, in a
subfolder for its op.
"""

import heapq
import os
from collections.abc import Iterable, Iterator
from operator import attrgetter
from pathlib import Path

from optrace.model.errors import CaseError, UsageError, did_you_mean
from optrace.store.log.call_log import CallLog, open_call_logs
from optrace.store.log.entries import CALL_LOG_PATTERN
from optrace.store.log.gaps import find_unwritten_logs
from optrace.store.log.logged_call import LoggedCall
from optrace.store.log.markers import find_markers
from optrace.store.log.recorded_scope import RecordedScope, merge_scopes

_LISTED_RUNS = 5


def read_calls(logs: list[CallLog], path: Path) -> Iterator[LoggedCall]:
    """Return the logs' calls in the order in which they began.

    If `path` is an op's folder or a case, return only the calls of that op or that case.
    """
    calls_by_log = [log.calls_in_begin_order() for log in logs]
    calls = calls_by_log[0] if len(logs) == 1 else heapq.merge(*calls_by_log, key=attrgetter("begin.time"))
    prefix = case_path_prefix(path)
    if not prefix:
        return iter(calls)
    return (call for call in calls if (call.case_path or "").startswith(prefix))


def find_logs(path: Path) -> list[CallLog]:
    """Return the logs of all the runs that `path` belongs to, oldest first. If `path` is a log, return only it."""
    if not path.exists():
        raise CaseError(f"{path}: no such file or folder")
    logs = open_call_logs(find_log_folder(path))
    if not logs:
        causes = "".join(f"; {cause}" for cause in find_unwritten_logs(find_log_folder(path)))
        raise CaseError(f"{path}: there is no call log here{causes}")
    named_logs = [log for log in logs if log.path.absolute() == path.absolute()]
    return named_logs or logs


def find_log_folder(path: Path) -> Path:
    """Return the folder that has the call logs, or else `path`.

    `path` may be a `gen_case` folder, its parent, an op's folder or a file in one of them.
    """
    levels_up = 2 if path.is_file() else 1
    parents = Path(os.path.abspath(path)).parents[:levels_up]
    for folder in (path / "gen_case", path, *parents):
        # A marker is an empty file which shows that a process began a log here, even if the log itself is missing.
        if any(folder.glob(CALL_LOG_PATTERN)) or any(find_markers(folder)):
            return folder
    return path


def case_path_prefix(path: Path) -> str:
    """Return the prefix that the absolute path of a case must have, for the case to lie under `path`.

    The prefix is empty if `path` stands for all cases: if it is a log, the `gen_case` folder, or that folder's parent.
    """
    if path.suffix == ".jsonl" or find_log_folder(path) in (path, path / "gen_case"):
        return ""
    absolute = os.path.abspath(path)
    return absolute + os.sep if path.is_dir() else absolute


def recorded_scope(logs: list[CallLog]) -> RecordedScope:
    """Return the steps, modules and ranks that the user chose to record in these logs."""
    return merge_scopes(log.header.scope for log in logs)


def run_names(logs: list[CallLog]) -> list[str]:
    """Return the name of each run once, in the order of the logs."""
    return list(dict.fromkeys(log.run for log in logs))


def logs_of_run(logs: list[CallLog], run: str | None = None) -> list[CallLog]:
    """Return the logs of the named run, or by default of the run that started last."""
    run = choose_run(run_names(logs), run)
    return [log for log in logs if log.run == run]


def choose_run(names: Iterable[str], wanted: str | None) -> str:
    """Return `wanted`, which must be one of the runs' names, or by default the run that started last."""
    runs = list(dict.fromkeys(names))
    if wanted is not None and wanted not in runs:
        raise UsageError(f"there is no run {wanted!r}{did_you_mean(wanted, runs)}; {list_latest_runs(runs)}")
    return wanted or runs[-1]


def list_latest_runs(runs: list[str]) -> str:
    """Return a clause for a message, which names the last few of the runs."""
    return f"the latest are: {', '.join(runs[-_LISTED_RUNS:])}"
