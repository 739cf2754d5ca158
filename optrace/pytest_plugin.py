"""The pytest plugin: `pytest --optrace-cases PATH --optrace-impl M` makes a test of each case.

With `--optrace-stress`, it also makes a test of each op and each family of stress, such as other sizes. The tests' ids
start with `optrace::`, and may be given to pytest as arguments.

pytest loads this module in every session, so the rest of optrace is imported only once one of the options is given. A
`Replayer` judges cases in a worker, with the options in a `ReplayOptions`. An `OpStressTest` is the stress test of one
op. A *family* is one way in which it derives calls from the recorded ones, and a `FamilyResult` is what one family
found.
"""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from optrace.model.errors import CaseError, OptraceError, UsageError, did_you_mean

if TYPE_CHECKING:
    from optrace.diagnose.stress.results import FamilyResult
    from optrace.replay.options import ReplayOptions
    from optrace.replay.replayer import Replayer
    from optrace.store.case import Case

_REPLAYER: pytest.StashKey[Replayer] = pytest.StashKey()
_STRESS_SESSION: pytest.StashKey[StressSession] = pytest.StashKey()
_CHOSEN_NAMES: pytest.StashKey[set[str]] = pytest.StashKey()

# The id of one of this plugin's tests. When pytest runs outside its root folder, it prints a path before the id.
_TEST_ID = re.compile(r"(?:[^:]*/)?optrace::(?P<name>.+)")
_STRESS_LABEL = "[stress-"

# The names of the properties that a case's test adds to its report.
_NOTE = "optrace note"
_COMPARED = "optrace compared"
_REFERENCE_FAILED = "optrace reference failed"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("optrace").addoption
    add("--optrace-cases", action="append", default=[], metavar="PATH", help="replay these cases, a test each")
    add("--optrace-impl", action="append", default=[], metavar="M", help="a module or .py file with kernels")
    add("--optrace-ref", action="append", default=[], metavar="M", help="a module or .py file with references")
    add("--optrace-golden", metavar="DIR", help="take suites' values from these goldens")
    add("--optrace-ops", metavar="MASK", help="only these ops")
    add("--optrace-device", metavar="D", help="run on this device, not the recorded one")
    add("--optrace-compile", action="store_true", help="run the implementation through its framework's compiler")
    add("--optrace-grad", action="store_true", help="insist on the right gradient for every float input")
    add("--optrace-backend", metavar="B", help="for collectives, in place of gloo or NCCL")
    add("--optrace-criteria", metavar="C", help="as in diff1=3e-3,diff2=3e-3")
    add("--optrace-timeout", type=float, metavar="SECONDS", help="how long one call may take")
    add("--optrace-strict", action="store_true", help="fail cases that were skipped or not compared")
    add("--optrace-stress", action="store_true", help="add a test for each op and each family of optrace stress")
    add("--optrace-budget", type=float, metavar="SECONDS", help="how long to stress each op")
    add("--optrace-seed", type=int, default=0, metavar="N", help="the seed of the stress tests")
    add("--optrace-output", metavar="DIR", help="where the stress tests write their faults")


def pytest_configure(config: pytest.Config) -> None:
    """Set up a replayer. Kernels run in its worker process, so that a crash fails one test and not the session."""
    options = config.option
    names_something = options.optrace_cases or options.optrace_impl or options.optrace_ref or options.optrace_golden
    chosen_names = config.stash[_CHOSEN_NAMES] = _take_chosen_names(config)
    asks_for_stress = options.optrace_stress or any(_STRESS_LABEL in name for name in chosen_names)
    if not (names_something or chosen_names or asks_for_stress):
        return
    from optrace.replay.replayer import Replayer

    try:
        replay_options = _read_replay_options(config)
        replayer = Replayer(replay_options)
        if asks_for_stress:
            config.stash[_STRESS_SESSION] = StressSession(config, replay_options)
    except UsageError as error:
        raise pytest.UsageError(f"optrace: {error}") from error
    config.stash[_REPLAYER] = replayer
    config.add_cleanup(replayer.close)
    config.pluginmanager.register(SessionSummary())
    config.addinivalue_line("markers", "optrace: a case that optrace replays")


def _take_chosen_names(config: pytest.Config) -> set[str]:
    """Remove the ids of this plugin's tests from pytest's arguments, which must be paths, and return their names."""
    names = {match["name"] for match in map(_TEST_ID.fullmatch, config.args) if match}
    config.args = [argument for argument in config.args if not _TEST_ID.fullmatch(argument)]
    return names


