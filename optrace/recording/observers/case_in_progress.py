"""What the writer of cases remembers about a call that is running, and about a case that it has written.

A case's head is the part of its text that has the inputs. An unfinished case is a head that is written before the call
runs, so that it is on disk if the process crashes.
"""

from optrace.model.record import StoredValues
from optrace.recording.signature.rows import CallRows
from optrace.recording.signature.signatures import OutputSignature, Signature
from optrace.runtime.adapters.launch_precision import LaunchWatch
from optrace.store.case_file import head_digest
from optrace.store.folder import UnfinishedCase
from optrace.store.writers.check_schedule import CheckSchedule


class CaseOnDisk(CheckSchedule):
    """A finished case that is on disk, unless the user has deleted it. The base class says when to look again."""

    __slots__ = ("id", "is_outdated", "path")

    def __init__(self, finished_id: str, path: str) -> None:
        super().__init__()
        self.id = finished_id
        self.path = path
        self.is_outdated = False  # whether a later call with the same inputs has had other outputs


class CaseInProgress:
    """The case of a call that has begun and not yet ended."""

    __slots__ = (
        "checks_its_files",
        "digest",
        "earlier_case",
        "earlier_outputs",
        "head",
        "id",
        "input_copies",
        "input_values",
        "launch_watch",
        "rows",
        "signature",
        "unfinished",
        "why_no_outputs",
        "why_no_values",
    )  # fmt: skip

    id: str  # of a case on disk that has these inputs, and that stands for the call if the process dies

    def __init__(self, signature: Signature, input_values: list[StoredValues], why_no_values: str | None) -> None:
        self.signature = signature
        self.input_values = input_values  # one for each input tensor, unless the case has no values at all
        self.input_copies: dict[int, bytes] = {}  # the bytes of the small inputs before the call, by index
        self.rows: CallRows | None = None  # the rows that the call touches, if only those of some tensors are kept
        self.why_no_values = why_no_values  # None if the case has values
        self.why_no_outputs = why_no_values  # None if the outputs' values are to be kept
        # The template is the head's text with a placeholder for each tensor's values.
        template = signature.template
        self.head = template.fill(input_values) if why_no_values is None else template.fill_with_omission(why_no_values)
        self.digest = head_digest(self.head)
        # The case that `id` names is either an earlier one, or an unfinished one that was written for this call.
        self.earlier_case: CaseOnDisk | None = None
        self.unfinished: UnfinishedCase | None = None
        # whether this call looks for its files on disk, and does not only trust `earlier_case`
        self.checks_its_files = True
        # for a case without values, the outputs that `earlier_case` has
        self.earlier_outputs: OutputSignature | None = None
        self.launch_watch: LaunchWatch | None = None  # sees whether the kernels that the call launches use TF32
