"""Finding the tests that start a process, which conftest.py marks as `slow`. Most of the suite's time goes to those.

A test starts a process if it uses one of `_STARTS_A_PROCESS`: itself, in a fixture, or through helpers in this folder.
Mark any other test that takes over half a second with `@pytest.mark.slow`.
"""

import inspect
from functools import cache
from pathlib import Path
from types import CodeType

# The names of modules, functions, classes and fixtures. `optrace.stress` forks for the tries that may crash.
_STARTS_A_PROCESS = {"subprocess", "multiprocessing", "fork", "stress", "Pool", "Replayer", "WorkerRunner", "browser"}
_TESTS_FOLDER = Path(__file__).parent


def starts_a_process(test):
    fixtures = [getattr(test.module, name, None) for name in test.fixturenames]
    names = set(test.fixturenames)
    unread = [test.function, *fixtures]
    already_read = set()
    while unread:
        function = _function_of_the_tests(unread.pop())
        if function and function not in already_read:
            already_read.add(function)
            names_in_function = _names_used_by(function.__code__)
            names |= names_in_function
            unread += [function.__globals__.get(name) for name in names_in_function]
    return not names.isdisjoint(_STARTS_A_PROCESS)


def _function_of_the_tests(value):
    """Return the plain function behind a test, a fixture or a helper. Return None for anything else."""
    function = inspect.unwrap(value) if callable(value) and not inspect.isclass(value) else None
    is_in_tests = inspect.isfunction(function) and function.__code__.co_filename.startswith(str(_TESTS_FOLDER))
    return function if is_in_tests else None


@cache
def _names_used_by(code):
    """Return the global names and the attributes that the code uses, with those of the functions inside it."""
    inner_codes = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return frozenset(code.co_names).union(*map(_names_used_by, inner_codes))
