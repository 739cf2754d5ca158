"""Where a case gets the values of its tensors from.

The values are in the case's own file, or in value files, each of which has the raw bytes of one tensor.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from optrace.model.elements import Array, unpack_elements
from optrace.model.record import Tensor
from optrace.store import values


class ValueSource(Protocol):
    """A reader of a case's values. It is sent to worker processes with its case, so it must be picklable."""

    def read(self, case_path: Path, name: str, tensor: Tensor) -> Array | None:
        """Return the elements of one of a case's tensors, or None if there are no values for it.

        The elements are as they lie in memory. PyTorch's lazy conjugation or negation is not yet applied to them.
        """


class FolderValues:
    """The values that are written in the case's file, or in value files in its folder."""

    def read(self, case_path: Path, name: str, tensor: Tensor) -> Array | None:
        return values.decode(tensor, name, case_path) if tensor.has_values else None


FOLDER_VALUES = FolderValues()


@dataclass(frozen=True)
class MemoryValues:
    """The values of a case that was made in memory. `files` holds the bytes of its value files, by name."""

    files: Mapping[str, Array]

    def read(self, case_path: Path, name: str, tensor: Tensor) -> Array | None:
        file = tensor.stored_values.file
        if file is not None:
            return unpack_elements(self.files[file], tensor, tensor.stored_values.order)
        return FOLDER_VALUES.read(case_path, name, tensor)
