"""From a path to cases, whatever their format."""

import os
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import TypeAlias

from optrace.model.errors import CaseError, UsageError, near
from optrace.model.mask import Mask, Ops
from optrace.store.case import Case
from optrace.store.case_file import parse, read_text

PathLike: TypeAlias = str | os.PathLike[str]

SUFFIXES = (".json", ".prototxt")


def load(path: PathLike = "gen_case", ops: Ops = None) -> list[Case]:
    """The cases in a file or a folder, in a stable order. `ops` is a mask.

    Raises if a file cannot be read or if there is no case, since an empty list would let a test suite succeed.
    """
    cases = []
    for found in scan(case_files(Path(path)), ops):
        if isinstance(found, CaseError):
            raise found
        cases.append(found)
    return cases


def scan(paths: Iterable[Path], ops: Ops = None) -> Iterator[Case | CaseError]:
    """The cases in these files, one at a time. A file that cannot be read gives its error, and stops nothing."""
    selects, seen, found = cache(Mask(ops).__contains__), set(), False
    for path in paths:
        try:
            cases = read(path)
        except CaseError as error:
            found = True
            yield error
            continue
        for case in cases:
            seen.add(case.op)
            if selects(case.op):
                found = True
                yield case
    if not found:
        hints = "".join(near(name, seen) for name in Mask(ops).unmatched(seen))
        raise UsageError(f"no case matches {ops!r}{hints}" if ops else "there are no cases")


def read(path: Path) -> list[Case]:
    if path.suffix.lower() == ".prototxt":
        from optrace.formats.prototxt.read import read_prototxt  # protobuf is slow to import

        return [read_prototxt(path)]
    record = parse(read_text(path), path)
    return [Case(record, path, path.stem)] if record else []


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
