"""Which of a call's tensor values are kept in its case, and in which encoding.

The user chooses that with the variables GEN_CASE_DUMP_DATA, GEN_CASE_DUMP_DATA_FILE, GEN_CASE_DUMP_DATA_OUTPUT and
GEN_CASE_LIMIT. GEN_CASE_DUMP_DATA=0 keeps only the inputs that are *marked real*, as by `Arg(real=True)`. The mark says
that replay cannot use random values in their place, as with indices.

A `Tensor` is the description of a tensor. Its `role` says what the op does with it: the op only writes an "out", and it
reads and writes an "inout". `StoredValues` has a tensor's encoded data, or the reason why the data is `omitted`. A
signature describes a call without its tensors' values: it has the op, the tensors' shapes and dtypes, and the other
arguments.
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

# The encoding "auto" is hex for a small tensor, and a separate file for a large one. The keys are the values of
# GEN_CASE_DUMP_DATA. With 0, only the inputs that are marked as real keep their values.
_ENCODINGS: dict[int | None, Encoding] = {None: "auto", 0: "auto", 1: "numbers", 2: "hex"}
_WRITE_ONLY = StoredValues(omitted="the op only writes it")
_NOT_MARKED_REAL = StoredValues(omitted="GEN_CASE_DUMP_DATA=0, and it is not marked real")

# For each directory and signature, a hash of the inputs of each case that kept its values. This is global, so that the
# limit holds across all `capture` blocks.
_kept_inputs: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
os.register_at_fork(after_in_child=_kept_inputs.clear)


class CaseLimit:
    """Applies GEN_CASE_LIMIT: the number of cases of each signature that may keep their values in a directory."""

    def __init__(self, directory: str, limit: int) -> None:
        self._directory = directory
        self._limit = limit

    def has_room(self, signature_hash: str) -> bool:
        return len(_kept_inputs[self._directory, signature_hash]) < self._limit

    def count_new_case(self, signature_hash: str, inputs_hash: str) -> bool:
        """Count a case with these inputs against the limit. Return False if another thread has just reached it."""
        kept = _kept_inputs[self._directory, signature_hash]
        kept.add(inputs_hash)
        if len(kept) > self._limit:
            kept.discard(inputs_hash)
        return inputs_hash in kept


class ValuePolicy:
    """Reads the tensor values that the settings keep.

    A method that takes `files` adds to it the contents of the files that the caller must write for large tensors.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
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
        """Return whether the values are kept of all the integer inputs, which may be indices into another input's rows.

        If they are not, replay generates random indices, which point to other rows than the recorded call touched.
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
        if op.uninitialised:  # The op only allocates memory, as `empty` does.
            return "it is uninitialised memory"
        if self._settings.output_encoding is not None:
            return None if self._settings.output_encoding else "GEN_CASE_DUMP_DATA_OUTPUT=0"
        # A `LayerOp` stands for a whole layer of a model, such as an `nn.Module`. Its outputs are kept even if some
        # inputs are not, such as int8 weights that cannot be read, because `optrace diff` can still use the outputs.
        if isinstance(op, LayerOp) and self._settings.input_encoding != 0:
            return None
        for values in input_values:
            if values.omitted and values is not _WRITE_ONLY:
                return "not all inputs were kept"
        return None

    def find_changed_inputs(self, case: CaseInProgress, inputs: list[Any]) -> list[tuple[str, Tensor, Any]]:
        """Return the name, the new description and the tensor object of each input that the call changed."""
        changed = []
        # Each check has an input's description before the call, a reader of its values, and whether they may change.
        for index, check in enumerate(case.signature.input_checks):
            tensor = inputs[index]
            reshaped = check.describe_if_reshaped(tensor)
            if reshaped is not None:
                # `rows` is set if only the touched rows of a tensor are kept. Their indices do not fit the new shape,
                # so `Rows()` says that the indices are unknown.
                description = replace(reshaped, rows=Rows()) if check.reader.tensor.rows else reshaped
                changed.append((check.name, description, tensor))
            elif index in case.input_copies and case.input_copies[index] == check.reader.copy_if_small(tensor):
                continue
            elif check.may_change and self._has_changed(check.reader, tensor, case.input_values[index]):
                recorded = check.reader.tensor
                # Keep what the case says about the memory that the input shares (`group`, `offset`), and its kept rows.
                description = replace(
                    check.description, group=recorded.group, offset=recorded.offset, rows=recorded.rows
                )
                changed.append((check.name, description, tensor))
        return changed

    def _has_changed(self, reader: TensorReader, tensor: Any, before: StoredValues) -> bool:
        """Return whether the call changed an input, whose values were `before`.

        The bits are compared, because a framework's own count of writes to a tensor misses writes through raw pointers.
        """
        if before.omitted:
            return reader.tensor.role in ("out", "inout")
        after = reader.read(tensor, self._input_encoding, {})
        if after.omitted:
            # JAX deletes an input whose memory it reuses. That is no change that another kernel must also make.
            return False
        if after != before:
            return True
        return after.numbers is not None and str(after) != str(before)  # only the text tells -0.0 from 0.0
