"""From a path to cases, whatever their format."""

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

SUFFIXES = (".json", ".prototxt")


def load(path: PathLike | None = None, ops: MaskLike = None) -> list[Case]:
    """The cases in a file or a folder, in a stable order. `ops` is a mask.

    The default path is `JSON_PATH`, or else `gen_case` in `GEN_CASE_DIR`. Raises if a file cannot be read or if there
    is no case, since an empty list would let a test suite succeed.
    """
    cases = []
    for found in scan_files(case_files(Path(path or default_path())), ops):
        if isinstance(found, CaseError):
            raise found
        cases.append(found)
    return cases


def scan_files(paths: Iterable[Path], ops: MaskLike = None) -> Iterator[Case | CaseError]:
    """The cases in these files, one at a time. A file that cannot be read gives its error, and stops nothing."""
    selects, seen, found = cache(Mask(ops).__contains__), set(), False
    for path in paths:
        for entry in read_cases(path):
            if isinstance(entry, Case):
                seen.add(entry.op)
            if isinstance(entry, CaseError) or selects(entry.op):
                found = True
                yield entry
    if not found:
        hints = "".join(did_you_mean(name, seen) for name in Mask(ops).unmatched(seen))
        raise UsageError(f"no case matches {ops!r}{hints}" if ops else "there are no cases")


def read_cases(path: Path) -> list[Case | CaseError]:
    """One file's cases, with an error in place of the file, or of a suite's case, that cannot be read."""
    try:
        return _read(path)
    except CaseError as error:
        return [error]


def _read(path: Path) -> list[Case | CaseError]:
    if path.suffix.lower() == ".prototxt":
        from optrace.formats.prototxt.read import read_prototxt  # protobuf is slow to import

        return [read_prototxt(path)]
    text = read_text(path)
    try:
        record = parse_record(text, path)
    except CaseError:
        if suite := read_suite(text, path):
            return suite
        raise
    return [Case(record, path, path.stem)] if record else []


def estimate_case_count(files: list[Path]) -> int:
    """About how many cases there are. A suite holds many, so if the first file is one, all are counted."""
    if files[0].suffix.lower() == ".json" and any(
        isinstance(case, Case) and case.in_suite for case in read_cases(files[0])
    ):
        return sum(len(read_cases(path)) for path in files)
    return len(files)


def default_path() -> Path:
    return json_path() or capture_folder()


def capture_folder() -> Path:
    """Where a capture in this environment puts its cases."""
    return Path(os.environ.get("GEN_CASE_DIR", "").strip()).expanduser() / "gen_case"


def json_path() -> Path | None:
    """The suites that the environment names."""
    text = os.environ.get("JSON_PATH", "").strip()
    return Path(text).expanduser() if text else None


def corpus_root(path: Path) -> Path:
    """The `gen_case` folder, if `path` is its parent."""
    return path / "gen_case" if (path / "gen_case").is_dir() else path


def case_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise CaseError(f"{path}: no such file or folder")
    files = list(_below(corpus_root(path)))
    if not files:
        raise CaseError(f"{path}: there are no cases in this folder")
    return files


def _below(folder: Path) -> Iterator[Path]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: (entry.name.lower(), entry.name))
    except OSError as error:
        raise CaseError(f"{folder}: {error.strerror}") from error
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from _below(folder / entry.name)
        elif entry.name.lower().endswith(SUFFIXES) and entry.is_file():
            yield folder / entry.name
