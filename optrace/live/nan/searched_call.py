"""Finding what one call did with NaNs and infinities.

A *live* tensor is a framework's own object, and a `Tensor` is only its description. A description has `rows` set if the
call touches only some rows of a large tensor. Its `role` says how the op uses the tensor: the op only writes an "out",
reads and writes an "inout", and uses a "scratch" as workspace. An op's `hints` give the roles of its arguments, or are
a function that computes them for each call.

*Stored* tensors are those that a call puts into its arguments, as into a cache. A call's *signature* describes its
inputs, or its outputs, without their values.
"""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from optrace.live.live_call import DescribedInputs, LiveCall
from optrace.live.live_case import CallOutputs, make_case
from optrace.live.live_values import copy_values, have_same_values, wait_for_device
from optrace.live.nan.counting import count_non_finite_in, has_zero, is_finite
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
    """Return the role of each argument that a framework's built-in op writes, by the argument's name."""
    assert not callable(op.hints)
    return {name: hint.role for name, hint in op.hints.items() if hint.role in ("out", "inout")}


class SearchedCall:
    """One call whose outputs are searched for NaNs and infinities.

    Make this before the call runs, unless the call writes no input. `inputs` may be None for a framework's built-in op.
    Its inputs are then described only if an output is not finite.
    """

    def __init__(self, call: LiveCall, inputs: DescribedInputs | None) -> None:
        self.call = call
        self._inputs = inputs
        self._written: list[Any] = []  # the live inputs that the call may write
        # the values before the call of the written inputs that it may also read, by the id of the live tensor
        self._old_values: dict[int, Any] = {}
        self._stored_tensors = None
        self._result: Any = None
        self._stored: dict[str, Any] | None = None
        if call.op.framework is not None and not callable(call.op.hints):  # It is a built-in op.
            self._keep_written_arguments()
        elif inputs is not None:
            self._keep_writable_inputs(inputs)
            self._stored_tensors = call.track_stored_tensors(inputs.signature)

    def _keep_written_arguments(self) -> None:
        """Note the tensors that a built-in op declares that it writes, and copy those that it also reads."""
        call = self.call
        for name, role in written_arguments(call.op).items():
            position = call.op.parameters.index(name) if name in call.op.parameters else len(call.args)
            scanner = ArgumentScanner()  # collects the tensors in the argument, which may be a list
            scanner.scan([call.args[position] if position < len(call.args) else call.kwargs.get(name)])
            self._written += scanner.tensors
            if role == "inout":
                self._old_values |= {id(live): copy_values(live) for live in scanner.tensors}

    def _keep_writable_inputs(self, inputs: DescribedInputs) -> None:
        """Note each input that the call might write, and copy those that it might also read.

        If the op declares nothing, that is every input but a model's parameters.
        """
        for tensor, live in zip(inputs.signature.tensors.values(), inputs.tensors, strict=True):
            may_write_undeclared = (
                tensor.role is None and not self.call.op.declares_writes and "parameter" not in tensor.traits
            )
            if (may_write_undeclared or tensor.role in ("out", "inout")) and not tensor.unsupported:
                self._written.append(live)
                if tensor.role != "out" and not adapters.is_tracer(live):
                    self._old_values[id(live)] = _copy_touched_values(live, tensor)

    @property
    def inputs(self) -> DescribedInputs:
        if self._inputs is None:
            self._inputs = self.call.describe_inputs()
        return self._inputs

    def end(self, result: Any) -> None:
        """Note the result of the call, which has just returned."""
        self._result = result
        self._stored = None if self._stored_tensors is None else self._stored_tensors.stored()

    def is_clearly_finite(self) -> bool:
        """Return whether all the call's outputs are finite. This is a quick test, and returns False in doubt."""
        if self._inputs is not None and self._inputs.rows is not None:  # Only some rows of an input count.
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
        """The counts of NaNs and infinities, before the call, in each input that the call reads, by its name."""
        counts = {}
        for name, tensor, live in self._named_inputs():
            if tensor.role not in ("out", "scratch"):
                values = self._old_values[id(live)] if id(live) in self._old_values else _touched_part(live, tensor)
                counts[name] = _count_if_float(values)
        return counts

    @cached_property
    def output_tensors(self) -> dict[str, Any]:
        """The live tensors that the call returned or stored, and the inputs in which it put new NaNs or infinities."""
        described = self._outputs.signature
        new_tensors = zip(described.tensors.items(), self._outputs.tensors, strict=True)
        tensors = {name: live for (name, tensor), live in new_tensors if tensor.role != "scratch"}
        for name in self._unused_results():
            tensors.pop(name, None)
        # The result is described as JSON, in which a tensor is `{"tensor": name}`.
        returned_names = find_tagged(described.outcome.result, "tensor")
        written_ids = set(map(id, self._written))
        for name, tensor, live in self._named_inputs():
            if id(live) in written_ids or name in returned_names:
                values = _touched_part(live, tensor)
                if id(live) not in self._old_values or self._is_worse_than_before(name, values):
                    tensors[name] = values
        return tensors

    def _unused_results(self) -> list[str]:
        """Return the names of the results whose values mean nothing, so that a device may leave NaNs in them.

        Some attention kernels have such results.
        """
        record = self.inputs.signature.record  # describes the call's op and arguments
        portable_ops = adapters.portable_ops(record.op)  # the adapter that knows how the op differs between devices
        # This says how each result may differ between devices, by its position.
        freedoms = portable_ops.device_dependent_results(record) if portable_ops else {}
        return [f"result[{position}]" for position, freedom in freedoms.items() if freedom == "unused"]

    def _is_worse_than_before(self, name: str, values: Any) -> bool:
        """Return whether an input has more NaNs or infinities than before the call.

        Those that it had already do not count, because a newly allocated cache may hold any bits.
        """
        now = _count_if_float(values)
        if not (now.nan or now.has_inf):
            return False
        before = self.input_counts[name]
        return now.nan > before.nan or now.plus_inf > before.plus_inf or now.minus_inf > before.minus_inf

    @cached_property
    def output_counts(self) -> dict[str, NonFiniteCounts]:
        """The counts of NaNs and infinities in each output, by its name."""
        counts = {name: _count_if_float(live) for name, live in self.output_tensors.items()}
        if _is_non_finite_number(self._result):
            counts["result"] = count_non_finite(np.asarray(self._result))
        return counts

    @cached_property
    def _scalar_argument_counts(self) -> list[NonFiniteCounts]:
        """The counts for the arguments that are plain floats, such as the -Inf with which a mask is filled."""
        values = [value for value in (*self.call.args, *self.call.kwargs.values()) if isinstance(value, float)]
        return [count_non_finite(np.asarray(value)) for value in values]

    @property
    def has_infinite_scalar_argument(self) -> bool:
        return any(counts.has_inf for counts in self._scalar_argument_counts)

    @cached_property
    def effect(self) -> CallEffect:
        """Whether the call made a NaN or an Inf, passed one on from an input, or gave only finite values."""
        if not any(counts.nan or counts.has_inf for counts in self.output_counts.values()):
            return CallEffect("finite")
        # An output that is a plain float, and not a tensor, counts as float64.
        dtypes = dict.fromkeys(self.output_counts, "float64") | self._output_dtypes
        return explain_outputs(self.output_counts, dtypes, self.input_counts, self._scalar_argument_counts)

    @property
    def _output_dtypes(self) -> dict[str, str]:
        return {name: adapters.describe(live).dtype for name, live in self.output_tensors.items()}

    def is_overflow(self) -> bool:
        """Return whether the call's NaN or Inf is a float16 overflow, which smaller gradients could have prevented."""
        op, tensors = self.call.op.name, self.inputs.tensors
        divides_by_zero = is_division(op) and bool(tensors) and has_zero(self.value_before(tensors[-1]))
        has_inf = any(counts.has_inf for counts in self.output_counts.values())
        return is_float16_overflow(op, self._output_dtypes.values(), has_inf, divides_by_zero)

    def case_with_copied_values(self, error: str | None = None) -> Case:
        """Return the call as a test case with copies of its values. `error` is the exception, if the call raised."""
        before, changed = [], {}
        written_ids = set(map(id, self._written))
        for index, (_, tensor, live) in enumerate(self._named_inputs()):
            now = live if tensor.unsupported else _copy_touched_values(live, tensor)
            before.append(self._old_values.get(id(live), now))
            if id(live) in written_ids and (tensor.role == "out" or not have_same_values(before[-1], now)):
                changed[index] = now
        if error is not None:
            return make_case(self.inputs, before, error, {})
        outputs = CallOutputs(self._outputs.signature, list(map(copy_values, self._outputs.tensors)))
        return make_case(self.inputs, before, outputs, changed)


def _touched_part(live: Any, tensor: Tensor) -> Any:
    """Return the tensor, or a copy of its touched rows if the call touches only some rows."""
    return live if tensor.rows is None else read_elements(live, tensor)


def _copy_touched_values(live: Any, tensor: Tensor) -> Any:
    return copy_values(live) if tensor.rows is None else read_elements(live, tensor)


def _count_if_float(live: Any) -> NonFiniteCounts:
    tensor = adapters.describe(live)
    return count_non_finite_in(live) if DTYPES[tensor.dtype].is_float_or_complex else NonFiniteCounts(tensor.count)


def _is_non_finite_number(value: Any) -> bool:
    return isinstance(value, float | np.floating) and not np.isfinite(value)
