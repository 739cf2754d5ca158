"""A call as the readers of both log formats return it.

The first format is the *call log*. It names the case of each call: the file in which the call's arguments and results
are saved. The second is the *event log*. It has no cases, so it describes each call's tensors itself.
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

# The command `optrace watch` saves each call while it runs, so that a crash can be named. The id of such a case starts
# with this prefix. Its file lies directly in the folder of cases, and not in an op's subfolder.
RUNNING_CASE_PREFIX = "running-"

# Stands for the inputs and outputs of a call if they are not known. Test for it with `is`, because `==` would also
# match a call that is known to have no tensors.
UNKNOWN_TENSORS: tuple[TensorSummaries, TensorSummaries] = ((), ())


class LoggedProcess(NamedTuple):
    """A process that logged calls. An event log tells only its id and its rank."""

    pid: int
    rank: int
    folder: str | None = None  # the `gen_case` folder that has its cases

    def case_path(self, op: str, case_id: str | None) -> str | None:
        """Return the path of a case that this process logged. For safety, any folder in the id is ignored."""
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
    logged_arguments: bytes = b""  # the JSON of the arguments that hold no tensor, if the log has it

    @property
    def status(self) -> CallStatus:
        if self.end is None:
            return "unfinished"
        return "raised" if self.end.raised else "ok"

    @property
    def case_id(self) -> str | None:
        """The id of the call's case, if it has one. If the call never ended, it is that of a case with equal inputs."""
        line = self.begin if self.end is None else self.end
        return line.case or None

    @property
    def case_path(self) -> str | None:
        return self.process.case_path(self.begin.op, self.case_id)

    def has_known_tensors(self) -> bool:
        """Return whether the call's tensors are known. They are not if its case is missing or cannot be read."""
        return self.summary().tensors is not UNKNOWN_TENSORS

    def tensors(self) -> list[tuple[TensorSummary, int]]:
        """Return the inputs and then the outputs, each with the address of its first element, or else 0."""
        inputs, outputs = self.summary().tensors
        output_addresses = () if self.end is None else self.end.at  # a line's `at` lists its tensors' addresses
        # A case may have been deleted or edited, so it may not have a tensor for each address.
        # `strict=False` is left out because the keyword makes `zip` slower, and this runs for every listed call.
        return [*zip(inputs, self.begin.at), *zip(outputs, output_addresses)]  # noqa: B905

    def arguments(self) -> bytes:
        """Return a JSON object with the arguments that hold no tensor. It is empty if they are not known."""
        return self.summary().arguments

    def summary(self) -> "CallSummary":
        """Return the descriptions of the call's tensors, without their addresses, and the call's other arguments."""
        if self.summaries is not None:
            return CallSummary(self.summaries, self.logged_arguments or b"{}")
        if self.end is None:
            # `__wrapped__` skips the cache, because a running program reuses the ids of its unfinished cases.
            return _summarise_case.__wrapped__(self.process, self.begin.op, self.begin.case)
        return _summarise_case(self.process, self.begin.op, self.end.case)


def read_logged_case(path: str | None) -> Case | None:
    """Read the case that a log names. Return None if it names none, or if the file was deleted or renamed."""
    if path is None or not os.path.isfile(path):
        return None
    file = Path(path)
    record = parse_record(read_text(file), file)
    return None if record is None else Case(record, file, id=file.stem)


@lru_cache(4096)
def shorten_site(site: str) -> str:
    """Return a path, or a `file:line`, relative to the working directory if the file lies below that directory."""
    return site.removeprefix(os.path.join(os.getcwd(), ""))


class CallSummary(NamedTuple):
    """What a log shows of a call, apart from when and where it was made and the addresses of its tensors."""

    tensors: tuple[TensorSummaries, TensorSummaries]  # the inputs and the outputs
    arguments: bytes  # a JSON object with the arguments that hold no tensor


@lru_cache(1 << 17)
def _summarise_case(process: LoggedProcess, op: str, case_id: str | None) -> CallSummary:
    """Return the summary of a case. It has `UNKNOWN_TENSORS` if the case cannot be read."""
    try:
        case = read_logged_case(process.case_path(op, case_id))
    except CaseError:
        case = None  # The call is still worth listing, and the command `optrace ls` reports the damaged file.
    if case is None:
        return CallSummary(UNKNOWN_TENSORS, b"{}")
    outcome = case.record.outcome
    tensors = (_summarise_tensors(case.record.tensors), _summarise_tensors(outcome.tensors if outcome else {}))
    arguments_without_tensors = plain_arguments(case.record)
    return _intern(CallSummary(tensors, encode_json(arguments_without_tensors)))


def _summarise_tensors(tensors: dict[str, Tensor]) -> TensorSummaries:
    return tuple([TensorSummary.of(name, tensor) for name, tensor in tensors.items()])


@lru_cache(4096)
def _intern(summary: CallSummary) -> CallSummary:
    """Return an equal summary from the cache if there is one, so that equal summaries share their memory."""
    return summary
