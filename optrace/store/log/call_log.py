"""Reading call logs: the files in which each recorded process lists its calls.

The logs lie in the `gen_case` folder, in which the calls are also saved as test cases. A log has a header, and then one
line as each call begins and one as it ends. A *run* is one execution of a program, with all its processes. A *launch*
is one start of a distributed job by a launcher, such as torchrun. Two launches may give their runs the same name, so
launches are numbered too. Each process of a job has a number, its *rank*.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, starmap
from pathlib import Path
from typing import Any

import msgspec

from optrace.model.errors import CaseError
from optrace.model.record import OLDEST_FORMAT_VERSION
from optrace.store.log.entries import CALL_LOG_PATTERN, CallBegin, CallEnd, LogHeader, MissingCalls
from optrace.store.log.lines import DECODING_ERRORS, KeyedLine, LineDamage, pair_lines, read_blocks
from optrace.store.log.logged_call import LoggedCall, LoggedProcess
from optrace.store.log.recorded_scope import RecordedScope

_MAX_HEADER_BYTES = 1 << 24

decode_call_line = msgspec.json.Decoder(LogHeader | CallBegin | CallEnd).decode


@dataclass
class LogOverview:
    """Facts about a whole call log, which are collected while its calls are read."""

    size: int  # how many bytes follow the header
    damage: LineDamage = field(default_factory=LineDamage)  # the lines that cannot be read
    # Counts of the calls that are logged but whose cases were not kept, by the reason for that.
    calls_without_cases: dict[str, MissingCalls] = field(default_factory=dict)

    def add_bad_line(self, _text: bytes, line_number: int, last_good_time: int, is_last: bool) -> None:
        self.damage.add(line_number, last_good_time, is_last)

    def add_call_without_case(self, end: CallEnd, latest_begin_time: int) -> None:
        """Count a call whose case was not kept. `end.omitted` is the reason."""
        if end.omitted not in self.calls_without_cases:
            reason = f"logged without a case, {end.omitted}"
            self.calls_without_cases[end.omitted] = MissingCalls(
                reason, calls=0, time=latest_begin_time, ops=[], first_call=end.call
            )
        self.calls_without_cases[end.omitted].calls += 1


@dataclass(frozen=True)
class CallLog:
    """The call log of one process. Its calls are streamed from the file each time that they are asked for."""

    path: Path
    header: LogHeader
    launch: int = 1  # 2 if it belongs to the second launch that had the header's run name, and so on
    # An overview is appended each time that the log has been read to its end.
    _overviews: list[LogOverview] = field(default_factory=list, compare=False, repr=False)

    @property
    def run(self) -> str:
        """The name by which the user chooses this log's run."""
        return self.header.run if self.launch == 1 else f"{self.header.run}-{self.launch}"

    @cached_property
    def process(self) -> LoggedProcess:
        return LoggedProcess(self.header.pid, self.header.rank, folder=str(self.path.parent))

    def calls_in_begin_order(self) -> Iterator[LoggedCall]:
        begins_and_ends = pair_lines(self._read_keyed_lines)
        return starmap(partial(LoggedCall, self.process), begins_and_ends)

    def calls_in_end_order(self) -> Iterator[LoggedCall]:
        """Yield the calls in the order in which they ended, and then those that never did."""
        process = self.process
        running: dict[int, CallBegin] = {}  # by `line.call`, the call's number in its process
        never_ended = []
        for line in chain.from_iterable(self._read_blocks()):
            if isinstance(line, CallBegin):
                if line.call in running:
                    never_ended.append(running[line.call])
                running[line.call] = line
            elif line.call in running:
                yield LoggedCall(process, running.pop(line.call), line)
        for begin in (*never_ended, *running.values()):
            yield LoggedCall(process, begin)

    def overview(self) -> LogOverview:
        """Return the overview from the last time that the whole log was read. Read the log if it never was."""
        if not self._overviews:
            for _ in self._read_blocks():
                pass
        return self._overviews[-1]

    def _read_keyed_lines(self) -> Iterator[KeyedLine[Any]]:
        """Return `(call number, is_begin, line)` for each line, from which `pair_lines` matches begins with ends."""
        keyed = ([(line.call, type(line) is CallBegin, line) for line in block] for block in self._read_blocks())
        return chain.from_iterable(keyed)

    def _read_blocks(self) -> Iterator[list[CallBegin | CallEnd]]:
        """Yield the lines after the header, in lists. Yielding each line by itself would be slow for a long log."""
        overview = LogOverview(self.path.stat().st_size - len(_read_first_line(self.path)))
        latest_begin_time = 0
        scope = self.header.scope or RecordedScope()  # the steps, modules and ranks that the user chose to record
        for block in read_blocks(self.path, decode_call_line, overview.add_bad_line):
            lines = [line for line in block if type(line) is not LogHeader]
            for line in lines:
                if type(line) is CallBegin:
                    latest_begin_time = line.time
                elif line.omitted:  # the reason why the call's case was not kept
                    overview.add_call_without_case(line, latest_begin_time)
            yield _with_corrected_steps(lines, scope) if scope.recounts else lines
        self._overviews.append(overview)


def _with_corrected_steps(lines: list[CallBegin | CallEnd], scope: RecordedScope) -> list[CallBegin | CallEnd]:
    """Return the lines with corrected step numbers. A step is one turn of the program's main loop.

    `scope.recounts` lists periods whose calls were logged with wrong steps, and belong to step 0. If the user did not
    choose to record step 0, the `CallBegin` lines of those calls are left out.
    """
    for line in lines:
        if type(line) is CallBegin:
            line.correct_step(scope)
    return [line for line in lines if type(line) is CallEnd or not scope.was_recorded_by_mistake(line.time)]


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
    return list(_number_launches(sorted(logs, key=lambda log: log.header.time)))


def _number_launches(logs: list[CallLog]) -> Iterator[CallLog]:
    """Yield the logs, which must be oldest first, each with the number of its launch.

    Two launches may write the same run name, because the machines of a job share no id that is new for each launch. So
    a log starts a new launch if an earlier log has the same run name and rank, but another `launcher_id`.
    """
    launches_by_run: dict[str, list[dict[int, str]]] = {}  # for each launch, the launcher of each rank
    for log in logs:
        header = log.header
        launches = launches_by_run.setdefault(header.run, [{}])
        if launches[-1].setdefault(header.rank, header.launcher_id) != header.launcher_id:
            launches.append({header.rank: header.launcher_id})
        yield replace(log, launch=len(launches))


def has_header(path: Path) -> bool:
    """Return whether there is a call log at `path` whose first line is complete."""
    return path.is_file() and _read_first_line(path).endswith(b"\n")


def _read_first_line(path: Path) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.readline(_MAX_HEADER_BYTES)
    except OSError as error:
        raise CaseError(f"{path}: {error.strerror}") from error


def _read_header(path: Path) -> LogHeader | None:
    """Return a log's first line, or None if the process died, or the disk filled, before that line was complete."""
    line = _read_first_line(path)
    if not line.endswith(b"\n"):
        return None
    try:
        header = decode_call_line(line)
    except DECODING_ERRORS as error:
        raise CaseError(f"{path}:1: not a call log: {error}") from error
    # Call logs have only ever had one version of their format, so the oldest version is also the current one.
    if not isinstance(header, LogHeader) or header.format != OLDEST_FORMAT_VERSION:
        raise CaseError(f"{path}:1: not a call log of format version {OLDEST_FORMAT_VERSION}")
    return header
