"""A call of the running program, and its description.

A signature describes a call's inputs without the tensors' values, and is shared by all calls that are alike. A *live*
tensor is a framework's own object, and a `Tensor` is only its description. A walk is one pass over nested arguments,
which collects the live tensors in them. Its *key* is a hashable summary of those arguments, without tensors' values.

`CallScanner` is the walk over a call's arguments, and `CallKeyFields` the key of a whole call. A *hint* is what the
user says of an argument with `optrace.Arg`. A signature's `containers` say which arguments, such as lists, could be
given new tensors. A *step* is one turn of the program's main loop.
"""

from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import msgspec

from optrace.model.op import Op
from optrace.recording.settings import Settings
from optrace.recording.signature.lookup import CallKeyFields, CallScanner, full_key, signature_of
from optrace.recording.signature.rows import CallRows
from optrace.recording.signature.signatures import Signature
from optrace.runtime import stack
from optrace.runtime.stored_tensors import StoredTensors
from optrace.store.log.entries import CallBegin
from optrace.store.log.logged_call import shorten_site


class LivePlace(msgspec.Struct, frozen=True, gc=False):
    """Where and when the program made a call."""

    file: str  # empty if that is unknown
    line: int
    module: str  # the path of the model's layer, such as "layers.3.mlp"
    step: int

    def log_line(self, number: int, time: int, thread: int, op: str, case_id: str, addresses: list[int]) -> CallBegin:
        """Return the line with which a call at this place begins in the call log."""
        return CallBegin(
            number, time, thread, op, case_id, addresses, self.file, self.line, self.module, step=self.step
        )

    def describe(self, rank: int) -> str:
        """Return text such as "step 3, rank 1, in layers.0, train.py:12", given the rank of the call's process."""
        parts = [f"step {self.step}"]
        if rank:
            parts.append(f"rank {rank}")
        if self.module:
            parts.append(f"in {self.module}")
        if self.file:
            parts.append(shorten_site(f"{self.file}:{self.line}"))
        return ", ".join(parts)


class DescribedInputs(msgspec.Struct, gc=False):
    """The inputs of one call: their signature, and the live tensor and its address for each of the signature's."""

    signature: Signature
    tensors: list[Any]
    addresses: list[int]
    walk: CallScanner  # has each occurrence of a tensor, also where one is passed twice
    rows: CallRows | None = None  # set by `find_rows`, if the call touches only some rows of a tensor

    def find_rows(self) -> None:
        """Read the call's hints `Arg(rows=...)` into `rows` and `signature`. The call must not have run yet."""
        op = self.signature.op
        self.rows = CallRows(self.signature, self.walk.hints if callable(op.hints) else op.hints, self.tensors)
        self.signature = self.rows.signature


class LiveCall(msgspec.Struct):
    """A call that the program is making."""

    op: Op
    function: Callable[..., Any]  # the program's own
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    params: Mapping[str, Any] | None  # named values that belong to the call beside its arguments
    caller: FrameType | None
    module: str
    settings: Settings  # among them, the folder for cases and the limit on its size

    def place(self) -> LivePlace:
        caller = self.caller
        if caller is None:
            return LivePlace("", 0, self.module, stack.current_step)
        return LivePlace(caller.f_code.co_filename, caller.f_lineno or 0, self.module, stack.current_step)

    def describe_inputs(self) -> DescribedInputs:
        """Return the call's signature and its distinct tensors. `pick` drops the later occurrences of a tensor."""
        walk = CallScanner()
        op = self.op
        if op.has_plain_arguments and not self.kwargs and not self.params:  # the usual case, which is quicker
            key: CallKeyFields = (op, walk.scan(self.args))
        else:
            key = full_key(op, self.args, self.kwargs, self.params, walk)
        signature = signature_of(key, walk, True)  # True keeps the strings inside objects, which a kernel may need.
        return DescribedInputs(
            signature, signature.one_per_tensor(walk.tensors), signature.one_per_tensor(walk.addresses), walk
        )

    def track_stored_tensors(self, signature: Signature) -> StoredTensors | None:
        """Return an object that will list the tensors which the call puts into its arguments, if it could put any."""
        if not signature.container_positions:
            return None
        return StoredTensors(signature.container_positions, (*self.args, *self.kwargs.values()))
