"""Markers: empty files whose names say that a process began a call log, which is the file that lists its calls.

A marker lies beside its log. An empty file needs no disk block, so it can be made even on a full disk. A marker
therefore shows that calls are missing even if the log could not be written at all, or was deleted later.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from optrace.store.files import digest

_MARKER_NAME = re.compile(r"\.(calls-.*-\d+\.jsonl)\.run-(\w+)\.rank-(\d+)\.missing-(\d+)")


class LogMarker(NamedTuple):
    """What a marker's name says."""

    log_name: str  # ends with the process's id, and then `.jsonl`
    run_hash: str  # a short hash of the name of the run, which is one execution of a program with all its processes
    rank: int  # the number of the process in a distributed job
    # How many calls the log lacks. The log's header normally has this count, so it is updated here only when the header
    # cannot be written.
    missing_calls: int

    @property
    def name(self) -> str:
        return f".{self.log_name}.run-{self.run_hash}.rank-{self.rank}.missing-{self.missing_calls}"

    @property
    def pid(self) -> int:
        return int(self.log_name.removesuffix(".jsonl").rpartition("-")[2])

    def path(self, folder: str | Path) -> str:
        return f"{folder}/{self.name}"


def hash_run_name(run: str) -> str:
    """Return a short text that stands for a run's name in the names of its markers."""
    return digest(run.encode(errors="replace"))[:8]


def find_markers(folder: Path) -> Iterator[LogMarker]:
    for path in folder.glob(".calls-*"):
        if match := _MARKER_NAME.fullmatch(path.name):
            log_name, run_hash, rank, missing_calls = match.groups()
            yield LogMarker(log_name, run_hash, int(rank), int(missing_calls))