def _read_replay_options(config: pytest.Config) -> ReplayOptions:
    """Return the settings for replay, which come from the `--optrace-*` options."""
    from optrace.model.criteria import parse_criteria
    from optrace.replay.options import DEFAULT_TIMEOUT, LONGEST_TIMEOUT, ReplayOptions

    options = config.option
    timeout = DEFAULT_TIMEOUT if options.optrace_timeout is None else options.optrace_timeout
    if not 0 < timeout <= LONGEST_TIMEOUT:
        raise UsageError(f"--optrace-timeout must be above 0 and at most {LONGEST_TIMEOUT:g}, not {timeout:g}")
    return ReplayOptions(
        impl=tuple(options.optrace_impl),
        ref=tuple(options.optrace_ref),
        device=options.optrace_device,
        compile=options.optrace_compile,
        grad=options.optrace_grad,
        criteria=parse_criteria(options.optrace_criteria),
        timeout=timeout,
        golden=_absolute_path(config, options.optrace_golden) if options.optrace_golden else None,
        backend=options.optrace_backend,
    )


def _absolute_path(config: pytest.Config, path: str | Path) -> Path:
    """Return the path as an absolute one. A relative path counts from the folder in which pytest was started."""
    return config.invocation_params.dir / Path(path).expanduser()


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """Add the cases to whatever else the session collects. Their ids then depend on neither their path nor rootdir."""
    report = yield
    if isinstance(collector, pytest.Session) and _REPLAYER in collector.config.stash:
        report.result.append(CaseCollector.from_parent(collector, name="optrace", nodeid="optrace"))
    return report


class SessionSummary:
    """Prints the verdicts' notes, and fails a pytest session in which skipped tests hide that nothing was compared.

    It also fails one in which an op's reference failed and none of that op's cases was compared. It learns everything
    from the tests' reports, so it also works when pytest-xdist runs the tests elsewhere.
    """

    def __init__(self) -> None:
        self._has_run_a_case = False
        self._properties: dict[str, Counter[object]] = defaultdict(Counter)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.nodeid.startswith("optrace::"):
            self._has_run_a_case = True
            for name, value in report.user_properties:
                self._properties[name][value] += 1

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        is_xdist_worker = hasattr(session.config, "workerinput")
        if session.exitstatus == pytest.ExitCode.OK and self._why_unproven() and not is_xdist_worker:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for note, case_count in self._properties[_NOTE].most_common():
            terminalreporter.line(f"optrace: in {case_count:,} of the cases, {note}.")
        if reason := self._why_unproven():
            terminalreporter.line(f"optrace: {reason}; -rs shows why.", red=True)

    def _why_unproven(self) -> str | None:
        """Return why the session must fail even if no test has failed, or None."""
        compared_ops = self._properties[_COMPARED].keys()
        if self._has_run_a_case and not compared_ops:
            return "nothing was compared"
        never_ran = sorted(map(str, self._properties[_REFERENCE_FAILED].keys() - compared_ops))
        return f"the reference ran on no case of {', '.join(never_ran)}" if never_ran else None


class CaseCollector(pytest.Collector):
    """Makes a test of each case, and of each file that cannot be read."""

    def collect(self) -> list[pytest.Item]:
        self.add_marker("optrace")
        tests = list(self._all_tests())
        chosen_names = self.config.stash[_CHOSEN_NAMES]
        if not chosen_names:
            return tests
        known_names = {name for test in tests for name in _names_that_choose(test)}
        if unknown_names := sorted(chosen_names - known_names):
            hint = did_you_mean(unknown_names[0], known_names)
            raise self.CollectError(f"optrace: no case has the test optrace::{unknown_names[0]}{hint}")
        return [test for test in tests if not chosen_names.isdisjoint(_names_that_choose(test))]

    def _all_tests(self) -> Iterator[pytest.Item]:
        from optrace.formats.load import scan_files
        from optrace.runtime.layers import is_tap

        name_counts: Counter[str] = Counter()
        cases = []
        try:
            for case in scan_files(self._case_files(), self.config.getoption("optrace_ops")):
                if not isinstance(case, CaseError) and is_tap(case.record):
                    continue  # A tap only records a value, and has nothing to run.
                name = _test_name(case)
                name_counts[name] += 1
                if name_counts[name] > 1:
                    name = f"{name}-{name_counts[name]}"
                yield CaseTest.from_parent(self, name=name, nodeid=f"{self.nodeid}::{name}", case=case)
                if not isinstance(case, CaseError):
                    cases.append(case)
        except OptraceError as error:
            raise self.CollectError(f"optrace: {error}") from error
        if _STRESS_SESSION in self.config.stash:
            yield from self._stress_tests(cases)

    def _stress_tests(self, cases: list[Case]) -> Iterator[pytest.Item]:
        from optrace.diagnose.stress.many_ops import group_by_op
        from optrace.diagnose.stress.settings import FAMILY_NAMES
        from optrace.store.files import safe_name

        for op_cases in group_by_op(cases):
            for family in FAMILY_NAMES:
                name = f"{safe_name(op_cases[0].op)}{_STRESS_LABEL}{family}]"
                nodeid = f"{self.nodeid}::{name}"
                yield StressTest.from_parent(self, name=name, nodeid=nodeid, cases=op_cases, family=family)

    def _case_files(self) -> list[Path]:
        """Return each file once, even if the given paths overlap."""
        from optrace.formats.load import case_files, default_path

        by_real_path = {}
        for path in self.config.getoption("optrace_cases") or [default_path()]:
            for file in case_files(_absolute_path(self.config, path)):
                by_real_path[os.path.realpath(file)] = file
        return list(by_real_path.values())


