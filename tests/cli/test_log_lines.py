"""What a call's line and its JSON row show."""

import re
import time

import numpy as np
import pytest

import optrace
from scope_support import scale
from support import cli, rows


@pytest.mark.parametrize(("mode", "log"), [(1, ""), (3, "log.jsonl")])
def test_a_line_has_the_time_rank_step_site_and_arguments(monkeypatch, mode, log):
    monkeypatch.setenv("GEN_CASE_LOG", log)
    monkeypatch.setenv("RANK", "5")
    x = np.ones(3)
    with optrace.capture(mode, stats=True):
        optrace.step()
        result = scale(x, 0.25)
    (row,) = rows("log", log or ".")
    assert (row["step"], row["arguments"], row["stats"]["result"]["max"]) == (1, {"factor": 0.25}, 0.25)
    (line,) = cli("log", log or ".").stdout.splitlines()
    clock = time.strftime("%H:%M:%S", time.localtime(row["time"]))
    assert re.match(rf"{clock}\.\d{{6}}  rank 5  step 1  #\d+  scale  ", line)
    assert f"x=float64[3]@{x.ctypes.data:#x}  factor=0.25  ->  result=float64[3]@{result.ctypes.data:#x}" in line
    assert "max 0.25" in line
    assert "test_log_lines.py:" in line
