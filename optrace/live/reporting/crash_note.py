"""Keeping the running call on disk, so that it is named if the process dies.

A *crash note* is two small files in the folder of cases, which are written through memory. One is a call log with a
single line, and the other is the unfinished case that this line names. That case has the call's signature, which is its
inputs without their values. Both are blank between calls, and are deleted when the watch ends.

A *watch* judges a program's calls while it runs. A signature's `template` is the text of its case, with gaps for the
tensors' values. `UNFINISHED_TAIL` ends the text of a case whose call has not returned. A `LivePlace` says where and
when a call was made. A *run* is one start of the program, with all its processes.
"""

import os
import time
from contextlib import suppress
from pathlib import Path
from threading import get_ident

from optrace.live.live_call import LivePlace
from optrace.live.reporting.mapped_file import MappedFile
from optrace.model.record import OLDEST_FORMAT, StoredValues
from optrace.recording import identity
from optrace.recording.signature.signatures import Signature
from optrace.store.budget import BLOCK_BYTES, whole_blocks
from optrace.store.case_file import UNFINISHED_SUFFIX, UNFINISHED_TAIL, encode_json
from optrace.store.files import unique_name
from optrace.store.log.call_log import open_call_logs
from optrace.store.log.entries import CALL_LOG_PATTERN, LogHeader
from optrace.store.log.logged_call import RUNNING_CASE_PREFIX, LoggedCall
from optrace.store.versions import declare_version

_NOT_KEPT = StoredValues(omitted="watch keeps the values only of calls that fail")
_BLANK_CASE = b'{\n "format": '  # Readers pass over an unfinished case that ends this early.
_LOG_LABEL = "running-"


def unfinished_case_of(signature: Signature) -> bytes:
    """Return the text of a case that has the signature's inputs without their values, and no outcome."""
    head = signature.template.fill([_NOT_KEPT] * len(signature.tensors))
    return declare_version(head, signature.template.version) + UNFINISHED_TAIL


class CrashNote:
    """The two files for one running call at a time. Creating them raises `OSError` if the disk has no room."""

    def __init__(self, folder: str, case_bytes: int) -> None:
        """The files will have room for a case of at least `case_bytes`."""
        self._folder = folder
        self.capacity = whole_blocks(2 * case_bytes)  # of each file. A call's line in the log is shorter than its case.
        label = f"{unique_name()}-{os.getpid()}"
        self._case_id = f"{RUNNING_CASE_PREFIX}{label}{UNFINISHED_SUFFIX}".removesuffix(".json")
        self._case = MappedFile(f"{folder}/{self._case_id}.json", _BLANK_CASE.ljust(self.capacity))
        header = _log_header() + b"\n"
        log_name = CALL_LOG_PATTERN.replace("*", _LOG_LABEL + label)
        self._log = MappedFile(f"{folder}/{log_name}", header + b" " * (self.capacity + BLOCK_BYTES // 2) + b"\n")
        self._line_start = len(header)
        self._spaces = memoryview(b" " * len(self._log.memory))
        self._case_end = self._line_end = 0  # of what `write` has written

    def write(self, number: int, op: str, case: bytes, addresses: list[int], place: LivePlace) -> None:
        """Note a call that is about to run. `number` counts the process's calls, and `case` is the case's text."""
        line = encode_json(place.log_line(number, time.time_ns(), get_ident(), op, self._case_id, addresses))
        self._case_end = len(case)
        self._line_end = self._line_start + len(line)
        self._case.memory[: self._case_end] = case
        self._log.memory[self._line_start : self._line_end] = line

    def erase(self) -> None:
        """Make the files blank again, once the call has ended."""
        start, end = self._line_start, self._line_end
        self._log.memory[start:end] = self._spaces[start:end]
        start, end = len(_BLANK_CASE), self._case_end
        self._case.memory[start:end] = self._spaces[start:end]

    def delete(self) -> None:
        """Delete the files, and their folder if that is then empty. A thread may still write to their memory."""
        for file in (self._log, self._case):
            with suppress(OSError):
                os.unlink(file.path)
        with suppress(OSError):
            os.rmdir(self._folder)

    def close(self) -> None:
        """Delete the files, and free their memory. The note must not be used again."""
        self.delete()
        self._log.unmap()
        self._case.unmap()


def _log_header() -> bytes:
    run, rank, host = identity.run_name(), identity.rank(), os.uname().nodename
    return encode_json(LogHeader(OLDEST_FORMAT, run, rank, host, os.getpid(), time.time_ns(), ["YOUR_COMMAND"]))


def collect_fatal_calls(folder: Path, run: str) -> list[LoggedCall]:
    """Return the innermost call of each thread that died during one, among this run's processes on this machine.

    Blank notes, which processes that were killed between calls have left, are deleted.
    """
    calls = []
    for log in open_call_logs(folder, report=lambda error: None):
        label = log.path.stem.partition(_LOG_LABEL)[2]
        header = log.header
        if label and (header.run, header.host) == (run, os.uname().nodename) and not _is_running(header.pid):
            noted = list(log.calls_in_begin_order())
            calls += noted
            if not noted:
                _delete_blank_note(log.path, label)
    calls.sort(key=lambda call: call.begin.call)  # An inner call has a higher number, and so replaces the outer one.
    return list({(call.process.pid, call.begin.thread): call for call in calls}.values())


def _delete_blank_note(log_path: Path, label: str) -> None:
    with suppress(OSError):
        log_path.unlink()
        log_path.with_name(f"{RUNNING_CASE_PREFIX}{label}{UNFINISHED_SUFFIX}").unlink()
        log_path.parent.rmdir()  # This fails unless the folder is empty.


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # The signal 0 is not sent: the call only checks that the process exists.
    except OSError:
        return False
    return True
