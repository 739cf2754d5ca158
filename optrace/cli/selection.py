"""The cases that a command's arguments select."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from typer import Exit

from optrace.cli.output import complain
from optrace.formats.load import capture_folder, case_files, json_path, scan_files
from optrace.model.errors import CaseError, UsageError
from optrace.store.case import Case
from optrace.store.log.call_log import logs_in, logs_of_run
from optrace.store.log.calls import Usage, log_folder, usage_in


def default_path(path: Path | None) -> Path:
    return path or capture_folder()


class Selection:
    """The cases at a path. A file that cannot be read is reported, and stops nothing."""

    def __init__(self, path: Path | None, ops: str | None, run: str | None = None, quiet: bool = False) -> None:
        self.path = default_path(path or json_path())
        self.files = case_files(self.path)
        self.errors: list[CaseError] = []
        self._ops, self._run, self._quiet = ops, run, quiet
        if run is not None:
            self.files = [file for file in self.files if file.stem in self.usage.calls]
        if not self.files:
            raise UsageError(f"the run {run} called none of the cases in {self.path}")

    @cached_property
    def usage(self) -> Usage:
        logs = logs_in(log_folder(self.path), self.report)
        return usage_in(logs if self._run is None else logs_of_run(logs, self._run))

    def __iter__(self) -> Iterator[Case]:
        for found in scan_files(self.files, self._ops):
            if isinstance(found, CaseError):
                self.report(found)
            else:
                yield found

    def report(self, error: CaseError) -> None:
        self.errors.append(error)
        if not self._quiet:
            complain(error)

    def finish(self, status: int = 0) -> None:
        raise Exit(status or (2 if self.errors else 0))


def named_cases(name: Path, ops: str | None = None) -> list[Case]:
    """The cases at a path, or else the one in the default folder with this id."""
    root = default_path(None)
    by_id = [path for path in case_files(root) if path.stem == str(name)] if root.is_dir() and not name.exists() else []
    cases = []
    for found in scan_files(by_id or case_files(name), ops):
        if isinstance(found, CaseError):
            raise found
        cases.append(found)
    return cases


def one_case(name: Path, ops: str | None = None) -> Case:
    first, *others = named_cases(name, ops)
    if others:
        raise UsageError(f"{name} holds {len(others) + 1} cases, and this command takes one")
    return first
