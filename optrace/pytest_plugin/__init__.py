"""The pytest plugin: `pytest --optrace-cases=PATH --optrace-impl=M` makes a test of each case.

A case is one recorded call. With `--optrace-stress`, the plugin also tries the kernels on harder calls that it derives
from the cases. It then makes a test for each op and each *family*, which is one way to derive calls, such as other
sizes. The tests' ids start with `optrace::`, and may be given to pytest as arguments.

pytest loads this module in every session, so the rest of optrace is imported only once one of the options is given.
"""

import pytest

from optrace.model.errors import UsageError
from optrace.pytest_plugin.names import is_stress_test_name, take_test_names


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
    """Turn the plugin on if the user has named cases, modules or tests of optrace, or has asked for stress."""
    options = config.option
    names_cases_or_modules = (
        options.optrace_cases or options.optrace_impl or options.optrace_ref or options.optrace_golden
    )
    chosen_test_names = take_test_names(config)
    asks_for_stress = options.optrace_stress or any(map(is_stress_test_name, chosen_test_names))
    if not (names_cases_or_modules or chosen_test_names or asks_for_stress):
        return
    from optrace.pytest_plugin.collection import CaseTestPlugin
    from optrace.pytest_plugin.summary import SessionSummary

    try:
        config.pluginmanager.register(CaseTestPlugin(config, chosen_test_names, asks_for_stress))
    except UsageError as error:
        raise pytest.UsageError(f"optrace: {error}") from error
    config.pluginmanager.register(SessionSummary())
    config.addinivalue_line("markers", "optrace: a case that optrace replays")
