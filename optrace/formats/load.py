"""Finding the case files under a path, and reading them whatever their format.

A *suite* is a JSON file that has many cases. A *mask* is a pattern that selects ops by name, as `--ops` takes.
"""

import os
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import TypeAlias

from optrace.formats.suite import read_suite
from optrace.model.errors import CaseError, UsageError, did_you_mean
from optrace.model.mask import Mask, MaskLike
from optrace.store.case import Case
from optrace.store.case_file import parse_record, read_text

PathLike: TypeAlias = str | os.PathLike[str]

_CASE_SUFFIXES = (".json", ".prototxt")


def load(path: PathLike | None = None, ops: MaskLike = None) -> list[Case]:
    """Return the cases in a file or a folder, in a stable order. `ops` is a mask that selects ops by name.

    The default path is `JSON_PATH`, or else `gen_case` in `GEN_CASE_DIR`. Raises if a file cannot be read or if there
    is no case, since an empty list would let a test suite succeed.
    """
    cases = []
    for case_or_error in scan_files(case_files(Path(path or default_path())), ops):
        if isinstance(case_or_error, CaseError):
            raise case_or_error
        cases.append(case_or_error)
    return cases


def scan_files(paths: Iterable[Path], ops: MaskLike = None) -> Iterator[Case | CaseError]:
    """Yield the cases in these files that the mask `ops` selects, and an error for each that cannot be read.

    Raises `UsageError` at the end if there was nothing to yield.
    """
    mask = Mask(ops)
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
    if not has_yielded:
        hints = "".join(did_you_mean(name, seen_ops) for name in mask.unmatched(seen_ops))
        raise UsageError(f"no case matches {ops!r}{hints}" if ops else "there are no cases")


def read_cases(path: Path) -> list[Case | CaseError]:
    """Return one file's cases. An error takes the place of a file, or of a suite's case, that cannot be read."""
    try:
        return _read_by_format(path)
    except CaseError as error:
        return [error]


def _read_by_format(path: Path) -> list[Case | CaseError]:
    if path.suffix.lower() == ".prototxt":
        from optrace.formats.prototxt.read import read_prototxt  # protobuf is slow to import

        return [read_prototxt(path)]
    text = read_text(path)
    try:
        record = parse_record(text, path)
    except CaseError:
        # The file is not a case in optrace's own format, but it may be a suite.
        if suite := read_suite(text, path):
            return suite
        raise
    return [Case(record, path, path.stem)] if record else []


def estimate_case_count(files: list[Path]) -> int:
    """Return about how many cases these files have: one each, unless the first is a suite, when all are counted."""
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
    """Return the folder in which a capture puts its cases: `gen_case`, in `GEN_CASE_DIR` if that is set."""
    return Path(os.environ.get("GEN_CASE_DIR", "").strip()).expanduser() / "gen_case"


def json_path() -> Path | None:
    """Return the suite, or folder of suites, that the variable `JSON_PATH` names. None if it is not set."""
    text = os.environ.get("JSON_PATH", "").strip()
    return Path(text).expanduser() if text else None


def case_files(path: Path) -> list[Path]:
    """Return the file `path`, or the case files below the folder `path`. Raises `CaseError` if there are none.

    If the folder has a `gen_case` folder in it, only that is searched.
    """
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise CaseError(f"{path}: no such file or folder")
    folder = path / "gen_case" if (path / "gen_case").is_dir() else path
    files = list(_case_files_below(folder))
    if not files:
        raise CaseError(f"{path}: there are no cases in this folder")
    return files


def _case_files_below(folder: Path) -> Iterator[Path]:
    """Yield the case files in alphabetical order. Hidden names and links to folders are left out."""
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: (entry.name.lower(), entry.name))
    except OSError as error:
        raise CaseError(f"{folder}: {error.strerror}") from error
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from _case_files_below(folder / entry.name)
        elif entry.name.lower().endswith(_CASE_SUFFIXES) and entry.is_file():
            yield folder / entry.name
