"""What one call did with NaNs and infinities, read from its live tensors, which are a framework's own objects.

A call's *effect* says whether it made such a value, made a mask, or passed one on. A tensor's *role* says how the op
uses it: it only writes an "out", reads and writes an "inout", and leaves nothing of meaning in a "scratch".

A *mask* is a tensor that is filled with -Inf on purpose. An op's `hints` give its arguments' roles, or are a function
that does. A `Tensor` is a description, and has `rows` set if the call touches only some rows. *Stored* tensors are
those that a call puts into its arguments. `inputs.scanner.tensors` lists the tensors in the arguments, and
`one_index_per_device` has the indices of those on a device. `free_results` says which results may differ between
devices, and how. `find_tagged` here finds the names of the tensors in a result.
"""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from optrace.live.live_call import DescribedInputs, LiveCall
from optrace.live.live_case import CallOutputs, make_case
from optrace.live.live_values import copy_values, have_same_values, wait_for_device
from optrace.live.nan.counting import count_in, has_zero, is_finite
from optrace.metrics.nonfinite.counts import NonFiniteCounts, count_non_finite
from optrace.metrics.nonfinite.effects import CallEffect, explain_outputs
from optrace.metrics.nonfinite.loss_scaling import is_division, is_float16_overflow
from optrace.model.dtypes import DTYPES
from optrace.model.nodes import find_tagged
from optrace.model.op import Op
from optrace.model.record import Tensor
from optrace.runtime import adapters
from optrace.runtime.flatten import ArgumentScanner
from optrace.runtime.rows.live import read_elements
from optrace.store.case import Case


@lru_cache(4096)
def written_arguments(op: Op) -> dict[str, str | None]:
    """Return the role of each argument that one of a framework's own ops writes, by the argument's name."""
    assert not callable(op.hints)
    return {name: hint.role for name, hint in op.hints.items() if hint.role in ("out", "inout")}


