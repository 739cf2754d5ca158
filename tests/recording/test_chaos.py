"""Signals, forks, threads and disk errors at random moments change no result, and lose no call without a count.

CHAOS_SEEDS sets the number of seeds for each mode.
"""

import json
import os
import re
from pathlib import Path

import pytest

import optrace
from support import cli, python

PROGRAM = Path(__file__).with_name("chaos_program.py")


@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAOS_SEEDS", 2))))
@pytest.mark.parametrize("mode", [1, 2, 3])
def test_a_program_in_chaos(mode, seed):
    bare = json.loads(python(PROGRAM, seed).stdout)
    log = "log.jsonl" if mode == 3 else ""
    recorded = json.loads(python(PROGRAM, seed, GEN_CASE=mode, GEN_CASE_LOG=log).stdout)
    assert recorded["outcomes"] == bare["outcomes"]
    assert recorded["lost_timeouts"] == bare["lost_timeouts"] == 0

    listing = cli("log", log or ".", "--json")
    calls = json.loads(listing.stdout)
    whole = sum(call["status"] in ("ok", "raised") and bool(log or call["id"]) for call in calls)
    missing = sum(int(count) for count in re.findall(r"(\d+) calls? (?:is|are) missing", listing.stderr))
    missing += sum(int(count) for count in re.findall(r"more gaps?, of at least (\d+)", listing.stderr))
    # A timeout may come before its call begins. An odd seed has no timeouts, so its count is exact.
    assert 0 <= whole + missing - recorded["finished_calls"] <= recorded["timeouts"], listing.stderr
    if mode != 3:
        assert not [call for call in calls if call["status"] == "unfinished"]
        assert all(case.status != "unfinished" for case in optrace.load())
