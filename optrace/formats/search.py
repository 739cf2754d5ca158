"""Searching a folder for case files. Symbolic links are followed."""

import os
from collections import deque
from pathlib import Path

from optrace.model.errors import CaseError

# Cambricon's mlu-ops library has test cases as text (".prototxt") and in binary. optrace cannot read the binary ones.
# The search returns them only so that the user is told of them.
BINARY_SUFFIX = ".pb"
_CASE_SUFFIXES = (".json", ".prototxt", BINARY_SUFFIX)
_VALUE_FILE_SUFFIXES = (".bin", ".zst")  # A value file has the raw bytes of one tensor of a case.


def case_files(path: Path) -> list[Path]:
    """Return the file `path`, or the case files below the folder `path`. Raises `CaseError` if there are none.

    optrace records cases in a folder called `gen_case`. If `path` contains one, only that folder is searched.

    The list also has each dangling link and each folder that cannot be listed, since cases may be hidden behind them.
    When the caller tries to read such a path, it gets an error that names the cause.
    """
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise CaseError(f"{path}: no such file or folder")
    folder = path / "gen_case" if (path / "gen_case").is_dir() else path
    files = _FolderSearch().run(folder)
    if not files:
        raise CaseError(f"{path}: there are no cases in this folder")
    return files


class _FolderSearch:
    """One search of a folder. Links are followed last, so a file with several paths is found once, at its real path."""

    def __init__(self) -> None:
        self._files: list[Path] = []
        self._pending_links: deque[Path] = deque()
        self._seen_real_paths: set[str] = set()

    def run(self, folder: Path) -> list[Path]:
        """Return the files in alphabetical order. Names that start with a dot are left out."""
        self._add_folder(folder, os.path.realpath(folder))
        if not self._pending_links:
            return self._files
        while self._pending_links:
            self._follow_link(self._pending_links.popleft())
        return sorted(self._files, key=lambda file: list(map(_alphabetical_key, file.parts)))

    def _add_folder(self, folder: Path, real_path: str) -> None:
        if not self._is_first_visit(real_path):
            return
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: _alphabetical_key(entry.name))
        except OSError:
            self._files.append(folder)
            return
        for entry in entries:
            name = entry.name
            if name.startswith("."):
                continue
            if entry.is_symlink():
                self._pending_links.append(folder / name)
            elif entry.is_dir():
                self._add_folder(folder / name, f"{real_path}/{name}")
            elif _is_case_file(folder, name) and self._is_first_visit(f"{real_path}/{name}"):
                self._files.append(folder / name)

    def _follow_link(self, link: Path) -> None:
        """Add what a link points to, unless that is a folder which contains the link."""
        target = os.path.realpath(link)
        if os.path.isdir(link):
            leads_upwards = link.parent.resolve().is_relative_to(target)
            if not leads_upwards:
                self._add_folder(link, target)
        elif not os.path.exists(link):
            # A missing value file is reported later, when the case that needs it is read.
            if not link.name.endswith(_VALUE_FILE_SUFFIXES):
                self._files.append(link)
        elif _is_case_file(link.parent, link.name) and self._is_first_visit(target):
            self._files.append(link)

    def _is_first_visit(self, real_path: str) -> bool:
        """Remember the path as visited, and return whether it had not been visited before."""
        if real_path in self._seen_real_paths:
            return False
        self._seen_real_paths.add(real_path)
        return True


def _is_case_file(folder: Path, name: str) -> bool:
    """Return whether a file has the suffix of a case. A binary case does not count if its `.prototxt` is there too."""
    if name.endswith(BINARY_SUFFIX):
        return not os.path.exists((folder / name).with_suffix(".prototxt"))
    return name.lower().endswith(_CASE_SUFFIXES)


def _alphabetical_key(name: str) -> tuple[str, str]:
    return name.lower(), name