def _names_that_choose(test: pytest.Item) -> tuple[str, str]:
    """Return the test's own name, `op[label]`, and the op's name, which chooses all tests of that op."""
    return test.name, test.name.partition("[")[0]


def _test_name(case: Case | CaseError) -> str:
    from optrace.store.files import safe_name

    if isinstance(case, CaseError):
        return "unreadable"
    # A suite is one file with many cases, whose ids are unique only within it.
    label = f"{case.path.stem}-{case.id}" if case.in_suite else case.id
    return f"{safe_name(case.op)}[{safe_name(label)}]"


class PlainMessageTest(pytest.Item):
    """A test that shows optrace's own errors as plain messages, with no traceback."""

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, OptraceError):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)


class CaseTest(PlainMessageTest):
    """The test of one case. If it is given an error in place of a case, it fails with that error."""

    def __init__(self, *, case: Case | CaseError, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._case = case

    def runtest(self) -> None:
        if isinstance(self._case, CaseError):
            raise self._case
        # The user's modules are looked for in the starting folder, which another test may have left.
        with chdir(self.config.invocation_params.dir):
            verdict = self.config.stash[_REPLAYER].judge(self._case)
        self.user_properties += [(_NOTE, note) for note in verdict.notes]
        # This cause means that the reference raised or crashed.
        if verdict.cause == "reference":
            self.user_properties.append((_REFERENCE_FAILED, verdict.op))
        elif verdict.status in ("pass", "fail"):
            self.user_properties.append((_COMPARED, verdict.op))
        # A verdict is blocked if the kernel could not be judged, for a reason that the user has to remove.
        if verdict.is_blocked or verdict.fails(self.config.getoption("optrace_strict")):
            raise OptraceError(f"{verdict.status}: {verdict.reason}\n{verdict.path}")
        if not verdict:
            pytest.skip(f"{verdict.status}: {verdict.reason}")

    def reportinfo(self) -> tuple[Path, int, str]:
        path = self.path if isinstance(self._case, CaseError) else self._case.path
        return path, 0, self.name


class StressSession:
    """Stresses an op when the first of its tests runs. Its selected families share one budget."""

    def __init__(self, config: pytest.Config, replay_options: ReplayOptions) -> None:
        from optrace.diagnose.stress.jobs.runner import WorkerRunner
        from optrace.diagnose.stress.saving import DEFAULT_FOLDER
        from optrace.diagnose.stress.settings import DEFAULT_BUDGET, StressSettings

        options = config.option
        budget = DEFAULT_BUDGET if options.optrace_budget is None else options.optrace_budget
        self._settings = StressSettings(budget=budget, seed=options.optrace_seed)
        self._folder = _absolute_path(config, options.optrace_output or DEFAULT_FOLDER)
        self._runner = WorkerRunner(replay_options)
        self._results: dict[tuple[str, str], FamilyResult] = {}
        config.add_cleanup(self._runner.close)

    def result_of(self, test: StressTest) -> FamilyResult:
        """Return what the test's family finds for the test's op."""
        from optrace.diagnose.stress.one_op import OpStressTest
        from optrace.diagnose.stress.saving import save_faults

        op = test.cases[0].op
        if (op, test.family) not in self._results:
            selected = [
                item for item in test.session.items if isinstance(item, StressTest) and item.cases is test.cases
            ]
            settings = replace(self._settings, families=tuple(item.family for item in selected))
            results = OpStressTest(test.cases, self._runner, settings).run()
            save_faults(results, self._folder, test.cases[0].path.parent, self._runner.options, settings)
            self._results |= {(op, result.family): result for result in results}
        return self._results[op, test.family]


class StressTest(PlainMessageTest):
    """The test of one family of stress on one op, whose cases these are."""

    def __init__(self, *, cases: list[Case], family: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cases = cases
        self.family = family

    def runtest(self) -> None:
        with chdir(self.config.invocation_params.dir):
            result = self.config.stash[_STRESS_SESSION].result_of(self)
        verdict = result.verdict
        # A limit is a valid call on which the kernel raises.
        self.user_properties += [(_NOTE, f"{result.op} refuses {limit}") for limit in result.limits.values()]
        if verdict.status in ("pass", "fail"):
            self.user_properties.append((_COMPARED, verdict.op))
        if verdict.is_blocked or result.fails(self.config.getoption("optrace_strict")):
            raise OptraceError(f"{verdict.status}: {verdict.reason}\n{verdict.path}")
        if not verdict:
            pytest.skip(f"{verdict.status}: {verdict.reason}")

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.cases[0].path, 0, self.name
