"""Which of a call's values are kept, and in which encoding, as GEN_CASE_DUMP_DATA* and GEN_CASE_LIMIT say.

A tensor is "marked real" if its values cannot be made up at replay, as with indices. A tensor's role says what the op
does with it: it only writes an "out", and it reads and writes an "inout". `StoredValues` has a tensor's encoded data,
or the reason why that is omitted.
"""

import os
from collections import defaultdict
from typing import Any

from msgspec.structs import replace

from optrace.model.op import Op
from optrace.model.record import Rows, StoredValues, Tensor
from optrace.recording.observers.case_in_progress import CaseInProgress
from optrace.recording.settings import Settings
from optrace.recording.signature.reader import TensorReader
from optrace.runtime.layers import LayerOp
from optrace.runtime.rows.guessing import is_index_tensor
from optrace.store.values import Encoding, ValueFiles

_ENCODINGS: dict[int | None, Encoding] = {None: "auto", 0: "auto", 1: "numbers", 2: "hex"}  # by the variable's value
_WRITE_ONLY = StoredValues(omitted="the op only writes it")
_NOT_MARKED_REAL = StoredValues(omitted="GEN_CASE_DUMP_DATA=0, and it is not marked real")

# The digests of the inputs that were kept, by directory and signature. All `capture` blocks share them.
_kept_inputs: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
os.register_at_fork(after_in_child=_kept_inputs.clear)


class CaseLimit:
    """Applies GEN_CASE_LIMIT: the number of cases of each signature that may keep their values in a directory."""

    def __init__(self, directory: str, limit: int) -> None:
        self._directory = directory
        self._limit = limit

    def has_room(self, signature_name: str) -> bool:
        return len(_kept_inputs[self._directory, signature_name]) < self._limit

    def take_place(self, signature_name: str, inputs_digest: str) -> bool:
        """Count these inputs against the limit. Return False if another thread has just taken the last place."""
        kept = _kept_inputs[self._directory, signature_name]
        kept.add(inputs_digest)
        if len(kept) > self._limit:
            kept.discard(inputs_digest)
        return inputs_digest in kept


class ValuePolicy:
    """Reads the values that the settings keep. A method that takes `files` adds to it the files to be written."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # The settings come from GEN_CASE_DUMP_DATA and its variants with _FILE and _OUTPUT. The encoding "auto" is hex
        # for a small tensor, and a file for a large one.
        self._input_encoding: Encoding = (
            "file" if settings.puts_values_in_files else _ENCODINGS[settings.input_encoding]
        )
        self._output_encoding = self._input_encoding
        if settings.output_encoding and not settings.puts_values_in_files:
            self._output_encoding = _ENCODINGS[settings.output_encoding]

    def read_inputs(
        self, readers: list[TensorReader], tensors: list[Any], files: ValueFiles, copies: dict[int, bytes]
    ) -> list[StoredValues]:
        """Return each input tensor's values, or the reason why they are not kept.

        The bytes of small tensors are added to `copies`, by index. They are quicker to compare than their hex is.
        """
        values = []
        for index, reader in enumerate(readers):
            if reader.tensor.role == "out":
                values.append(_WRITE_ONLY)
            elif self._settings.input_encoding == 0 and not reader.tensor.real:
                values.append(_NOT_MARKED_REAL)
            elif self._input_encoding == "auto" and (copy := reader.copy_if_small(tensors[index])):
                copies[index] = copy
                values.append(StoredValues(hex=copy.hex()))
            else:
                values.append(reader.read(tensors[index], self._input_encoding, files))
        return values

    def keeps_all_indices(self, readers: list[TensorReader]) -> bool:
        """Return whether the integer inputs, which may be indices of rows, keep their values.

        If not, they are made up at replay, and then point to other rows than those that the call touched.
        """
        if self._settings.input_encoding != 0:
            return True
        return all(reader.tensor.real for reader in readers if is_index_tensor(reader.tensor))

    def read_outputs(self, readers: list[TensorReader], tensors: list[Any], files: ValueFiles) -> list[StoredValues]:
        """Return each output tensor's values."""
        values = []
        for index, reader in enumerate(readers):
            values.append(reader.read(tensors[index], self._output_encoding, files))
        return values

    def why_no_outputs(self, op: Op, input_values: list[StoredValues]) -> str | None:
        """Return the reason why a call's output values are not kept, or None if they are."""
        if op.uninitialised:
            return "it is uninitialised memory"
        if self._settings.output_encoding is not None:
            return None if self._settings.output_encoding else "GEN_CASE_DUMP_DATA_OUTPUT=0"
        # A `LayerOp` stands for a whole layer of a model, such as an `nn.Module`. Its outputs are kept.
        if isinstance(op, LayerOp) and self._settings.input_encoding != 0:
            return None  # `optrace diff` compares them even if some weights cannot be read, as in int8.
        for values in input_values:
            if values.omitted and values is not _WRITE_ONLY:
                return "not all inputs were kept"
        return None

    def find_changed_inputs(self, case: CaseInProgress, inputs: list[Any]) -> list[tuple[str, Tensor, Any]]:
        """Return the name, the new description and the tensor object of each input that the call changed."""
        changed = []
        # Each check has an input's description before the call, a reader of its values, and whether those may change.
        for index, check in enumerate(case.signature.input_checks):
            tensor = inputs[index]
            new = check.describe_if_reshaped(tensor)
            if new is not None:
                # After such a change, the indices of the rows that the call touches no longer apply.
                changed.append((check.name, replace(new, rows=Rows()) if check.reader.tensor.rows else new, tensor))
            elif index in case.input_copies and case.input_copies[index] == check.reader.copy_if_small(tensor):
                continue
            elif check.may_change and self._has_changed(check.reader, tensor, case.input_values[index]):
                recorded = check.reader.tensor
                # Keep the input's place in shared memory (`group` and `offset`), and its choice of rows.
                placed = replace(check.description, group=recorded.group, offset=recorded.offset, rows=recorded.rows)
                changed.append((check.name, placed, tensor))
        return changed

    def _has_changed(self, reader: TensorReader, tensor: Any, before: StoredValues) -> bool:
        """Return whether the call changed an input, whose values were `before`.

        The bits are compared, because version counters miss kernels that write through raw pointers.
        """
        if before.omitted:
            return reader.tensor.role in ("out", "inout")
        after = reader.read(tensor, self._input_encoding, {})
        if after.omitted:
            return False  # JAX deletes an input whose memory it reuses, but other kernels need not do the same
        if after != before:
            return True
        return after.numbers is not None and str(after) != str(before)  # as numbers, -0.0 equals 0.0
