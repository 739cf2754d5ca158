"""`pytest --optrace-cases PATH --optrace-impl M` gives a test for each case. Until it is asked for, it is inert."""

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
    from optrace.replay.workers.pool import Pool
    from optrace.store.case import Case

_POOL: pytest.StashKey[Pool] = pytest.StashKey()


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
    """Kernels run in a worker, so that a crash fails one test and not the session. It starts with the first test."""
    given = config.option
    if given.optrace_cases or given.optrace_impl or given.optrace_ref or given.optrace_golden:
        from optrace.replay.workers.pool import Pool

        try:
            config.stash[_POOL] = pool = Pool(_plan(config))
        except UsageError as error:
            raise pytest.UsageError(f"optrace: {error}") from error
        config.add_cleanup(pool.__exit__)
        config.addinivalue_line("markers", "optrace: a case that optrace replays")


def _plan(config: pytest.Config) -> Plan:
    from optrace.model.criteria import parse_criteria
    from optrace.replay.plan import LONGEST_TIMEOUT, TIMEOUT, Plan

    given, here = config.option, config.invocation_params.dir
    timeout = TIMEOUT if given.optrace_timeout is None else given.optrace_timeout
    if not 0 < timeout <= LONGEST_TIMEOUT:
        raise UsageError(f"--optrace-timeout must be above 0 and at most {LONGEST_TIMEOUT:g}, not {timeout:g}")
    return Plan(
        tuple(given.optrace_impl),
        tuple(given.optrace_ref),
        given.optrace_device,
        given.optrace_compile,
        parse_criteria(given.optrace_criteria),
        timeout,
        golden=here / Path(given.optrace_golden).expanduser() if given.optrace_golden else None,
        backend=given.optrace_backend,
    )


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """The cases join whatever else the session collects. Their ids do not depend on where they or the rootdir lie."""
    report = yield
    if isinstance(collector, pytest.Session) and _POOL in collector.config.stash:
        report.result.append(Corpus.from_parent(collector, name="optrace", nodeid="optrace"))
    return report


class Corpus(pytest.Collector):
    def collect(self) -> Iterator[pytest.Item]:
        from optrace.formats.load import scan_files

        self.add_marker("optrace")
        names = Counter[str]()
        try:
            for found in scan_files(self._files(), self.config.getoption("optrace_ops")):
                names[name := _name(found)] += 1
                name += f"-{names[name]}" * (names[name] > 1)
                yield CaseTest.from_parent(self, name=name, nodeid=f"{self.nodeid}::{name}", case=found)
        except OptraceError as error:
            raise self.CollectError(f"optrace: {error}") from error

    def _files(self) -> list[Path]:
        """Each once, though paths may overlap."""
        from optrace.formats.load import case_files, default_path

        paths = self.config.getoption("optrace_cases") or [default_path()]
        roots = (self.config.invocation_params.dir / Path(path).expanduser() for path in paths)
        return list({file.resolve(): file for root in roots for file in case_files(root)}.values())


def _name(found: Case | CaseError) -> str:
    from optrace.store.files import safe_name

    if isinstance(found, CaseError):
        return "unreadable"
    label = f"{found.path.stem}-{found.id}" if found.in_suite else found.id
    return f"{safe_name(found.op)}[{safe_name(label)}]"


class CaseTest(pytest.Item):
    def __init__(self, *, case: Case | CaseError, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._case = case

    def runtest(self) -> None:
        if isinstance(self._case, CaseError):
            raise self._case
        with chdir(self.config.invocation_params.dir):  # where modules are looked for; another test may have left it
            verdict = self.config.stash[_POOL].verdict(self._case)
        if verdict.cause == "unreadable" or verdict.fails(self.config.getoption("optrace_strict")):
            raise OptraceError(f"{verdict.status}: {verdict.reason}\n{verdict.path}")
        if not verdict:
            pytest.skip(f"{verdict.status}: {verdict.reason}")

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        return str(excinfo.value) if isinstance(excinfo.value, OptraceError) else super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path if isinstance(self._case, CaseError) else self._case.path, 0, self.name
