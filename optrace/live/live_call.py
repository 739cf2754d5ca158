"""A call of an operator that the running program makes: its arguments, its place, and a description of its inputs.

A *signature* is one op with one set of shapes, dtypes and other arguments. It has no values of tensors, so many calls
share it.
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

    file: str  # empty if the caller is unknown
    line: int
    module: str  # the path of the model's layer, such as "layers.3.mlp"
    step: int  # the turn of the program's main loop

    def log_line(self, number: int, op: str, case_id: str, addresses: list[int]) -> CallBegin:
        """Return the line for the log of calls which says that this thread begins a call here and now.

        `number` is the call's number in this process, and `addresses` are those of its input tensors.
        """
        return CallBegin(
            number,
            time.time_ns(),
            get_ident(),  # of this thread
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
    # The scanner has gone through the arguments. Its `tensors` lists a tensor twice if the call passes it twice.
    scanner: CallScanner
    rows: CallRows | None = None  # set by `find_touched_rows`

    def one_tensor_per_device(self) -> list[Any]:
        """Return one input on each device that the call uses, other than the host."""
        return [self.scanner.tensors[index] for index in self.signature.tensor_index_for_each_accelerator]

    def find_touched_rows(self) -> None:
        """Find the rows of large tensors that the call will touch, and put them into `rows` and `signature`.

        The user names those rows with `optrace.Arg(rows=...)`, in the op's `hints`. The call must not have run yet.
        """
        op = self.signature.op
        # If a function computes the hints for each call, the scanner has kept its result.
        hints = self.scanner.hints if callable(op.hints) else op.hints
        self.rows = CallRows(self.signature, hints, self.tensors)
        self.signature = self.rows.signature


def describe_inputs(
    op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], params: Mapping[str, Any] | None
) -> DescribedInputs:
    """Return a call's signature and its distinct tensors. The arguments are as in the fields of `LiveCall`."""
    scanner = CallScanner()
    # The key is a hashable summary of the call, without its tensors' values.
    if op.has_plain_arguments and not kwargs and not params:  # the usual case, which is quicker
        key: CallKeyFields = (op, scanner.scan(args))
    else:
        key = full_key(op, args, kwargs, params, scanner)
    # Strings inside objects are kept, because a kernel may need them.
    signature = signature_of(key, scanner, keeps_private_strings=True)
    tensors, addresses = scanner.tensors, scanner.addresses
    if len(tensors) != len(signature.tensors):  # A tensor is passed twice.
        tensors, addresses = signature.without_repeated_tensors(tensors), signature.without_repeated_tensors(addresses)
    return DescribedInputs(signature, tensors, addresses, scanner)


class LiveCall(msgspec.Struct):
    """A call that the program is making."""

    op: Op
    function: Callable[..., Any]  # the function that the program called
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    params: Mapping[str, Any] | None  # further named values that belong to the call, besides its arguments
    caller: FrameType | None
    module: str  # the path of the model's layer that makes the call
    settings: Settings  # such as the folder for test cases, and the limit on its size

    def place(self) -> PlaceInProgram:
        caller = self.caller
        if caller is None:
            return PlaceInProgram("", 0, self.module, stack.current_step)
        return PlaceInProgram(caller.f_code.co_filename, caller.f_lineno or 0, self.module, stack.current_step)

    def describe_inputs(self) -> DescribedInputs:
        return describe_inputs(self.op, self.args, self.kwargs, self.params)

    def track_stored_tensors(self, signature: Signature) -> StoredTensors | None:
        """Return an object that will list the tensors which the call stores in its arguments, as in a cache.

        Return None if no argument is a container, such as a list or an object, in which a tensor could be stored.
        """
        if not signature.container_positions:
            return None
        return StoredTensors(signature.container_positions, (*self.args, *self.kwargs.values()))
