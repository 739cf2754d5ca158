"""Mode 3's lines on stderr."""

import io
import re
import sys

import numpy as np
import pytest

import optrace
from scope_support import scale


class Terminal(io.StringIO):
    def isatty(self):
        return True


@optrace.op
def outer(x):
    assert "call outer" in sys.stderr.getvalue()  # A crash here would not lose the line.
    scale(x)
    raise ValueError


def test_on_a_terminal_a_call_takes_one_line(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    with optrace.capture(3):
        optrace.step()
        scale(np.ones(3))
    (line,) = sys.stderr.getvalue().splitlines()
    assert re.fullmatch(
        r"optrace: \d\d:\d\d:\d\d\.\d{6}  rank 0  step 1  thread=\d+  call scale #\d+  \S*test_text_events.py:\d+  "
        r"x=float64\[3\] cpu @0x\w+  factor=2.0  ->  result=float64\[3\] cpu @0x\w+",
        line,
    )


def test_a_call_with_another_inside_it_ends_on_a_line_of_its_own(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    with optrace.capture(3, ops="outer;scale"), pytest.raises(ValueError):
        outer(np.ones(3))
    events = [re.search(r"thread=\d+  (\w+ \w+)", line)[1] for line in sys.stderr.getvalue().splitlines()]
    assert events == ["call outer", "call scale", "raise outer"]
