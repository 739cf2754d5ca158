"""A call as the readers of both log formats return it.

A call log names the case of each call. An event log has no cases, and describes each call's tensors itself.
"""

import os
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import msgspec

from optrace.model.errors import CaseError
from optrace.model.record import Tensor
from optrace.store.case import Case
from optrace.store.case_file import UNFINISHED_SUFFIX, encode_json, parse_record, read_text
from optrace.store.files import safe_name
from optrace.store.log.call_text import plain_arguments
from optrace.store.log.entries import CallBegin, CallEnd
from optrace.store.log.tensor_summary import TensorSummary

CallStatus: TypeAlias = Literal["ok", "raised", "unfinished"]
TensorSummaries: TypeAlias = tuple[TensorSummary, ...]

# `optrace watch` keeps its running call as an unfinished case whose id starts with this, outside the ops' folders.
RUNNING_CASE_PREFIX = "running-"

# Stands for the inputs and outputs of a call if they are not known. Test for it with `is`, because it equals
# the value for a call without tensors.
UNKNOWN_TENSORS: tuple[TensorSummaries, TensorSummaries] = ((), ())


class LoggedProcess(NamedTuple):
    """A process that logged calls. An event log tells only its id and its rank."""

    pid: int
    rank: int
    folder: str | None = None  # the `gen_case` folder that has its cases

    def case_path(self, op: str, case_id: str | None) -> str | None:
        """Return the path of a case that this process logged. It lies in the op's folder, whatever the id says."""
        return _case_path(self.folder, op, case_id) if case_id else None


@lru_cache(4096)
def _case_path(folder: str | None, op: str, case_id: str) -> str:
    name = f"{case_id.rpartition('/')[2]}.json"
    if name.startswith(RUNNING_CASE_PREFIX) and name.endswith(UNFINISHED_SUFFIX):
        return f"{folder}/{name}"
    return f"{folder}/{safe_name(op)}/{name}"


class LoggedCall(msgspec.Struct, gc=False):
    """One call of an op: the lines that its process logged as it began and as it ended."""

    process: LoggedProcess
    begin: CallBegin
    end: CallEnd | None = None  # None if the call never ended
    # The inputs and the outputs, if the log describes them itself. Otherwise they are read from the call's case.
    summaries: tuple[TensorSummaries, TensorSummaries] | None = None
    logged_arguments: bytes = b""  # what `arguments` returns, if the log has that itself

    @property
    def status(self) -> CallStatus:
        if self.end is None:
            return "unfinished"
        return "raised" if self.end.raised else "ok"

    @property
    def case_id(self) -> str | None:
        """The id of the call's case, if it has one. A call that never ended has a case with the same inputs."""
        line = self.begin if self.end is None else self.end
        return line.case or None

    @property
    def case_path(self) -> str | None:
        return self.process.case_path(self.begin.op, self.case_id)

    def has_known_tensors(self) -> bool:
        """Return whether `tensors` lists them all. It does not if the call's case is missing or cannot be read."""
        return self.summary().tensors is not UNKNOWN_TENSORS

    def tensors(self) -> list[tuple[TensorSummary, int]]:
        """Return the inputs and then the outputs, each with the address of its first element (0 if it has none)."""
        inputs, outputs = self.summary().tensors
        output_addresses = () if self.end is None else self.end.at  # a line's `at` lists its tensors' addresses
        # A case may have been deleted or edited, so it may not have a tensor for each address.
        # `strict=False` is left out because the keyword makes `zip` slower, and this runs for every listed call.
        return [*zip(inputs, self.begin.at), *zip(outputs, output_addresses)]  # noqa: B905

    def arguments(self) -> bytes:
        """Return a JSON object with the arguments that hold no tensor. It is empty if they are not known."""
        return self.summary().arguments

    def summary(self) -> "CallSummary":
        """Return what the call shares with others like it: its tensors without their addresses, and its arguments."""
        if self.summaries is not None:
            return CallSummary(self.summaries, self.logged_arguments or b"{}")
        if self.end is None:  # While a program runs, its unfinished cases take over each other's names.
            return _summarise_case.__wrapped__(self.process, self.begin.op, self.begin.case)  # not cached
        return _summarise_case(self.process, self.begin.op, self.end.case)


def read_logged_case(path: str | None) -> Case | None:
    """Read the case that a log names. Return None if it names none, or if the file was deleted or renamed."""
    if path is None or not os.path.isfile(path):
        return None
    file = Path(path)
    record = parse_record(read_text(file), file)
    return None if record is None else Case(record, file, file.stem)


@lru_cache(4096)
def shorten_site(site: str) -> str:
    """Return a call's `file:line` relative to the working directory, if the file lies below that."""
    return site.removeprefix(os.path.join(os.getcwd(), ""))


class CallSummary(NamedTuple):
    """What a log shows of a call, apart from its time, its place and its addresses."""

    tensors: tuple[TensorSummaries, TensorSummaries]  # the inputs and the outputs
    arguments: bytes  # a JSON object with the arguments that hold no tensor


@lru_cache(1 << 17)
def _summarise_case(process: LoggedProcess, op: str, case_id: str | None) -> CallSummary:
    """Return the summary of a case. It has `UNKNOWN_TENSORS` if the case cannot be read."""
    try:
        case = read_logged_case(process.case_path(op, case_id))
    except CaseError:
        case = None  # The call is still worth listing, and `optrace ls` reports the damaged file.
    if case is None:
        return CallSummary(UNKNOWN_TENSORS, b"{}")
    outcome = case.record.outcome
    tensors = (_summarise_tensors(case.record.tensors), _summarise_tensors(outcome.tensors if outcome else {}))
    return _intern(CallSummary(tensors, encode_json(plain_arguments(case.record))))


def _summarise_tensors(tensors: dict[str, Tensor]) -> TensorSummaries:
    return tuple([TensorSummary.of(name, tensor) for name, tensor in tensors.items()])


@lru_cache(4096)
def _intern(summary: CallSummary) -> CallSummary:
    """Return an equal summary that was seen before, so that cases which differ only in their values share one."""
    return summary
