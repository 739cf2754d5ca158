"""Finding the test cases that a command's path, `--ops`, `--run`, `--steps`, `--modules` and `--ranks` select.

A *run* is one execution of a recorded program. Its logs say which cases it called. A recorded case's *id* is the name
of its file, without the suffix. A *gap* is a group of calls that a run made and did not record. A *scope* is a choice
of steps (turns of the program's main loop), modules (layers of its model) and ranks (its processes). A *tap* is a case
that only records a value or a module's gradient, and has no op to run.
"""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from typer import Exit

from optrace.cli.gap_notes import complain_of_gaps, describe_gaps
from optrace.cli.option_groups import CaseChoice
from optrace.cli.output import complain, format_count, print_json
from optrace.formats.load import capture_folder, case_files, json_path, scan_files
from optrace.model.errors import CaseError, UsageError
from optrace.model.scope import EVERY_CALL, ChosenCalls
from optrace.model.scope.matching import ScopeFilter
from optrace.replay.checking.verdict import Verdict, verdict_on_unreadable
from optrace.runtime.layers import is_tap
from optrace.store.case import Case
from optrace.store.log.call_log import CallLog, open_call_logs
from optrace.store.log.case_usage import CaseUsage, chosen_calls, count_usage
from optrace.store.log.gaps import Gap, find_gaps, find_unwritten_logs
from optrace.store.log.logged_call import LoggedCall
from optrace.store.log.recorded_scope import RecordedScope
from optrace.store.log.runs import find_log_folder, logs_of_run, recorded_scope


def default_path(path: Path | None) -> Path:
    """Return `path`, or if there is none, the `gen_case` folder in which recorded cases are put."""
    return path or capture_folder()


class SelectedCases:
    """The selected cases, which are read one at a time. A file that cannot be read is reported, and then skipped."""

    def __init__(
        self,
        path: Path | None,
        ops: str | None,
        run: str | None = None,
        quiet: bool = False,
        scope: ChosenCalls = EVERY_CALL,
    ) -> None:
        """Select the cases that `ops` matches, and that `run` called within `scope`.

        If `quiet`, errors are kept but not printed.
        """
        self.path = default_path(path or json_path())  # The environment variable JSON_PATH may name the cases.
        self.files = case_files(self.path)
        self.errors: list[CaseError] = []
        self._paths_of_errors: list[Path] = []
        self._unreported_log_errors: list[CaseError] = []
        self._current_file = self.path
        self._ops = ops
        self._run = run
        self._quiet = quiet
        self._tap_count = 0
        self._scope_filter = ScopeFilter(scope)
        if run is not None or scope:
            # Keep the cases that were called. Also keep paths such as dangling links, so that they are reported.
            self.files = [file for file in self.files if file.stem in self.usage.calls or not file.is_file()]
            self._report_deleted_cases()
        if scope:
            self._check_scope()
        if not self.files:
            raise UsageError(f"the run {run} called none of the cases in {self.path}")

    @cached_property
    def usage(self) -> CaseUsage:
        """How often, and from where, each case was called within the scope. Without `--run`, all runs count."""
        return count_usage(self._logs_after_reporting_errors(), self._scope_filter)

    def chosen_calls(self) -> Iterator[LoggedCall]:
        """Yield the calls that `usage` counts."""
        return chosen_calls(self._logs_after_reporting_errors(), self._scope_filter)

    def find_gaps(self) -> list[Gap]:
        """Return the calls that the selected run, or else any run, made and did not record."""
        return find_gaps(self._logs)  # A log that cannot be opened is not reported here, since it counts as a gap.

    def describe_partial_recording(self) -> list[str]:
        """Return a line that names the steps, modules and ranks that were recorded, or no line if all were."""
        return describe_partial_recording(recorded_scope(self._logs))

    @cached_property
    def _logs(self) -> list[CallLog]:
        """The logs of the selected run, or else of all runs. Each remembers its gaps once it has been read."""
        logs = open_call_logs(find_log_folder(self.path), self._unreported_log_errors.append)
        return logs if self._run is None else logs_of_run(logs, self._run)

    def _logs_after_reporting_errors(self) -> list[CallLog]:
        """Return the logs. Each one that cannot be opened is reported, but only once."""
        logs = self._logs
        while self._unreported_log_errors:
            self.report_error(self._unreported_log_errors.pop(0))
        return logs

    def _check_scope(self) -> None:
        """Report the chosen steps, modules and ranks that match no call. Raises `UsageError` if no case is left."""
        scope = self._scope_filter.scope
        if not self.usage.runs:
            raise UsageError(f"{self.path}: there is no call log here, so {scope} cannot choose among its cases")
        unmatched = list(self._scope_filter.describe_unmatched())
        if not self.files:
            reasons = unmatched or [f"no case in {self.path} was called within {scope}"]
            raise UsageError("; ".join([*reasons, *self.describe_partial_recording(), *describe_gaps(self.usage.gaps)]))
        for message in unmatched:
            self.report_error(CaseError(message))

    def __iter__(self) -> Iterator[Case]:
        for case_or_error in scan_files(self._track_files(), self._ops):
            if isinstance(case_or_error, CaseError):
                self.report_error(case_or_error)
            else:
                yield case_or_error

    def runnable_cases(self) -> Iterator[Case]:
        """Yield the cases that are not taps."""
        for case in self:
            if is_tap(case.record):
                self._tap_count += 1
            else:
                yield case

    def describe_taps(self) -> list[str]:
        """Return a line that counts the taps which `runnable_cases` has left out, if there are any."""
        if not self._tap_count:
            return []
        return [f"Left out {format_count(self._tap_count, 'case')} of taps and gradients, which have nothing to run."]

    def _report_deleted_cases(self) -> None:
        """Report the cases that were called and whose files are gone. Do so only if the path is the whole recording."""
        log_folder = find_log_folder(self.path)
        if self.path not in (log_folder, log_folder.parent):
            return
        deleted = sorted(self.usage.calls.keys() - {file.stem for file in self.files})
        if deleted:
            cases = format_count(len(deleted), "case")
            self.report_error(CaseError(f"{self.path}: it lacks {cases} that the run called, such as {deleted[0]}"))

    def _track_files(self) -> Iterator[Path]:
        """Yield the files, and remember the current one so that `report_error` knows which file an error is about."""
        for file in self.files:
            self._current_file = file
            yield file
        self._current_file = self.path

    def unreadable_verdicts(self) -> list[Verdict]:
        """Return each error so far as a `Verdict` (the result for one case), so that reports can give it a row."""
        return list(map(verdict_on_unreadable, self.errors, self._paths_of_errors))

    def report_error(self, error: CaseError) -> None:
        """Print the error of a file that cannot be read, and keep it for the exit status."""
        self.errors.append(error)
        self._paths_of_errors.append(self._current_file)
        if not self._quiet:
            complain(error)

    def exit(self, status: int = 0) -> None:
        """End the command with this exit status, or with 2 if the status is 0 but some file could not be read."""
        if status == 0 and self.errors:
            status = 2
        raise Exit(status)


