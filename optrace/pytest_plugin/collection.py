"""Adding a test for each case to whatever else a pytest session collects."""

from collections import Counter
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from optrace.formats.load import scan_files
from optrace.model.errors import CaseError, OptraceError, did_you_mean
from optrace.pytest_plugin.names import COLLECTOR_NAME, id_of_test, names_that_choose
from optrace.pytest_plugin.options import find_case_files, read_replay_options
from optrace.pytest_plugin.verdict_tests import CaseTest
from optrace.replay.replayer import Replayer
from optrace.runtime.layers import is_tap
from optrace.store.case import Case
from optrace.store.files import safe_name


class CaseTestPlugin:
    """The pytest hooks that add the tests. Kernels run in a worker process, so a crash fails only one test.

    `chosen_names` are the names of the tests and ops that the user gave as arguments. If there are none, all tests run.
    Stress tests try the kernels on harder calls that are derived from the cases.
    """

    def __init__(self, config: pytest.Config, chosen_names: set[str], adds_stress_tests: bool) -> None:
        options = read_replay_options(config)
        self.chosen_names = chosen_names
        self.replayer = Replayer(options)
        config.add_cleanup(self.replayer.close)
        self.stress_session = None
        if adds_stress_tests:
            from optrace.pytest_plugin.stress_tests import StressSession  # It is slow to import.

            self.stress_session = StressSession(config, options)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """Add the cases directly below the session, so that their ids depend on neither their path nor rootdir."""
        report = yield
        if isinstance(collector, pytest.Session):
            cases = CaseCollector.from_parent(collector, name=COLLECTOR_NAME, nodeid=COLLECTOR_NAME, plugin=self)
            report.result.append(cases)
        return report


class CaseCollector(pytest.Collector):
    """Makes a test of each case, and of each file that cannot be read."""

    def __init__(self, *, plugin: CaseTestPlugin, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._plugin = plugin

    def collect(self) -> list[pytest.Item]:
        self.add_marker("optrace")
        cases = self._read_cases()
        tests: list[pytest.Item] = list(self._make_case_tests(cases))
        if stress_session := self._plugin.stress_session:
            tests += stress_session.make_tests(self, [case for case in cases if isinstance(case, Case)])
        return self._keep_chosen(tests) if self._plugin.chosen_names else tests

    def _read_cases(self) -> list[Case | CaseError]:
        """Return the cases, and the errors of unreadable files.

        The cases of `optrace.tap` are left out, since they only record a value and have nothing to run.
        """
        try:
            cases = scan_files(find_case_files(self.config), self.config.getoption("optrace_ops"))
            return [case for case in cases if isinstance(case, CaseError) or not is_tap(case.record)]
        except OptraceError as error:
            raise self.CollectError(f"optrace: {error}") from error

    def _make_case_tests(self, cases: list[Case | CaseError]) -> Iterator[CaseTest]:
        name_counts: Counter[str] = Counter()
        for case in cases:
            name = _test_name(case)
            name_counts[name] += 1
            if name_counts[name] > 1:
                name = f"{name}-{name_counts[name]}"
            yield CaseTest.from_parent(
                self, name=name, nodeid=id_of_test(name), case=case, replayer=self._plugin.replayer
            )

    def _keep_chosen(self, tests: list[pytest.Item]) -> list[pytest.Item]:
        """Return the tests that the user gave as arguments. A name that matches no test is a collection error."""
        chosen_names = self._plugin.chosen_names
        known_names = {name for test in tests for name in names_that_choose(test)}
        if unknown_names := sorted(chosen_names - known_names):
            hint = did_you_mean(unknown_names[0], known_names)
            raise self.CollectError(f"optrace: no case has the test {id_of_test(unknown_names[0])}{hint}")
        return [test for test in tests if not chosen_names.isdisjoint(names_that_choose(test))]


def _test_name(case: Case | CaseError) -> str:
    if isinstance(case, CaseError):
        return "unreadable"
    # A suite is one file with many cases, whose ids are unique only within it.
    label = f"{case.path.stem}-{case.id}" if case.in_suite else case.id
    return f"{safe_name(case.op)}[{safe_name(label)}]"
