"""The lines of a call log, for both its writer and its reader.

Each process appends to a log of its own in the `gen_case` folder: one header, then a line as each call begins and a
line as it ends. All times are nanoseconds since the epoch.
"""

from typing import NamedTuple

import msgspec

from optrace.store.log.recorded_scope import RecordedScope

CALL_LOG_PATTERN = "calls-*.jsonl"

NO_STATS = msgspec.Raw()  # the `stats` of a line that has none. It is false, and is left out of the line.


class MissingCalls(msgspec.Struct, omit_defaults=True):
    """The calls that a process made and that its log lacks, for one reason."""

    reason: str
    calls: int
    time: int  # of the first one
    ops: list[str]  # the first few of their ops
    first_call: int | None = None  # the first one's number, if it had one


class LogHeader(msgspec.Struct, tag="header", tag_field="is", omit_defaults=True):
    """The first line of a call log, which describes the process that wrote the log."""

    format: int
    run: str  # the name that a program shares with its child processes and ranks
    rank: int
    host: str
    pid: int
    time: int
    command: list[str]  # format 1 requires it, but it is only a placeholder, since arguments may hold secrets
    missing: list[MissingCalls] = []
    size: int = 0  # of the lines after this one, in bytes, when the process last closed the log
    launcher_id: str = ""  # names the launcher, such as torchrun, that started this machine's ranks
    world_size: int = 0  # how many ranks the launcher's job has on all machines
    scope: RecordedScope | None = None  # the steps, modules and ranks that the user chose to record


class CallBegin(msgspec.Struct, tag="begin", tag_field="is", omit_defaults=True, gc=False):
    """The line that is written before a call runs."""

    call: int  # the call's number in its process
    time: int
    thread: int
    op: str
    case: str  # the id of a case with the same inputs, which stands for this call if the call never ends
    at: list[int]  # the address of each input tensor, in the case's order
    file: str = ""
    line: int = 0
    module: str = ""  # the path of the `nn.Module` that made the call
    parent: int | None = None  # the number of the call inside which this one was made
    step: int = 0  # the step of the program, such as one of training, in which the call was made

    @property
    def site(self) -> str:
        """The place in the program that made the call, as `file:line`. It is empty if that is not known."""
        return f"{self.file}:{self.line}" if self.file else ""

    def correct_step(self, scope: RecordedScope) -> None:
        """Move the call to step 0 if it belongs there, because the steps were later counted in a better way."""
        if scope.recount_at(self.time) is not None:
            self.step = 0


class CallEnd(msgspec.Struct, tag="end", tag_field="is", omit_defaults=True, gc=False):
    """The line that is written when a call has returned or raised."""

    call: int  # the same number as in the call's `CallBegin`
    time: int
    case: str | None  # the id of the call's case, or None if the call could not be recorded
    at: list[int] = []  # the address of each output tensor
    raised: bool = False
    omitted: str = ""  # why the call's case was not kept, if the disk limit had no room for it
    # With `--stats`, figures about the values of each output. They stay JSON text until a command needs them.
    stats: msgspec.Raw = NO_STATS


class ProcessInfo(NamedTuple):
    """What a recording process must supply for its log's header."""

    run: str
    rank: int