def describe_partial_recording(scope: RecordedScope) -> list[str]:
    """Return a line that names the steps, modules and ranks in `scope`, or no line if everything was recorded."""
    options = scope.describe()
    return [f"not recorded: the calls outside {options}"] if options else []


def select_cases(choice: CaseChoice, quiet: bool = False) -> SelectedCases:
    """Return the cases that the command's path and options select.

    If there are no cases, the gaps are printed before the error is raised, since they may explain why.
    """
    scope = ChosenCalls.parse(choice.steps, choice.modules, choice.ranks)
    try:
        return SelectedCases(choice.path, choice.ops, choice.run, quiet, scope)
    except CaseError:
        folder = find_log_folder(default_path(choice.path))
        # A process that could not even begin its log counts as a gap too.
        complain_of_gaps(find_gaps(open_call_logs(folder, complain)) or find_unwritten_logs(folder))
        raise


def read_cases_by_path_or_id(name: Path, ops: str | None = None, json: bool = False) -> list[Case]:
    """Return the cases at a path, or the case that has this id. Raises `CaseError` if one cannot be read.

    With `json`, that error is also printed as a row of JSON.
    """
    files = _find_by_id(name) or case_files(name)
    cases = []
    for case_or_error in scan_files(files, ops):
        if isinstance(case_or_error, CaseError):
            if json:
                print_json([verdict_on_unreadable(case_or_error, name).json_row()])
            raise case_or_error
        cases.append(case_or_error)
    return cases


def read_one_case(name: Path, ops: str | None = None, json: bool = False) -> Case:
    """Return the only case at a path, or the case that has this id. Raises `UsageError` if there are several."""
    cases = read_cases_by_path_or_id(name, ops, json)
    if len(cases) > 1:
        raise UsageError(f"{name} holds {len(cases)} cases, and this command takes one")
    return cases[0]


def _find_by_id(name: Path) -> list[Path]:
    """Return the files in the default folder whose id is `name`. The list is empty if `name` is an existing path."""
    folder = capture_folder()
    if not folder.is_dir() or name.exists():
        return []
    return [path for path in case_files(folder) if path.stem == str(name)]
