"""The names of the plugin's tests.

A test's *name* is `op[label]`, and its *id* is `optrace::` followed by that name. The label says which case is judged.
For a stress test, it names a *family*: one way to derive harder calls from the cases, such as other sizes.
"""

import re

import pytest

COLLECTOR_NAME = "optrace"

# When pytest runs outside its root folder, it prints a path before the id.
_TEST_ID = re.compile(rf"(?:[^:]*/)?{COLLECTOR_NAME}::(?P<name>.+)")
_STRESS_LABEL = "[stress-"


def id_of_test(name: str) -> str:
    return f"{COLLECTOR_NAME}::{name}"


def stress_test_name(op: str, family: str) -> str:
    return f"{op}{_STRESS_LABEL}{family}]"


def is_stress_test_name(name: str) -> bool:
    return _STRESS_LABEL in name


def names_that_choose(test: pytest.Item) -> tuple[str, str]:
    """Return the names by which a user can choose the test: its own, and that of its op."""
    return test.name, test.name.partition("[")[0]


def take_test_names(config: pytest.Config) -> set[str]:
    """Remove the ids of this plugin's tests from pytest's arguments, which must be paths, and return their names."""
    names = {match["name"] for match in map(_TEST_ID.fullmatch, config.args) if match}
    config.args = [argument for argument in config.args if not _TEST_ID.fullmatch(argument)]
    return names
