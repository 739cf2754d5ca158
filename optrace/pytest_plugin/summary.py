"""What the plugin prints at the end of a pytest session, and the check that the session compared something."""

from collections import Counter, defaultdict

import pytest

from optrace.pytest_plugin.names import COLLECTOR_NAME

# The names of the `user_properties` that a test adds to its report.
NOTE_PROPERTY = "optrace note"  # Its value is a note for the user.
COMPARED_OP_PROPERTY = "optrace compared"  # Its value is an op for which the kernel's results were compared.
FAILED_REFERENCE_PROPERTY = "optrace reference failed"  # Its value is an op whose reference raised or crashed.


class SessionSummary:
    """Prints the verdicts' notes, and fails a pytest session in which skipped tests hide that nothing was compared.

    It also fails a session in which an op's reference failed and none of that op's cases was compared. It learns
    everything from the tests' reports, so it also works when pytest-xdist runs the tests in other processes.
    """

    def __init__(self) -> None:
        self._has_run_a_case = False
        self._value_counts_by_property: dict[str, Counter[object]] = defaultdict(Counter)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.nodeid.startswith(f"{COLLECTOR_NAME}::"):
            self._has_run_a_case = True
            for name, value in report.user_properties:
                self._value_counts_by_property[name][value] += 1

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        is_xdist_worker = hasattr(session.config, "workerinput")
        if session.exitstatus == pytest.ExitCode.OK and self._reason_to_fail() and not is_xdist_worker:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for note, case_count in self._value_counts_by_property[NOTE_PROPERTY].most_common():
            terminalreporter.line(f"optrace: in {case_count:,} of the cases, {note}.")
        if reason := self._reason_to_fail():
            terminalreporter.line(f"optrace: {reason}; -rs shows why.", red=True)

    def _reason_to_fail(self) -> str | None:
        """Return why the session must fail even if no test has failed, or None."""
        compared_ops = self._value_counts_by_property[COMPARED_OP_PROPERTY].keys()
        if self._has_run_a_case and not compared_ops:
            return "nothing was compared"
        uncompared_ops = sorted(
            map(str, self._value_counts_by_property[FAILED_REFERENCE_PROPERTY].keys() - compared_ops)
        )
        return f"the reference ran on no case of {', '.join(uncompared_ops)}" if uncompared_ops else None
