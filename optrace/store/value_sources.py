"""Where a test case gets the values of its tensors from.

The values are in the case's own file, or in value files, each of which has the raw bytes of one tensor. A `Tensor` is
only the description of a tensor. Its `stored_values` has the values, or names the value file that has them.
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

        PyTorch can flag a tensor as conjugated or negated without changing its memory. Such flags are not applied.
        """


class FolderValues:
    """Reads the values that are written in the case's file, or in value files in the case's folder."""

    def read(self, case_path: Path, name: str, tensor: Tensor) -> Array | None:
        return values.decode(tensor, name, case_path) if tensor.has_values else None


FOLDER_VALUES = FolderValues()


@dataclass(frozen=True)
class MemoryValues:
    """Reads the values of a case that is not on disk. `files` holds the bytes of its value files, by name."""

    files: Mapping[str, Array]

    def read(self, case_path: Path, name: str, tensor: Tensor) -> Array | None:
        file = tensor.stored_values.file
        if file is not None:
            # `order` says in which order the file lists the elements.
            return unpack_elements(self.files[file], tensor, tensor.stored_values.order)
        return FOLDER_VALUES.read(case_path, name, tensor)
