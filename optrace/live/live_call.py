"""A call of the running program, and its description.

A signature describes a call's inputs without the tensors' values, and is shared by all calls that are alike. A *hint*
is what the user says of an argument with `optrace.Arg`. A *step* is one turn of the program's main loop.
"""

import time
from collections.abc import Callable, Mapping
from threading import get_ident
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


class PlaceInProgram(msgspec.Struct, frozen=True, gc=False):
    """Where and when the program made a call."""

    file: str  # empty if that is unknown
    line: int
    module: str  # the path of the model's layer, such as "layers.3.mlp"
    step: int

    def log_line(self, number: int, op: str, case_id: str, addresses: list[int]) -> CallBegin:
        """Return the line for the call log that says that this thread begins a call here and now."""
        return CallBegin(
            number,
            time.time_ns(),
            get_ident(),
            op,
            case_id,
            addresses,
            self.file,
            self.line,
            self.module,
            step=self.step,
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
    """The inputs of one call: their signature, and each distinct tensor with its address."""

    signature: Signature
    tensors: list[Any]
    addresses: list[int]
    scanner: CallScanner  # lists each occurrence of a tensor in the arguments, also where one is passed twice
    rows: CallRows | None = None  # set by `find_rows`, if the call touches only some rows of a tensor

    def one_tensor_per_device(self) -> list[Any]:
        """Return one input on each device that the call uses, other than the host."""
        return [self.scanner.tensors[index] for index in self.signature.one_index_per_device]

    def find_rows(self) -> None:
        """Read the call's hints `Arg(rows=...)` into `rows` and `signature`. The call must not have run yet."""
        op = self.signature.op
        self.rows = CallRows(self.signature, self.scanner.hints if callable(op.hints) else op.hints, self.tensors)
        self.signature = self.rows.signature


def describe_inputs(
    op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], params: Mapping[str, Any] | None
) -> DescribedInputs:
    """Return a call's signature and its distinct tensors."""
    scanner = CallScanner()
    # The key is a hashable summary of the call, without its tensors' values.
    if op.has_plain_arguments and not kwargs and not params:  # the usual case, which is quicker
        key: CallKeyFields = (op, scanner.scan(args))
    else:
        key = full_key(op, args, kwargs, params, scanner)
    signature = signature_of(key, scanner, True)  # True keeps the strings inside objects, which a kernel may need.
    tensors, addresses = scanner.tensors, scanner.addresses
    if len(tensors) != len(signature.tensors):  # A tensor is passed twice.
        tensors, addresses = signature.one_per_tensor(tensors), signature.one_per_tensor(addresses)
    return DescribedInputs(signature, tensors, addresses, scanner)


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

    def place(self) -> PlaceInProgram:
        caller = self.caller
        if caller is None:
            return PlaceInProgram("", 0, self.module, stack.current_step)
        return PlaceInProgram(caller.f_code.co_filename, caller.f_lineno or 0, self.module, stack.current_step)

    def describe_inputs(self) -> DescribedInputs:
        return describe_inputs(self.op, self.args, self.kwargs, self.params)

    def track_stored_tensors(self, signature: Signature) -> StoredTensors | None:
        """Return an object that will list the tensors which the call puts into its arguments, if it could put any."""
        if not signature.container_positions:
            return None
        return StoredTensors(signature.container_positions, (*self.args, *self.kwargs.values()))
