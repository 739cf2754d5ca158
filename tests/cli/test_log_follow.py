"""`optrace log --follow`."""

import json
import os
import re
import subprocess
import sys

import pytest

from support import cli, write

PROGRAM = """
    import numpy as np, optrace

    @optrace.op
    def double(x): return x * 2

    @optrace.op
    def wait(x): return input()

    double(np.ones(1))
    optrace.step()
    wait(np.ones(2))
    for _ in range(3000):
        double(np.ones(3))
    wait(np.ones(4))
"""


def start(*args, **variables):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *args], env=os.environ | variables, text=True, **pipes)


@pytest.mark.parametrize(("mode", "log"), [("1", ""), ("3", "log.jsonl")])
def test_calls_show_as_they_are_made_until_the_run_is_killed(mode, log):
    with start("-m", "optrace", "log", "--follow", log or "gen_case") as follower:
        assert "waiting" in follower.stderr.readline()
        with start(write("program.py", PROGRAM), GEN_CASE=mode, GEN_CASE_LOG=log) as program:
            assert "step 0  #1  double  x=float64[1]" in follower.stdout.readline()
            assert "RUNNING" in follower.stdout.readline()
            program.stdin.write("\n")
            program.stdin.flush()
            lines = [follower.stdout.readline() for _ in range(3002)]
            program.kill()
        assert [int(line.partition("#")[2].split()[0]) for line in lines] == list(range(2, 3004))
        assert re.search(r"#3003  wait  x=float64\[4\]\S+  UNFINISHED", follower.stdout.read())
    assert follower.returncode == 0


def test_a_log_that_is_past_the_disk_limit_is_followed_to_its_end_with_no_call_twice():
    with (
        start("-m", "optrace", "log", "--follow", "--json") as follower,
        start(write("program.py", PROGRAM), GEN_CASE="1", GEN_CASE_MAX_BYTES="256K") as program,
    ):
        output = follower.stdout.read(10)
        program.communicate("\n\n")
        output += follower.stdout.read()
        assert "calls are missing" in follower.stderr.read()
    numbers = [row["call"] for row in json.loads(output)]
    assert numbers == sorted(set(numbers))
    assert numbers[-1] == 3003
    assert cli("log", "--follow", "--tail", 2).stdout == cli("log", "--tail", 2).stdout
