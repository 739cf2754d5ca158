"""The tests that `--optrace-stress` adds: one for each op and family.

A *family* is one way to derive harder calls from the recorded ones, such as other sizes. To *stress* an op is to run
its kernel on such calls. A *fault* is a failure on one of them. A *limit* is a valid call on which the kernel raises.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from optrace.diagnose.stress.jobs.runner import WorkerRunner
from optrace.diagnose.stress.many_ops import group_by_op
from optrace.diagnose.stress.one_op import OpStressTest
from optrace.diagnose.stress.results import FamilyResult
from optrace.diagnose.stress.saving import DEFAULT_FOLDER, save_faults
from optrace.diagnose.stress.settings import DEFAULT_BUDGET, FAMILY_NAMES, StressSettings
from optrace.pytest_plugin.names import id_of_test, stress_test_name
from optrace.pytest_plugin.options import absolute_path
from optrace.pytest_plugin.summary import NOTE_PROPERTY
from optrace.pytest_plugin.verdict_tests import VerdictTest
from optrace.replay.options import ReplayOptions
from optrace.store.case import Case
from optrace.store.files import safe_name


class StressSession:
    """Makes the stress tests, and stresses an op when the first of its tests runs.

    The families that the user selected for an op run together, since they share one budget of time.
    """

    def __init__(self, config: pytest.Config, replay_options: ReplayOptions) -> None:
        options = config.option
        budget = DEFAULT_BUDGET if options.optrace_budget is None else options.optrace_budget
        self._settings = StressSettings(budget=budget, seed=options.optrace_seed)
        self._folder_for_faults = absolute_path(config, options.optrace_output or DEFAULT_FOLDER)
        self._runner = WorkerRunner(replay_options)
        self._results: dict[tuple[str, str], FamilyResult] = {}
        config.add_cleanup(self._runner.close)

    def make_tests(self, collector: pytest.Collector, cases: list[Case]) -> Iterator["StressTest"]:
        """Yield a test for each family and each op of these cases."""
        for op_cases in group_by_op(cases):
            for family in FAMILY_NAMES:
                name = stress_test_name(safe_name(op_cases[0].op), family)
                yield StressTest.from_parent(
                    collector, name=name, nodeid=id_of_test(name), cases=op_cases, family=family, stress_session=self
                )

    def result_of(self, test: "StressTest") -> FamilyResult:
        """Return what the test's family finds for the test's op."""
        op = test.cases[0].op
        if (op, test.family) not in self._results:
            selected_tests_of_op = [
                item for item in test.session.items if isinstance(item, StressTest) and item.cases is test.cases
            ]
            settings = replace(self._settings, families=tuple(item.family for item in selected_tests_of_op))
            results = OpStressTest(test.cases, self._runner, settings).run()
            save_faults(results, self._folder_for_faults, test.cases[0].path.parent, self._runner.options, settings)
            self._results |= {(op, result.family): result for result in results}
        return self._results[op, test.family]


class StressTest(VerdictTest):
    """The test of one family on one op. `cases` are the recorded cases of that op."""

    def __init__(self, *, cases: list[Case], family: str, stress_session: StressSession, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cases = cases
        self.family = family
        self._stress_session = stress_session

    def runtest(self) -> None:
        with self.in_starting_folder():
            result = self._stress_session.result_of(self)
        self.user_properties += [(NOTE_PROPERTY, f"{result.op} refuses {limit}") for limit in result.limits.values()]
        self.conclude(result.verdict, has_failed=result.fails(self.is_strict))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.cases[0].path, 0, self.name
