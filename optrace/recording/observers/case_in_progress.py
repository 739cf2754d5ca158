"""What is remembered about a case while its call runs, and after it has been written.

A case is the file that describes one call. Its *head* is the first part of its text, which has the inputs. An
*unfinished* case is a head that is written before the call runs, so that it is on disk if the process crashes. Calls
with equal inputs share one case.

A signature describes a call without its tensors' values: it has the op, the tensors' shapes and dtypes, and the other
arguments. An `OutputSignature` describes a result in the same way.
"""

from optrace.model.record import StoredValues
from optrace.recording.signature.rows import CallRows
from optrace.recording.signature.signatures import OutputSignature, Signature
from optrace.runtime.adapters.launch_precision import LaunchWatch
from optrace.store.case_file import head_digest
from optrace.store.folder import UnfinishedCase
from optrace.store.writers.check_schedule import CheckSchedule


class CaseOnDisk(CheckSchedule):
    """A finished case that has been written to disk.

    The user may delete its file at any time. The base class decides when to check that the file still exists.
    """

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
        "meta",
        "rows",
        "signature",
        "unfinished",
        "why_no_outputs",
        "why_no_values",
    )  # fmt: skip

    id: str  # the id of a case on disk that has these inputs. It stands for the call if the process dies.

    def __init__(self, signature: Signature, input_values: list[StoredValues], why_no_values: str | None) -> None:
        self.signature = signature
        self.input_values = input_values  # one for each input tensor, unless the case has no values at all
        self.input_copies: dict[int, bytes] = {}  # the bytes of the small inputs before the call, by index
        self.rows: CallRows | None = None  # set if only the touched rows of some tensors are kept, as for a KV cache
        self.why_no_values = why_no_values  # the reason why the case has no values, or None if it has them
        self.why_no_outputs = why_no_values  # the same for the outputs' values
        self.meta = signature.record.meta  # the notes in the head. Another thread may give the signature other notes.
        # The template is the head's text with a placeholder for each tensor's values.
        template = signature.template
        self.head = template.fill(input_values) if why_no_values is None else template.fill_with_omission(why_no_values)
        self.digest = head_digest(self.head)  # a hash of the head
        # `id` names one of these two: an earlier call's case with the same head, or this call's unfinished case.
        self.earlier_case: CaseOnDisk | None = None
        self.unfinished: UnfinishedCase | None = None
        # False if `earlier_case` was found on disk so recently that this call need not check for its files again.
        self.checks_its_files = True
        # The description of the outputs in `earlier_case`. It is set only for a case without values.
        self.earlier_outputs: OutputSignature | None = None
        # This notices whether the call launches GPU kernels that compute in a lower precision, such as TF32.
        self.launch_watch: LaunchWatch | None = None
