"""The pytest plugin: `pytest --optrace-cases PATH --optrace-impl M` makes a test of each case.

pytest loads this module in every session, so the rest of optrace is imported only once one of the options is given.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import chdir
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from optrace.model.errors import CaseError, OptraceError, UsageError

if TYPE_CHECKING:
    from optrace.replay.plan import Plan
    from optrace.replay.replayer import Replayer
    from optrace.store.case import Case

_REPLAYER: pytest.StashKey[Replayer] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("optrace").addoption
    add("--optrace-cases", action="append", default=[], metavar="PATH", help="replay these cases, a test each")
    add("--optrace-impl", action="append", default=[], metavar="M", help="a module or .py file with kernels")
    add("--optrace-ref", action="append", default=[], metavar="M", help="a module or .py file with references")
    add("--optrace-golden", metavar="DIR", help="take suites' values from these goldens")
    add("--optrace-ops", metavar="MASK", help="only these ops")
    add("--optrace-device", metavar="D", help="run on this device, not the recorded one")
    add("--optrace-compile", action="store_true", help="run the implementation through its framework's compiler")
    add("--optrace-backend", metavar="B", help="for collectives, in place of gloo or NCCL")
    add("--optrace-criteria", metavar="C", help="as in diff1=3e-3,diff2=3e-3")
    add("--optrace-timeout", type=float, metavar="SECONDS", help="how long one call may take")
    add("--optrace-strict", action="store_true", help="fail cases that were skipped or not compared")


def pytest_configure(config: pytest.Config) -> None:
    """Set up a replayer. Kernels run in its worker process, so that a crash fails one test and not the session."""
    options = config.option
    if not (options.optrace_cases or options.optrace_impl or options.optrace_ref or options.optrace_golden):
        return
    from optrace.replay.replayer import Replayer

    try:
        replayer = Replayer(_plan_from_options(config))
    except UsageError as error:
        raise pytest.UsageError(f"optrace: {error}") from error
    config.stash[_REPLAYER] = replayer
    config.add_cleanup(replayer.close)
    config.addinivalue_line("markers", "optrace: a case that optrace replays")


def _plan_from_options(config: pytest.Config) -> Plan:
    from optrace.model.criteria import parse_criteria
    from optrace.replay.plan import DEFAULT_TIMEOUT, LONGEST_TIMEOUT, Plan

    options = config.option
    timeout = DEFAULT_TIMEOUT if options.optrace_timeout is None else options.optrace_timeout
    if not 0 < timeout <= LONGEST_TIMEOUT:
        raise UsageError(f"--optrace-timeout must be above 0 and at most {LONGEST_TIMEOUT:g}, not {timeout:g}")
    return Plan(
        impl=tuple(options.optrace_impl),
        ref=tuple(options.optrace_ref),
        device=options.optrace_device,
        compile=options.optrace_compile,
        criteria=parse_criteria(options.optrace_criteria),
        timeout=timeout,
        golden=_absolute_path(config, options.optrace_golden) if options.optrace_golden else None,
        backend=options.optrace_backend,
    )


def _absolute_path(config: pytest.Config, path: str | Path) -> Path:
    """A relative path counts from the folder in which pytest was started."""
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


class CaseCollector(pytest.Collector):
    """Makes a test of each case, and of each file that cannot be read."""

    def collect(self) -> Iterator[pytest.Item]:
        from optrace.formats.load import scan_files

        self.add_marker("optrace")
        name_counts: Counter[str] = Counter()
        try:
            for case in scan_files(self._case_files(), self.config.getoption("optrace_ops")):
                name = _test_name(case)
                name_counts[name] += 1
                if name_counts[name] > 1:
                    name = f"{name}-{name_counts[name]}"
                yield CaseTest.from_parent(self, name=name, nodeid=f"{self.nodeid}::{name}", case=case)
        except OptraceError as error:
            raise self.CollectError(f"optrace: {error}") from error

    def _case_files(self) -> list[Path]:
        """Return each file once, even if the given paths overlap."""
        from optrace.formats.load import case_files, default_path

        by_real_path = {}
        for path in self.config.getoption("optrace_cases") or [default_path()]:
            for file in case_files(_absolute_path(self.config, path)):
                by_real_path[file.resolve()] = file
        return list(by_real_path.values())


def _test_name(case: Case | CaseError) -> str:
    from optrace.store.files import safe_name

    if isinstance(case, CaseError):
        return "unreadable"
    label = f"{case.path.stem}-{case.id}" if case.in_suite else case.id
    return f"{safe_name(case.op)}[{safe_name(label)}]"


class CaseTest(pytest.Item):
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
        if verdict.cause == "unreadable" or verdict.fails(self.config.getoption("optrace_strict")):
            raise OptraceError(f"{verdict.status}: {verdict.reason}\n{verdict.path}")
        if not verdict:
            pytest.skip(f"{verdict.status}: {verdict.reason}")

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        """Show optrace's own errors as plain messages, with no traceback."""
        if isinstance(excinfo.value, OptraceError):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        path = self.path if isinstance(self._case, CaseError) else self._case.path
        return path, 0, self.name
