"""`CallObserver`, the protocol of the objects that write calls down, and `RunningCall`, which they get for each call.

A signature describes a call without its tensors' values: it has the op, the tensors' shapes and dtypes, and the other
arguments. An `OutputSignature` describes a result in the same way. A *live* tensor is the program's own tensor object,
and not a description of it.
"""

from __future__ import annotations

from collections.abc import Callable
from traceback import format_exception_only
from typing import Any, Protocol, TypeVar, cast

from msgspec import Raw

from optrace.model.mask import OpSelection
from optrace.model.protocols import Adapter, StreamWaiting
from optrace.recording.settings import Settings
from optrace.recording.signature.credentials import hide_credentials
from optrace.recording.signature.lookup import CallScanner
from optrace.recording.signature.rows import CallRows
from optrace.recording.signature.signatures import OutputSignature, Signature
from optrace.recording.summary_data import run_summary
from optrace.runtime import adapters
from optrace.runtime.layers import has_turned_out_random
from optrace.runtime.stored_tensors import StoredTensors
from optrace.store.log.entries import NO_STATS

State = TypeVar("State")

_LONGEST_ERROR = 500  # characters


class CallObserver(Protocol[State]):
    """An object that is told when each recorded call begins and ends.

    Several threads may use one observer at once. Ops that the observer itself calls are not recorded.

    If `begin` returns a state, exactly one of `end` and `abandon` follows. If a method raises, it must clean up after
    itself. The call then counts as not recorded, the observers that still expect its end get `abandon`, and the program
    goes on.
    """

    def begin(self, call: RunningCall, /) -> State | None:
        """Handle a call before it runs. Return the state that `end` will need, or None to skip `end`."""

    def end(self, call: RunningCall, state: State, /) -> None:
        """Handle a call that has returned or raised. The program gets whatever is left in `call.result`."""

    def abandon(self, call: RunningCall, state: State, /) -> None:
        """Clean up after a call whose end will not be reported. This must not raise."""