class SearchedCall:
    """One call whose outputs are searched. Make it before the call runs, unless the call writes no input.

    `inputs` is None for one of a framework's own ops. Such a call is described only if an output is not finite.
    """

    def __init__(self, call: LiveCall, inputs: DescribedInputs | None) -> None:
        self.call = call
        self._inputs = inputs
        self._written: list[Any] = []  # the live inputs that the call may write
        self._old_values: dict[int, Any] = {}  # of those that it may also read, by the id of the live tensor
        self._stored_tensors = None
        self._result: Any = None
        self._stored: dict[str, Any] | None = None
        if call.op.framework is not None and not callable(call.op.hints):
            self._keep_written_arguments()
        elif inputs is not None:
            self._keep_writable_inputs(inputs)
            self._stored_tensors = call.track_stored_tensors(inputs.signature)

    def _keep_written_arguments(self) -> None:
        call = self.call
        for name, role in written_arguments(call.op).items():
            position = call.op.parameters.index(name) if name in call.op.parameters else len(call.args)
            scanner = ArgumentScanner()  # collects the tensors in the argument, which may be a list
            scanner.scan([call.args[position] if position < len(call.args) else call.kwargs.get(name)])
            self._written += scanner.tensors
            if role == "inout":
                self._old_values |= {id(live): copy_values(live) for live in scanner.tensors}

    def _keep_writable_inputs(self, inputs: DescribedInputs) -> None:
        """Copy each float input that the call might write. A model's parameters are taken to be only read."""
        for tensor, live in zip(inputs.signature.tensors.values(), inputs.tensors, strict=True):
            is_undeclared = (
                tensor.role is None and not self.call.op.declares_writes and "parameter" not in tensor.traits
            )
            if (is_undeclared or tensor.role in ("out", "inout")) and not tensor.unsupported:
                self._written.append(live)
                if tensor.role != "out" and not adapters.is_tracer(live):
                    self._old_values[id(live)] = _keep(live, tensor)

    @property
    def inputs(self) -> DescribedInputs:
        if self._inputs is None:
            self._inputs = self.call.describe_inputs()
        return self._inputs

    def end(self, result: Any) -> None:
        self._result = result
        self._stored = None if self._stored_tensors is None else self._stored_tensors.stored()

    def is_plainly_finite(self) -> bool:
        """Return whether all that the call gave is finite, without describing the call. False decides nothing."""
        if self._inputs is not None and self._inputs.rows is not None:
            return False
        scanner = ArgumentScanner()
        scanner.scan([self._result, self._stored])
        tensors = {id(live): live for live in (*scanner.tensors, *self._written)}
        return all(map(is_finite, tensors.values())) and not _is_non_finite_number(self._result)

    @cached_property
    def _outputs(self) -> CallOutputs:
        inputs = self.inputs
        for live in inputs.one_tensor_per_device():  # A queued copy may still be filling a result on the host.
            wait_for_device(live)
        return CallOutputs.describe(inputs, inputs.tensors, self._result, self._stored)

    def _named_inputs(self) -> Iterator[tuple[str, Tensor, Any]]:
        """Yield the name, the description and the live tensor of each input."""
        for (name, tensor), live in zip(self.inputs.signature.tensors.items(), self.inputs.tensors, strict=True):
            yield name, tensor, live

    def value_before(self, live: Any) -> Any:
        """Return a live tensor with the values that an input had before the call."""
        return self._old_values.get(id(live), live)

    @cached_property
    def input_counts(self) -> dict[str, NonFiniteCounts]:
        """The counts, before the call, of each input that the call reads."""
        counts = {}
        for name, tensor, live in self._named_inputs():
            if tensor.role not in ("out", "scratch"):
                values = self._old_values[id(live)] if id(live) in self._old_values else _named_part(live, tensor)
                counts[name] = _count_if_needed(values)
        return counts

    @cached_property
    def output_tensors(self) -> dict[str, Any]:
        """The live tensors that the call returned or stored, and the inputs in which it put new NaNs or infinities."""
        described = self._outputs.signature
        new_tensors = zip(described.tensors.items(), self._outputs.tensors, strict=True)
        tensors = {name: live for (name, tensor), live in new_tensors if tensor.role != "scratch"}
        for name in self._unused_results():
            tensors.pop(name, None)
        returned_names = find_tagged(described.outcome.result, "tensor")
        written_ids = set(map(id, self._written))
        for name, tensor, live in self._named_inputs():
            if id(live) in written_ids or name in returned_names:
                values = _named_part(live, tensor)
                if id(live) not in self._old_values or self._is_worse_than_before(name, values):
                    tensors[name] = values
        return tensors

    def _unused_results(self) -> list[str]:
        """Return the names of the results that a device may fill with anything, as attention may its padded sums."""
        record = self.inputs.signature.record
        portable_ops = adapters.portable_ops(record.op)  # the adapter that knows how the op differs between devices
        freedoms = portable_ops.free_results(record) if portable_ops else {}
        return [f"result[{position}]" for position, freedom in freedoms.items() if freedom == "unused"]

    def _is_worse_than_before(self, name: str, values: Any) -> bool:
        """Return whether an input has other NaNs or infinities than it had. A new cache may hold any bits at first."""
        now = _count_if_needed(values)
        if not (now.nan or now.has_inf):
            return False
        before = self.input_counts[name]
        return now.nan > before.nan or now.plus_inf > before.plus_inf or now.minus_inf > before.minus_inf

    @cached_property
    def output_counts(self) -> dict[str, NonFiniteCounts]:
        counts = {name: _count_if_needed(live) for name, live in self.output_tensors.items()}
        if _is_non_finite_number(self._result):
            counts["result"] = count_non_finite(np.asarray(self._result))
        return counts

    @cached_property
    def _plain_counts(self) -> list[NonFiniteCounts]:
        """The counts of the arguments that are floats, such as the value with which a mask is filled."""
        values = [value for value in (*self.call.args, *self.call.kwargs.values()) if isinstance(value, float)]
        return [count_non_finite(np.asarray(value)) for value in values]

    @property
    def was_asked_for_inf(self) -> bool:
        return any(counts.has_inf for counts in self._plain_counts)

    @cached_property
    def effect(self) -> CallEffect:
        if not any(counts.nan or counts.has_inf for counts in self.output_counts.values()):
            return CallEffect("finite")
        dtypes = dict.fromkeys(self.output_counts, "float64") | self._output_dtypes
        return explain_outputs(self.output_counts, dtypes, self.input_counts, self._plain_counts)

    @property
    def _output_dtypes(self) -> dict[str, str]:
        return {name: adapters.describe(live).dtype for name, live in self.output_tensors.items()}

    def is_overflow(self) -> bool:
        """Return whether smaller gradients could have prevented the NaN or Inf that the call made."""
        op, tensors = self.call.op.name, self.inputs.tensors
        divides_by_zero = is_division(op) and bool(tensors) and has_zero(self.value_before(tensors[-1]))
        has_inf = any(counts.has_inf for counts in self.output_counts.values())
        return is_float16_overflow(op, self._output_dtypes.values(), has_inf, divides_by_zero)

    def kept_case(self, error: str | None = None) -> Case:
        """Return the call as a case with copies of its values. `error` is the exception, if the call raised."""
        before, changed = [], {}
        written_ids = set(map(id, self._written))
        for index, (_, tensor, live) in enumerate(self._named_inputs()):
            now = live if tensor.unsupported else _keep(live, tensor)
            before.append(self._old_values.get(id(live), now))
            if id(live) in written_ids and (tensor.role == "out" or not have_same_values(before[-1], now)):
                changed[index] = now
        if error is not None:
            return make_case(self.inputs, before, error, {})
        outputs = CallOutputs(self._outputs.signature, list(map(copy_values, self._outputs.tensors)))
        return make_case(self.inputs, before, outputs, changed)


def _named_part(live: Any, tensor: Tensor) -> Any:
    """Return the tensor, or a copy of those of its rows that `Arg(rows=...)` names."""
    return live if tensor.rows is None else read_elements(live, tensor)


def _keep(live: Any, tensor: Tensor) -> Any:
    return copy_values(live) if tensor.rows is None else read_elements(live, tensor)


def _count_if_needed(live: Any) -> NonFiniteCounts:
    tensor = adapters.describe(live)
    return count_in(live) if DTYPES[tensor.dtype].is_float_or_complex else NonFiniteCounts(tensor.count)


def _is_non_finite_number(value: Any) -> bool:
    return isinstance(value, float | np.floating) and not np.isfinite(value)
