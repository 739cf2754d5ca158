"""Searching a folder for case files. Symbolic links are followed."""

import os
from collections import deque
from pathlib import Path

from optrace.model.errors import CaseError

BINARY_SUFFIX = ".pb"  # the binary cases of the mlu-ops library; they are listed only to be reported as unreadable
_CASE_SUFFIXES = (".json", ".prototxt", BINARY_SUFFIX)
_VALUE_FILE_SUFFIXES = (".bin", ".zst")


def case_files(path: Path) -> list[Path]:
    """Return the file `path`, or the case files below the folder `path`. Raises `CaseError` if there are none.

    If the folder has a `gen_case` folder in it, where optrace records its cases, only that is searched.

    The list also has each dangling link and each folder that cannot be listed. They may stand for cases, and reading
    them gives an error that names the cause.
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
    """One search. Links are followed last, so a file that has several paths is found once, under its real one."""

    def __init__(self) -> None:
        self._files: list[Path] = []
        self._pending_links: deque[Path] = deque()
        self._seen_real_paths: set[str] = set()

    def run(self, folder: Path) -> list[Path]:
        """Return the files in alphabetical order. Hidden names are left out."""
        self._add_folder(folder, os.path.realpath(folder))
        if not self._pending_links:
            return self._files
        while self._pending_links:
            self._follow_link(self._pending_links.popleft())
        return sorted(self._files, key=lambda file: list(map(_alphabetical_key, file.parts)))

    def _add_folder(self, folder: Path, real_path: str) -> None:
        if not self._is_new(real_path):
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
            elif _is_case_file(folder, name) and self._is_new(f"{real_path}/{name}"):
                self._files.append(folder / name)

    def _follow_link(self, link: Path) -> None:
        """Add what a link points to, unless that is a folder which contains the link."""
        target = os.path.realpath(link)
        if os.path.isdir(link):
            leads_upwards = link.parent.resolve().is_relative_to(target)
            if not leads_upwards:
                self._add_folder(link, target)
        elif not os.path.exists(link):
            if not link.name.endswith(_VALUE_FILE_SUFFIXES):  # the case that needs a value file reports it
                self._files.append(link)
        elif _is_case_file(link.parent, link.name) and self._is_new(target):
            self._files.append(link)

    def _is_new(self, real_path: str) -> bool:
        """Return whether this is the first time that the search asks about a path."""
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
