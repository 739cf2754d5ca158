"""The descriptions of the distinct tensors among a call's inputs, or among its outputs.

One tensor can occur several times in a call. The call's list of *occurrences* has an item for each time: first those
among the inputs, and then those among the outputs. The table has one entry for each distinct tensor.
"""

from collections.abc import Mapping
from copy import copy
from functools import cached_property
from typing import Any, Self

from msgspec.structs import replace

from optrace.model.record import Rows
from optrace.recording.signature.naming import TensorNamer
from optrace.recording.signature.reader import TensorReader


class TensorTable:
    """The distinct tensors among a call's inputs or among its outputs, by name."""

    def __init__(self, namer: TensorNamer) -> None:
        # The namer has named each tensor after the argument that it first occurs in. If the tensor shares memory with
        # another, its description names that other tensor as its `group`.
        self.tensors = namer.tensors_with_groups()
        # With `Arg(rows=...)`, the user can name the only rows of a tensor that a call touches. This maps the name of
        # each such tensor to the arguments for which that hint was given.
        self.row_hints = namer.row_hints
        self._occurrences = namer.descriptions
        indices = self._occurrence_indices = list(namer.first_occurrences.values())
        # The indices usually have no gaps, and a slice is then the quickest way to pick them.
        start = indices[0] if indices else 0
        stop = indices[-1] + 1 if indices else 0
        self._slice = slice(start, stop) if stop - start == len(indices) else None

    @cached_property
    def readers(self) -> list[TensorReader]:
        """For each tensor of the table, an object that reads its values."""
        return [TensorReader(tensor) for tensor in self.tensors.values()]

    @cached_property
    def tensor_index_for_each_accelerator(self) -> list[int]:
        """For each device other than the CPU, the index among the occurrences of one tensor on that device.

        In a table of outputs, the devices of the inputs count too.
        """
        index_by_device = {}
        for index, tensor in enumerate(self._occurrences):
            if tensor.device != "cpu" and tensor.count and not tensor.unsupported:
                index_by_device[tensor.framework, tensor.device] = index
        return list(index_by_device.values())

    def with_rows(self, rows: Mapping[str, Rows | None]) -> Self:
        """Return a copy for one call, which says which rows the call touches in the tensors with these names."""
        table = copy(self)
        table.tensors = self.tensors | {name: replace(self.tensors[name], rows=rows[name]) for name in rows}
        vars(table).pop("readers", None)  # The cached readers were made for the old descriptions.
        return table

    def without_repeated_tensors(self, occurrences: list[Any]) -> list[Any]:
        """Return one item for each tensor of the table, from a list that has an item for each occurrence."""
        if self._slice is not None:
            return occurrences[self._slice]
        return list(map(occurrences.__getitem__, self._occurrence_indices))
