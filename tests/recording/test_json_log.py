"""The log file's events about the process."""

import json
from pathlib import Path

from support import python, write


def test_events_are_compact_json_whatever_the_program_does_to_structlog():
    program = """
        import optrace, structlog

        def drop(*_):
            raise structlog.DropEvent

        structlog.configure(processors=[drop], wrapper_class=structlog.make_filtering_bound_logger(50))
        structlog.contextvars.bind_contextvars(user="someone")
        optrace.op("bad", args=lambda: 1 / 0)(lambda: None)()
        assert structlog.get_config()["processors"] == [drop]
    """
    python(write("program.py", program), GEN_CASE=3, GEN_CASE_LOG="log.jsonl")
    lines = Path("log.jsonl").read_text().splitlines()
    assert [line.partition(",")[0] for line in lines] == [
        '{"event":"start"',
        '{"event":"warning"',
        '{"event":"summary"',
    ]
    assert [list(json.loads(line)) for line in lines] == [
        ["event", "pid", "run", "rank", "time", "missing"],
        ["event", "pid", "message"],
        ["event", "pid", "message", "calls", "cases", "dropped"],
    ]