class RunningCall(CallScanner):
    """A call that is being recorded, from just before it runs until its observers have handled its end.

    The base class scans the arguments and the result, and collects their live tensors in `tensors` and their addresses
    in `addresses`. Both lists have an item for each occurrence of a tensor: first among the inputs, and later among the
    outputs. This class inherits the scanner, and does not hold one, because that saves an object on every call.
    """

    __slots__ = (
        "args",
        "file",
        "function",
        "has_faulted",
        "input_addresses",
        "keeps_values",
        "kwargs",
        "line",
        "module",
        "number",
        "observer",
        "observer_state",
        "output_addresses",
        "outputs",
        "parent_number",
        "raised",
        "result",
        "selection",
        "settings",
        "shortcut",
        "signature",
        "stats",
        "stored_tensors",
    )  # fmt: skip

    # None, or a `RepeatShortcut`, which logs a call that repeats an earlier one more quickly than the observers would.
    # If the shortcut has logged the call's start, then no observer has seen the call, and most other fields are unset.
    shortcut: Any

    # These are set before the observers' `begin`.
    number: int  # counts the recorded calls of the process, from 1
    parent_number: int | None  # the number of the recorded call that this one is inside
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    signature: Signature
    input_addresses: list[int]  # one for each of `signature.tensors`
    selection: OpSelection  # how the user's list of ops, as in GEN_CASE_OP_NAME, selects this op
    file: str  # the source file that made the call; empty if that is unknown
    line: int
    module: str  # the path of the model's layer that is running, such as "layers.3.mlp"
    settings: Settings  # the capture settings under which the call is recorded
    keeps_values: bool  # whether the input values go to disk: see `mark_values_kept`
    stored_tensors: StoredTensors | None  # see `track_stored_tensors`
    observer: CallObserver[Any]  # the one observer, or a chain that passes the call on to several
    observer_state: Any  # what `observer.begin` returned
    raised: BaseException | None  # None until the call has raised

    # These are set before the observers' `end`. `outputs` and `output_addresses` are set only if `raised` is None.
    result: Any
    # Whether `raised` is an error that a device, such as a GPU, reported when optrace waited for it. The op itself has
    # then returned normally, so the program has not seen the error.
    has_faulted: bool
    outputs: OutputSignature
    output_addresses: list[int]  # one for each of `outputs.tensors`
    stats: Raw  # JSON with statistics of the outputs' values. An observer may set it, and later observers log it.

    def input_tensors(self) -> list[Any]:
        """Return the live tensor for each of `signature.tensors`."""
        return self.signature.without_repeated_tensors(self.tensors)

    def output_tensors(self) -> list[Any]:
        """Return the live tensor for each of `outputs.tensors`."""
        return self.outputs.without_repeated_tensors(self.tensors)

    def find_rows(self) -> CallRows | None:
        """Return which rows of its large inputs this call touches, or None if the op has no `Arg(rows=...)` hint.

        With that hint, the user names the only rows that need recording, such as some pages of a KV cache. Call this
        before the op runs. It may copy the indices from a device.
        """
        signature = self.signature
        if not signature.has_row_hints:
            return None
        hints = signature.op.hints
        # The op's hints may be a function of the arguments. `self.hints` then has that function's result for this call.
        return CallRows(signature, self.hints if callable(hints) else hints, self.input_tensors())

    def track_stored_tensors(self) -> None:
        """Count as outputs the tensors that the call will put into its arguments, as a KV cache's `update` does."""
        if self.signature.container_positions:
            self.stored_tensors = StoredTensors(self.signature.container_positions, (*self.args, *self.kwargs.values()))

    def mark_values_kept(self, outputs_too: bool) -> None:
        """Note that the call's values go to disk, so that its description may include the program's data too.

        `describe_error` then includes the exception's message. With `outputs_too`, `outputs` includes the numbers and
        strings that the call returns.
        """
        self.keeps_values = True
        self.omits_numbers_and_strings = not outputs_too

    def describe_error(self) -> str:
        """Return the exception's type, and also its message if values are kept. The message may reveal data."""
        assert self.raised is not None
        if not self.keeps_values:
            return type(self.raised).__name__
        text = "".join(format_exception_only(self.raised)).strip()
        # These are the passwords and keys that were found in the call's arguments.
        text = hide_credentials(text, self.signature.secret_remover.credentials)
        return text[:_LONGEST_ERROR].encode(errors="replace").decode()

    def end(self, result: Any, raised: BaseException | None) -> Any:
        """Tell the observers how the call ended, and return the result for the program."""
        state = self.observer_state
        self.result = result
        self.raised = raised
        self.has_faulted = False
        self.stats = NO_STATS
        try:
            if raised is None:
                stored = None if self.stored_tensors is None else self.stored_tensors.stored()
                outputs = self.outputs = self.signature.outputs_of(result, stored, self)
                self.output_addresses = outputs.without_repeated_tensors(self.addresses)
                if has_turned_out_random(self.signature.op):  # The call drew random numbers, so its case must say so.
                    self.signature = self.signature.copy_marked_random
                if self.settings.syncs_after_each_op or (
                    self.keeps_values and outputs.tensor_index_for_each_accelerator
                ):
                    self._wait_for_devices()
        except BaseException:
            if state is not None:
                self.observer.abandon(self, state)
            raise
        if state is not None:
            self.observer.end(self, state)
        run_summary.call_counter[0] += 1  # counts the call for the summary that is printed at exit
        return self.result

    def wait_for_copies_into_inputs(self) -> None:
        """Wait until the inputs can be read. A device may still be copying data into an input on the CPU."""
        descriptions = self.signature.descriptions
        if self.signature.tensor_index_for_each_accelerator and any(
            description.device == "cpu" for description in descriptions
        ):
            self._wait_for_streams(self.signature.tensor_index_for_each_accelerator)

    def wait_for_outputs(self) -> None:
        """Wait until the outputs can be read. If a device reports an error, it counts as raised by the call."""
        try:
            self._wait_for_streams(self.outputs.tensor_index_for_each_accelerator)
        except RuntimeError as fault:
            self.raised = fault
            self.has_faulted = True

    def _wait_for_devices(self) -> None:
        """Wait for the work that the call has queued. If a device reports an error, it counts as raised by the call."""
        try:
            if self.settings.syncs_after_each_op:
                for tensor in self.tensors:
                    _adapter_for(tensor).sync(tensor)
            if self.keeps_values:
                self._wait_for_streams(self.outputs.tensor_index_for_each_accelerator)
        except RuntimeError as fault:
            self.raised = fault
            self.has_faulted = True

    def _wait_for_streams(self, tensor_indices: list[int]) -> None:
        """Wait for the work that this thread has queued on the devices of these items of `tensors`."""
        for index in tensor_indices:
            tensor = self.tensors[index]
            adapter = _adapter_for(tensor)
            if hasattr(adapter, "wait_for_stream"):
                cast("StreamWaiting", adapter).wait_for_stream(tensor)
            else:
                adapter.sync(tensor)


def _adapter_for(tensor: Any) -> Adapter:
    """Return the adapter, which is optrace's code for one framework, that handles this live tensor."""
    return adapters.load(adapters.describe(tensor).framework)
