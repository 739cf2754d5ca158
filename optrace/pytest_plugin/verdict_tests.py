"""The test of one case, and the way in which a verdict on a kernel becomes the outcome of a pytest test."""

from contextlib import AbstractContextManager, chdir
from pathlib import Path
from typing import Any

import pytest

from optrace.model.errors import CaseError, OptraceError
from optrace.pytest_plugin.summary import COMPARED_OP_PROPERTY, FAILED_REFERENCE_PROPERTY, NOTE_PROPERTY
from optrace.replay.checking.verdict import Verdict
from optrace.replay.replayer import Replayer
from optrace.store.case import Case


class VerdictTest(pytest.Item):
    """A test whose outcome is a verdict. An `OptraceError` is shown as a plain message, with no traceback."""

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, OptraceError):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    @property
    def is_strict(self) -> bool:
        """Whether a case fails if it is skipped or its values are not compared."""
        return bool(self.config.option.optrace_strict)

    def in_starting_folder(self) -> AbstractContextManager[None]:
        """Return a context manager that changes to the folder in which pytest was started.

        The user's modules are looked up there, and another test may have changed the working folder.
        """
        return chdir(self.config.invocation_params.dir)

    def conclude(self, verdict: Verdict, has_failed: bool) -> None:
        """Pass, fail or skip this test. It also fails if a problem that the user must fix kept it from being judged."""
        if verdict.status in ("pass", "fail"):
            self.user_properties.append((COMPARED_OP_PROPERTY, verdict.op))
        if has_failed or verdict.needs_user_action:
            raise OptraceError(f"{verdict.status}: {verdict.reason}\n{verdict.path}")
        if not verdict.passed:
            pytest.skip(f"{verdict.status}: {verdict.reason}")


class CaseTest(VerdictTest):
    """The test of one case. If it is given an error in place of a case, it fails with that error."""

    def __init__(self, *, case: Case | CaseError, replayer: Replayer, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._case = case
        self._replayer = replayer

    def runtest(self) -> None:
        if isinstance(self._case, CaseError):
            raise self._case
        with self.in_starting_folder():
            verdict = self._replayer.judge(self._case)
        self.user_properties += [(NOTE_PROPERTY, note) for note in verdict.notes]
        if verdict.cause == "reference":  # The reference raised or crashed.
            self.user_properties.append((FAILED_REFERENCE_PROPERTY, verdict.op))
        self.conclude(verdict, has_failed=verdict.fails_the_command(self.is_strict))

    def reportinfo(self) -> tuple[Path, int, str]:
        path = self.path if isinstance(self._case, CaseError) else self._case.path
        return path, 0, self.name
