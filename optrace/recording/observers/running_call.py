"""What an observer provides, and what it is told about a call.

An observer is told when each recorded call begins and ends. A signature describes a call's inputs, or its outputs,
without the tensors' values. A live tensor is the program's own tensor object, and not a description of it.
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
    """A consumer of recorded calls. Several threads may use one at once, and ops that it calls are not recorded.

    If `begin` returns a state, exactly one of `end` and `abandon` follows. If a method raises, it must clean up after
    itself. The call then counts as not recorded, observers that still await its end get `abandon`, and the program
    goes on.
    """

    def begin(self, call: RunningCall, /) -> State | None:
        """See a call before it runs. Return whatever `end` will need, or None to hear no more of this call."""

    def end(self, call: RunningCall, state: State, /) -> None:
        """See a call that has returned or raised. The program gets whatever is left in `call.result`."""

    def abandon(self, call: RunningCall, state: State, /) -> None:
        """Clean up after a call whose end will not be reported. This must not raise."""


class RunningCall(CallScanner):
    """A call that is being recorded, from just before it runs until its observers have seen its end.

    Its base class goes through the arguments and the result, and collects the tensors in them. Inheriting that saves an
    object on every call. So `tensors` and `addresses` list each occurrence of a tensor: first among the inputs, and
    later among the outputs.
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
        "repeat",
        "result",
        "selection",
        "settings",
        "signature",
        "stats",
        "stored_tensors",
    )  # fmt: skip

    # If this is set, it is a shortcut for repeated calls, which tries to log this call's end. If it has logged the
    # start too, no observer has seen the call, and most other fields are unset.
    repeat: Any  # These are set before the observers' `begin`.
    number: int  # counts the recorded calls of the process, from 1
    parent_number: int | None  # of the recorded call that this one is inside
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    signature: Signature
    input_addresses: list[int]  # one for each of `signature.tensors`
    selection: OpSelection  # how the user's list of ops, as in GEN_CASE_OP_NAME, selects this op
    file: str  # of the call site; empty if that is unknown
    line: int
    module: str  # the place in the model, such as "layers.3.mlp"
    settings: Settings  # those with which the call is recorded
    keeps_values: bool  # whether the input values go to disk: see `mark_values_kept`
    stored_tensors: StoredTensors | None  # see `track_stored_tensors`
    observer: CallObserver[Any]  # which may pass the call on to several others
    observer_state: Any  # what its `begin` returned
    raised: BaseException | None  # None until the call has raised

    # These are set before the observers' `end`. The last two are set only if `raised` is None.
    result: Any
    has_faulted: bool  # whether `raised` is a device's fault that optrace has found, and the program has not yet seen
    outputs: OutputSignature
    output_addresses: list[int]  # one for each of `outputs.tensors`
    stats: Raw  # JSON with figures about the outputs' values. An observer may set it, for the writers that come later.

    def input_tensors(self) -> list[Any]:
        """Return the live tensor for each of `signature.tensors`."""
        return self.signature.one_per_tensor(self.tensors)

    def output_tensors(self) -> list[Any]:
        """Return the live tensor for each of `outputs.tensors`."""
        return self.outputs.one_per_tensor(self.tensors)

    def find_rows(self) -> CallRows | None:
        """Return the rows that this call touches, as the user declared with `Arg(rows=...)`, or else None.

        Ask before the call runs. The indices are read from their device, if they lie on one.
        """
        signature = self.signature
        if not signature.has_row_hints:
            return None
        hints = signature.op.hints
        # If the op computes its hints for each call, the base class has kept this call's in `self.hints`.
        return CallRows(signature, self.hints if callable(hints) else hints, self.input_tensors())

    def track_stored_tensors(self) -> None:
        """Count as outputs the tensors that the call will put into its arguments, as a KV cache's `update` does."""
        if self.signature.container_positions:
            self.stored_tensors = StoredTensors(self.signature.container_positions, (*self.args, *self.kwargs.values()))

    def mark_values_kept(self, outputs_too: bool) -> None:
        """Note that the call's values go to disk, so that what describes the call may quote its data.

        `describe_error` then has the exception's message. With `outputs_too`, `outputs` has the returned numbers and
        strings.
        """
        self.keeps_values = True
        self.omits_numbers_and_strings = not outputs_too

    def describe_error(self) -> str:
        """Return the exception's type. Its message may quote the data, so it is added only where values are kept."""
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
                self.output_addresses = outputs.one_per_tensor(self.addresses)
                if has_turned_out_random(self.signature.op):
                    self.signature = self.signature.copy_marked_random
                if self.settings.syncs_after_each_op or (self.keeps_values and outputs.one_index_per_device):
                    self._wait_for_devices()
        except BaseException:
            if state is not None:
                self.observer.abandon(self, state)
            raise
        if state is not None:
            self.observer.end(self, state)
        run_summary.call_counter[0] += 1  # for the summary at exit
        return self.result

    def wait_for_input_copies(self) -> None:
        """Wait until the inputs can be read. A queued copy from a device may still be filling an input on the host."""
        descriptions = self.signature.descriptions
        if self.signature.one_index_per_device and any(description.device == "cpu" for description in descriptions):
            self._wait_for_streams(self.signature.one_index_per_device)

    def wait_for_outputs(self) -> None:
        """Wait until the outputs can be read. A fault that a device reports counts as raised by the call."""
        try:
            self._wait_for_streams(self.outputs.one_index_per_device)
        except RuntimeError as fault:
            self.raised = fault
            self.has_faulted = True

    def _wait_for_devices(self) -> None:
        """Wait for the work that the call has queued. A fault that a device reports counts as raised by the call."""
        try:
            if self.settings.syncs_after_each_op:
                for tensor in self.tensors:
                    _adapter_for(tensor).sync(tensor)
            if self.keeps_values:
                self._wait_for_streams(self.outputs.one_index_per_device)
        except RuntimeError as fault:
            self.raised = fault
            self.has_faulted = True

    def _wait_for_streams(self, occurrences: list[int]) -> None:
        """Wait for the work that this thread has queued on the devices of the tensors with these indices."""
        for index in occurrences:
            tensor = self.tensors[index]
            adapter = _adapter_for(tensor)
            if hasattr(adapter, "wait_for_stream"):
                cast("StreamWaiting", adapter).wait_for_stream(tensor)
            else:
                adapter.sync(tensor)


def _adapter_for(tensor: Any) -> Adapter:
    return adapters.load(adapters.describe(tensor).framework)
