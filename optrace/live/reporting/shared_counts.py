"""The files through which the processes of a watched program pass their counts of verdicts to `optrace watch`.

A process may be killed at any time, so it always keeps its files up to date. They come in pairs. The `.counts` file has
the counters, and is memory-mapped. The `.jsonl` file has a line of JSON for each counter, with the verdict that it
counts.
"""

import ctypes
import os
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from optrace.live.reporting.mapped_file import MappedFile
from optrace.live.reporting.results import CallCounter, WatchResults
from optrace.replay.checking.verdict import Verdict
from optrace.store.files import unique_name

_COUNTERS_PER_FILE = 1024
_FIELDS = (
    "op",
    "id",
    "path",
    "status",
    "reason",
    "cause",
    "notes",
    "could_hardly_fail",
    "lacks_reference",
    "is_in_backward",
)


class _CounterInFile(ctypes.Structure):
    """A counter of calls that lies in a memory-mapped file."""

    _fields_ = (("calls", ctypes.c_int64),)
    calls: int


class SharedCounters:
    """The counters of this process, in a folder that the command reads after the program has ended."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._path = ""  # of the latest pair of files, without a suffix
        self._unused_counters: list[_CounterInFile] = []

    def new_counter(self, verdict: Verdict) -> CallCounter:
        """Return a counter for the calls with this verdict. Raises `OSError` if the disk refuses it."""
        line = msgspec.json.encode({name: getattr(_without_surrogates(verdict), name) for name in _FIELDS})
        with self._lock:
            if not self._unused_counters:
                self._start_files()
            with open(f"{self._path}.jsonl", "ab") as file:
                file.write(line + b"\n")
            return self._unused_counters.pop()

    def _start_files(self) -> None:
        self._path = os.path.join(self._folder, unique_name())
        counters_type = _CounterInFile * _COUNTERS_PER_FILE
        file = MappedFile(f"{self._path}.counts", bytes(ctypes.sizeof(counters_type)))
        self._unused_counters = list(reversed(counters_type.from_buffer(file.memory)))


def _without_surrogates(verdict: Verdict) -> Verdict:
    """Return the verdict without lone surrogates, which an exception's message may have and JSON may not."""
    return replace(verdict, reason=verdict.reason.encode(errors="replace").decode())


def collect_results(folder: Path) -> WatchResults:
    """Return the sum of what all processes have counted in the folder."""
    results = WatchResults()
    for path in sorted(folder.glob("*.jsonl"), key=os.path.getctime):
        counts = memoryview(path.with_suffix(".counts").read_bytes()).cast("q")
        for line, calls in zip(path.read_bytes().splitlines(), counts, strict=False):
            with suppress(msgspec.DecodeError):  # The process was killed in the middle of this line.
                results.add(Verdict(**msgspec.json.decode(line)), calls)
    return results
