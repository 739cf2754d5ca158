"""`pytest --optrace-cases PATH --optrace-impl M` gives a test for each case. Without the option, it is inert."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from optrace.model.errors import CaseError, OptraceError

if TYPE_CHECKING:
    from optrace.replay.pool import Pool
    from optrace.store.case import Case

_POOL: pytest.StashKey[Pool] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("optrace").addoption
    add("--optrace-cases", action="append", default=[], metavar="PATH", help="replay these cases, a test each")
    add("--optrace-impl", action="append", default=[], metavar="M", help="a module or .py file with kernels")
    add("--optrace-ref", action="append", default=[], metavar="M", help="a module or .py file with references")
    add("--optrace-ops", metavar="MASK", help="only these ops")
    add("--optrace-device", metavar="D", help="run on this device, not the recorded one")
    add("--optrace-criteria", metavar="C", help="as in diff1=3e-3,diff2=3e-3")
    add("--optrace-timeout", type=float, metavar="SECONDS", help="how long one call may take")
    add("--optrace-strict", action="store_true", help="fail cases that were skipped or not compared")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Any:
    """The cases join whatever else the session collects."""
    report = yield
    if isinstance(collector, pytest.Session):
        for path in collector.config.getoption("optrace_cases"):
            report.result.append(Corpus.from_parent(collector, name=path, nodeid="optrace"))
    return report


class Corpus(pytest.Collector):
    def collect(self) -> Iterator[pytest.Item]:
        from optrace.formats.load import case_files, scan

        names = Counter[str]()
        try:
            for found in scan(case_files(Path(self.name)), self.config.getoption("optrace_ops")):
                name = "unreadable" if isinstance(found, CaseError) else found.id
                names[name] += 1
                yield CaseTest.from_parent(self, name=name + f"-{names[name]}" * (names[name] > 1), case=found)
        except OptraceError as error:
            raise self.CollectError(str(error)) from error


class CaseTest(pytest.Item):
    def __init__(self, *, case: Case | CaseError, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._case = case
        if not isinstance(case, CaseError):
            self.extra_keyword_matches.add(case.op)

    def runtest(self) -> None:
        if isinstance(self._case, CaseError):
            raise self._case
        verdict = _pool(self.config).verdict(self._case)
        if verdict.cause == "unreadable" or verdict.fails(self.config.getoption("optrace_strict")):
            pytest.fail(f"{verdict.status} {verdict.path}: {verdict.reason}", pytrace=False)
        if not verdict:
            pytest.skip(f"{verdict.status}: {verdict.reason}")

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        return str(excinfo.value) if isinstance(excinfo.value, OptraceError) else super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


def _pool(config: pytest.Config) -> Pool:
    """Kernels run in a worker, so that a crash fails one test and not the session."""
    if _POOL not in config.stash:
        from optrace.model.criteria import parse_criteria
        from optrace.replay.plan import TIMEOUT, Plan
        from optrace.replay.pool import Pool

        given = config.option
        criteria, timeout = parse_criteria(given.optrace_criteria), given.optrace_timeout or TIMEOUT
        plan = Plan(
            tuple(given.optrace_impl),
            tuple(given.optrace_ref),
            given.optrace_device,
            criteria=criteria,
            timeout=timeout,
        )
        config.stash[_POOL] = Pool(plan)
        config.add_cleanup(config.stash[_POOL].__exit__)
    return config.stash[_POOL]
