"""The descriptions of the distinct tensors among a call's inputs, or among its outputs.

A scan of the call lists a tensor each time that it occurs: first among the inputs, and then among the outputs.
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
        # The namer has named each tensor after the argument that it first occurs in. This adds where it lies in any
        # memory that it shares with others.
        self.tensors = namer.place_for_implementation()
        # For each tensor of which a call touches only some rows, the names of the hints that say which.
        self.row_hints = namer.row_hints
        self._all_descriptions = namer.descriptions
        self._indices = list(namer.first_occurrences.values())
        # The indices usually have no gaps, and a slice is then the quickest way to pick them.
        start = self._indices[0] if self._indices else 0
        stop = self._indices[-1] + 1 if self._indices else 0
        self._slice = slice(start, stop) if stop - start == len(self._indices) else None

    @cached_property
    def readers(self) -> list[TensorReader]:
        return [TensorReader(tensor) for tensor in self.tensors.values()]

    @cached_property
    def one_index_per_device(self) -> list[int]:
        """The index in the scan of one tensor on each device but the host. For outputs, the inputs count too."""
        index_by_device = {}
        for index, tensor in enumerate(self._all_descriptions):
            if tensor.device != "cpu" and tensor.count and not tensor.unsupported:
                index_by_device[tensor.framework, tensor.device] = index
        return list(index_by_device.values())

    def with_rows(self, rows: Mapping[str, Rows | None]) -> Self:
        """Return a copy of the table, for one call, in which the tensors with these names have these rows."""
        table = copy(self)
        table.tensors = self.tensors | {name: replace(self.tensors[name], rows=rows[name]) for name in rows}
        vars(table).pop("readers", None)  # They were made for the old descriptions.
        return table

    def one_per_tensor(self, occurrences: list[Any]) -> list[Any]:
        """Return one item for each tensor of the table, from a list that has one for each time that one occurs."""
        if self._slice is not None:
            return occurrences[self._slice]
        return list(map(occurrences.__getitem__, self._indices))
