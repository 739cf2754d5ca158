"""Reading call logs: the files in a `gen_case` folder in which each process lists its calls."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from optrace.model.errors import CaseError
from optrace.model.record import FORMAT
from optrace.store.log.entries import CALL_LOG_PATTERN, CallBegin, CallEnd, LogHeader
from optrace.store.log.lines import DECODING_ERRORS, KeyedLine, pair_lines, read_lines
from optrace.store.log.logged_call import LoggedCall, LoggedProcess

_MAX_HEADER_BYTES = 1 << 24

_decode_line = msgspec.json.Decoder(LogHeader | CallBegin | CallEnd).decode


@dataclass(frozen=True)
class CallLog:
    """The call log of one process. Its calls are streamed from the file each time that they are asked for."""

    path: Path
    header: LogHeader

    @cached_property
    def process(self) -> LoggedProcess:
        return LoggedProcess(self.header.pid, self.header.rank, tuple(self.header.command), str(self.path.parent))

    def calls_in_begin_order(self) -> Iterator[LoggedCall]:
        process = self.process
        for begin, end in pair_lines(self._read_keyed_lines):
            yield LoggedCall(process, begin, end)

    def calls_in_end_order(self) -> Iterator[LoggedCall]:
        """Yield the calls in the order in which they ended, and then those that never did."""
        process = self.process
        running: dict[int, CallBegin] = {}
        for line in read_lines(self.path, _decode_line):
            if isinstance(line, CallBegin):
                running[line.call] = line
            elif isinstance(line, CallEnd) and line.call in running:
                yield LoggedCall(process, running.pop(line.call), line)
        for begin in running.values():
            yield LoggedCall(process, begin)

    def _read_keyed_lines(self) -> Iterator[KeyedLine[Any]]:
        for line in read_lines(self.path, _decode_line):
            if type(line) is not LogHeader:
                yield line.call, type(line) is CallBegin, line


def open_call_logs(folder: Path, report: Callable[[CaseError], None] | None = None) -> list[CallLog]:
    """Return the logs of all the runs in a `gen_case` folder, oldest first.

    The error of a damaged log is passed to `report`, or is raised if there is no `report`.
    """
    logs = []
    for path in filter(Path.is_file, folder.glob(CALL_LOG_PATTERN)):
        try:
            header = _read_header(path)
        except CaseError as error:
            if report is None:
                raise
            report(error)
        else:
            if header is not None:
                logs.append(CallLog(path, header))
    return sorted(logs, key=lambda log: log.header.time)


def _read_header(path: Path) -> LogHeader | None:
    """Return a log's first line, or None if the process died, or the disk filled, before that line was whole."""
    with open(path, "rb") as file:
        line = file.readline(_MAX_HEADER_BYTES)
    if not line.endswith(b"\n"):
        return None
    try:
        header = _decode_line(line)
    except DECODING_ERRORS as error:
        raise CaseError(f"{path}:1: not a call log: {error}") from error
    if not isinstance(header, LogHeader) or header.format != FORMAT:
        raise CaseError(f"{path}:1: not a call log of format version {FORMAT}")
    return header
