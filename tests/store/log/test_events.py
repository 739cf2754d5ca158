"""The structs of the event log describe exactly what mode 3 writes."""

import json
from pathlib import Path

import msgspec

from optrace.store.log.events import CalledEvent, EventTensor, RaisedEvent, ReturnedEvent, StartEvent
from support import python

PROGRAM = """
import numpy as np
import optrace

optrace.op("transpose")(lambda x: x.T)(np.ones((2, 3)))
optrace.op("divide")(lambda x: 1 / x)(0)
"""


def test_each_line_is_read_with_nothing_left_over():
    python("-c", PROGRAM, GEN_CASE=3, GEN_CASE_LOG="events.jsonl", check=False)
    lines = Path("events.jsonl").read_bytes().splitlines()
    for line, kind in zip(lines, (StartEvent, CalledEvent, ReturnedEvent, CalledEvent, RaisedEvent), strict=False):
        assert json.loads(msgspec.json.encode(msgspec.json.decode(line, type=kind))) == json.loads(line)
    (written,) = json.loads(lines[2])["tensors"]
    assert json.loads(msgspec.json.encode(msgspec.convert(written, EventTensor))) == written
