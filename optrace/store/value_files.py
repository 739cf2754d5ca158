"""Finding a value file: a file beside a case that has the raw bytes of one of its tensors."""

import os

from optrace.model.errors import CaseError


def value_file_path(case: os.PathLike[str], name: str) -> str:
    """Return the path of a value file that the case at `case` names.

    Raises `CaseError` unless it is a regular file in the case's folder or below it.
    """
    folder = os.path.realpath(os.path.dirname(case))
    path = None if "\0" in name else os.path.realpath(os.path.join(folder, name))
    if path is None or not path.startswith(folder + os.sep):
        raise CaseError(f"{case}: the value file {name!r} is outside the case's folder")
    if not os.path.isfile(path):
        raise CaseError(f"{case}: the value file {name} is missing")
    return path
