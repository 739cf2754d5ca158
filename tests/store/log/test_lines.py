"""A long log is read whole. Calls come in the order in which they began, however long one of them lasts."""

from pathlib import Path

import numpy as np
import pytest

import optrace
from optrace.store.log.lines import pair_lines
from support import cli

INNER_CALLS = 25_000


@pytest.mark.parametrize("outer_end", ["outer ends", None])
def test_a_long_call_keeps_its_place_and_its_end(outer_end):
    lines = [("outer", True, "outer begins")]
    for number in range(INNER_CALLS):
        lines += [(number, True, f"{number} begins"), (number, False, f"{number} ends")]
    if outer_end:
        lines.append(("outer", False, outer_end))
    outer, *inner = pair_lines(lambda: iter(lines))
    assert outer == ("outer begins", outer_end)
    assert inner == [(f"{number} begins", f"{number} ends") for number in range(INNER_CALLS)]


def test_a_bad_line_far_into_a_log_costs_only_its_own_call():
    scale = optrace.op("scale")(lambda x, options: x * 2)
    with optrace.capture(1):
        for _ in range(1000):
            scale(np.ones(2), {"pattern": "{0}"})
    (log,) = Path("gen_case").glob("calls-*.jsonl")
    lines = log.read_bytes().splitlines(keepends=True)
    lines[1501] = b"!" + lines[1501][1:]
    log.write_bytes(b"".join(lines))
    done = cli("log", status=2)
    assert ["{0}" in line for line in done.stdout.splitlines()] == [True] * 999
    assert "1502" in done.stderr.replace(",", "")
