"""A call that is dropped is counted in the folder or the log file, and not only in the summary."""

import pytest

from support import cli, python, write


@pytest.mark.parametrize(("mode", "log"), [(1, ""), (2, ""), (3, "log.jsonl")])
def test_calls_that_were_dropped_while_nothing_could_be_opened_are_counted_later(mode, log):
    program = """
        import os, resource, optrace
        f = optrace.op("f")(lambda x: x)
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        f(1), f(2), f(3)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        f(4)
        os._exit(0)
    """
    python(write("program.py", program), GEN_CASE=mode, GEN_CASE_LOG=log)
    assert "3 calls are missing" in cli("log", log or ".").stderr
