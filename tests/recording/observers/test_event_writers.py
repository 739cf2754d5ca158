"""Mode 3's lines, on stderr and in a file."""

import json
from pathlib import Path

from recording_support import run_program
from support import rows


def test_mode_3_prints_a_line_before_and_after():
    before, after = run_program(GEN_CASE=3, GEN_CASE_OP_NAME="other").stderr.splitlines()[:2]
    assert all(word in before for word in ("call other", "thread=", "scale=3", "x=float64[4] cpu @0x"))
    assert "return other" in after


def test_the_log_file_is_json_that_the_log_command_reads():
    assert run_program(GEN_CASE=3, GEN_CASE_LOG="log-{rank}.jsonl", RANK=5).stderr == ""
    assert json.loads(Path("log-5.jsonl").read_text().splitlines()[-1])["calls"] == 6
    assert [row["op"] for row in rows("log", "log-5.jsonl")] == ["outer", "other"] * 3
