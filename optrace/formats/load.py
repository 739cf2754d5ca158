"""Reading the test cases under a path, whatever their format.

A *suite* is a JSON file that has many cases. A *prototxt* is a case of Cambricon's mlu-ops library. A *mask* is a text
that selects ops by name, such as "conv;aten.*mm". Each name or pattern in it is an *entry*.
"""

import os
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import TypeAlias

from optrace.formats.located_json import reject_repeated_keys
from optrace.formats.search import BINARY_SUFFIX
from optrace.formats.search import case_files as case_files
from optrace.formats.spelling import list_ops, suggest_ops
from optrace.formats.suite import read_suite
from optrace.model.errors import CaseError, UsageError
from optrace.model.mask import MaskLike, OpMask
from optrace.store.case import Case
from optrace.store.case_file import UNFINISHED_SUFFIX, parse_record, read_text

PathLike: TypeAlias = str | os.PathLike[str]


def load(path: PathLike | None = None, ops: MaskLike = None) -> list[Case]:
    """Return the cases in a file or a folder, in a stable order. `ops` is a mask that selects ops by name.

    The default path is the environment variable `JSON_PATH`, or else the folder `gen_case` in `GEN_CASE_DIR`. Raises if
    a file cannot be read. Also raises if there is no case, since tests that loop over an empty list would succeed.
    """
    cases = []
    for case_or_error in scan_files(case_files(Path(path or default_path())), ops):
        if isinstance(case_or_error, CaseError):
            raise case_or_error
        cases.append(case_or_error)
    return cases


def scan_files(paths: Iterable[Path], ops: MaskLike = None) -> Iterator[Case | CaseError]:
    """Yield the cases in these files that the mask `ops` selects, and an error for each that cannot be read.

    An entry of the mask that looks like a misspelling of an op also gives an error, since that op was meant to be
    selected. Raises `UsageError` at the end if there was nothing to yield.
    """
    mask = OpMask(ops)
    is_selected = cache(mask.__contains__)  # many cases share one op
    seen_ops = set()
    has_yielded = False
    for path in paths:
        for case_or_error in read_cases(path):
            if isinstance(case_or_error, Case):
                seen_ops.add(case_or_error.op)
            if isinstance(case_or_error, CaseError) or is_selected(case_or_error.op):
                has_yielded = True
                yield case_or_error
    suggestion_by_entry = _suggestions_for_misspelt_entries(mask, seen_ops)
    if not has_yielded:
        raise UsageError(_explain_empty_selection(ops, seen_ops, suggestion_by_entry))
    for entry, suggestion in suggestion_by_entry.items():
        yield CaseError(f"no case matches {entry!r}{suggestion}")


def _suggestions_for_misspelt_entries(mask: OpMask, ops: set[str]) -> dict[str, str]:
    """Return a "did you mean" hint for each entry that matches no op, but resembles an op that is not selected."""
    left_out = [op for op in ops if op not in mask]
    suggestion_by_entry = {entry: suggest_ops(entry, left_out) for entry in mask.unmatched(ops)}
    return {entry: suggestion for entry, suggestion in suggestion_by_entry.items() if suggestion}


def _explain_empty_selection(mask: MaskLike, ops: set[str], suggestion_by_entry: dict[str, str]) -> str:
    """Return the message for a mask that selects none of `ops`, which are the ops of all the cases."""
    if not ops:
        return "there are no cases"
    advice = "".join(suggestion_by_entry.values()) or f"; the ops are {list_ops(ops)}"
    return f"no case matches {mask!r}{advice}"


def read_cases(path: Path) -> list[Case | CaseError]:
    """Return one file's cases. If the file or one of its cases cannot be read, the list has an error in its place."""
    try:
        return _read_by_format(path)
    except CaseError as error:
        return [error]


def _read_by_format(path: Path) -> list[Case | CaseError]:
    name = path.name.lower()
    if name.endswith(BINARY_SUFFIX):
        raise CaseError(f"{path}: binary cases cannot be read; convert it with mlu-ops' pb2prototxt")
    if name.endswith(".prototxt"):
        from optrace.formats.prototxt.read import read_prototxt  # protobuf is slow to import

        return [read_prototxt(path)]
    text = read_text(path)
    try:
        record = parse_record(text, path)  # the content of the case
    except CaseError:
        # The file is not a case in optrace's own format, but it may be a suite.
        if suite := read_suite(text, path):
            return suite
        raise
    if record is None:  # The recorded program died while it was writing this file, before the call ran.
        return []
    # A file has this suffix if its recorded call never ended. Its text may be cut short, so it is not parsed again.
    if not name.endswith(UNFINISHED_SUFFIX):
        reject_repeated_keys(text, record, path)
    return [Case(record, path, id=path.stem)]


def estimate_case_count(files: list[Path]) -> int:
    """Return about how many cases these files have. Unless the first file is a suite, each file counts as one case."""
    if _is_suite(files[0]):
        return sum(len(read_cases(path)) for path in files)
    return len(files)


def _is_suite(path: Path) -> bool:
    if path.suffix.lower() != ".json":
        return False
    return any(isinstance(case, Case) and case.in_suite for case in read_cases(path))


def default_path() -> Path:
    """Return where to look for cases if the user names no path."""
    return json_path() or capture_folder()


def capture_folder() -> Path:
    """Return the folder in which recorded cases are put: `gen_case`, in `GEN_CASE_DIR` if that is set."""
    return Path(os.environ.get("GEN_CASE_DIR", "").strip()).expanduser() / "gen_case"


def json_path() -> Path | None:
    """Return the suite, or folder of suites, that the variable `JSON_PATH` names. None if it is not set."""
    text = os.environ.get("JSON_PATH", "").strip()
    return Path(text).expanduser() if text else None
