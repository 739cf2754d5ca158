"""An observation: what a call did, in one form, whether the call has just run or was recorded earlier.

The *leaves* of a result are the values in it that are not tuples, lists or other containers. A `Tensor` is only a
description (dtype, shape, strides and so on), and an `Array` is a NumPy array.
"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

from optrace.metrics.arithmetic import Arithmetic
from optrace.metrics.reruns.output_context import FloatInput
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array
from optrace.model.record import Tensor

_MIN_HALVES_OVER_WIDER = 8


@dataclass(slots=True)
class ObservedValue:
    """One value that a call gave: a leaf of its result, or an input as the call left it.

    A tensor or a number has a description and an array. Any other value has only its `printed_form`.
    """

    description: Tensor | None = None
    array: Array | None = None
    printed_form: str | None = None  # the value, much as Python would print it
    why_no_values: str | None = None
    is_python_number: bool = False
    is_returned_argument: bool = False  # The call returned one of its own arguments.
    address: int = 0  # of the tensor's first element; 0 for a recorded tensor, or if the framework does not tell
    input_sharing_memory: str | None = None  # the input in whose memory a result lies
    declared_in_case: Tensor | None = None  # what the case says of this output, such as its error thresholds

    @property
    def is_none(self) -> bool:
        return self.printed_form == repr(None)

    def copied(self) -> Self:
        return self if self.array is None else replace(self, array=self.array.copy("K"))

    def __str__(self) -> str:
        if self.description:
            return f"{self.description.dtype}{list(self.description.shape)}"
        return self.printed_form or "a value"


@dataclass(slots=True)
class ObservedCall:
    """Everything that one call gave or changed."""

    returned_values: dict[str, ObservedValue]  # the leaves of the result, by paths such as `result[0]`
    changed_inputs: dict[str, ObservedValue] = field(default_factory=dict)  # the inputs that the call wrote to, by name
    # The tensors that the call put into its arguments, such as into a cache object, by path.
    stored_in_arguments: dict[str, ObservedValue] = field(default_factory=dict)
    out_of_bounds_write: str | None = None  # a message that says where the call wrote outside its tensors
    # The call got output buffers, which were filled with a pattern that shows which elements it did not write.
    has_output_buffers: bool = False
    lists_all_changes: bool = True  # It is false for a recording that kept too little to tell which inputs changed.

    def copied(self) -> Self:
        """Return the observation with copies of its arrays, which a later call cannot write to."""

        def copy_each(outputs: dict[str, ObservedValue]) -> dict[str, ObservedValue]:
            return {name: output.copied() for name, output in outputs.items()}

        return replace(
            self,
            returned_values=copy_each(self.returned_values),
            changed_inputs=copy_each(self.changed_inputs),
            stored_in_arguments=copy_each(self.stored_in_arguments),
        )


@dataclass(slots=True)
class CallInputs:
    """The input tensors that two observed calls were both given."""

    tensors: dict[str, Tensor]
    values_before: Callable[[str], Array]  # returns the values that the input of this name had before the call

    @property
    def coarsest_float(self) -> str | None:
        """The name of the least precise float dtype among the inputs, if there is one."""
        return max(self._float_dtypes(), key=lambda name: DTYPES[name].eps, default=None)

    def arithmetic(self, compute_dtype: str | None, autocast_dtype: str | None) -> Arithmetic:
        """Return the dtypes that a right kernel may round to, given those that the case declares."""
        most_precise_first = sorted(self._float_dtypes(), key=lambda name: DTYPES[name].eps)
        halves = [name for name in most_precise_first if DTYPES[name].size == 2]
        widest = most_precise_first[0] if most_precise_first else None
        return Arithmetic(compute_dtype, widest, halves[-1] if halves else None, autocast_dtype)

    def have_mostly_16_bits(self) -> bool:
        """Return whether the floats of 16 bits far outnumber the wider ones, which may be scales or statistics."""
        counts_by_size: Counter[int] = Counter()
        for tensor in self.tensors.values():
            if DTYPES[tensor.dtype].is_float_or_complex and tensor.role not in ("out", "scratch"):
                counts_by_size[min(DTYPES[tensor.dtype].size, 4)] += tensor.count
        return counts_by_size[2] > _MIN_HALVES_OVER_WIDER * counts_by_size[4]

    def written_input(self, output_name: str) -> str | None:
        """Return the name of the input that this output is, or None if the output is a result."""
        return next((name for name in self.tensors if output_name_of_input(name) == output_name), None)

    def floats_of_same_shape(self, output_name: str, output: ObservedValue) -> list[FloatInput]:
        """Return the float inputs that have an output's shape.

        If the output is an input that the call has written to, only that input counts.
        """
        written = self.written_input(output_name)
        candidates = self.tensors if written is None else {written: self.tensors[written]}
        return [
            FloatInput(name, DTYPES[tensor.dtype], self.values_before(name), name == written)
            for name, tensor in candidates.items()
            if output.array is not None and is_read_float_of_shape(tensor.cut_to_touched_rows, output.array.shape)
        ]

    def _float_dtypes(self) -> list[str]:
        return [tensor.dtype for tensor in self.tensors.values() if DTYPES[tensor.dtype].is_float_or_complex]


def output_name_of_input(name: str) -> str:
    """Return the name under which a written input is judged. It must differ from the names of the call's results."""
    return f"the input {name}" if re.match(r"result\b", name) else name


def is_read_float_of_shape(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    """Return whether an input has this shape, and has real floats of 16 bits or more that the op reads."""
    dtype = DTYPES[tensor.dtype]
    return tensor.shape == shape and dtype.kind == "float" and dtype.size >= 2 and tensor.role not in ("out", "scratch")
