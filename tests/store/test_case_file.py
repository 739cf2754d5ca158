"""A case file is a stranger's data: a bad one gets a message, and an old one still opens."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import optrace
from store_support import refusal
from support import ROOT, cli, hand_written, record, rows, statuses, write

X = [{"tensor": "x"}]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"format": 3, "novelty": 1}, "newer"),
        ({"format": 3}, "newer"),
        ({"agrs": []}, "agrs"),
        ({"args": X}, "no tensor called 'x'"),
        ({"args": [{"a": 1}]}, "is no argument"),
        ({"args": [{"slice": [1, 2, 3, 4]}]}, "slice"),
        ({"args": X, "tensors": {"x": {"shape": [10**15]}}}, "2^40 elements"),
        ({"args": X, "tensors": {"x": {"shape": [10**5] * 3, "strides": [0] * 3}}}, "2^40 elements"),
        ({"args": X, "tensors": {"x": {"shape": [2], "strides": [10**15]}}}, "4 TiB"),
        ({"args": X, "tensors": {"x": {"shape": [1] * 65}}}, "limit of 64"),
        ({"args": X, "tensors": {"x": {"shape": [2], "values": [1, 2, 3]}}}, "needs numbers"),
        ({"args": X, "tensors": {"x": {"shape": [2], "values": {"hex": "00"}}}}, "needs 8 bytes"),
        ({"args": X, "tensors": {"x": {"shape": [1], "values": {"file": "../outside.bin"}}}}, "outside"),
        ({"args": X, "tensors": {"x": {"shape": [1], "values": {"file": "link.bin"}}}}, "outside"),
        ({"args": X, "tensors": {"x": {"shape": [1], "values": {"file": "pipe"}}}}, "missing"),
    ],
)
def test_nonsense_is_refused_with_its_cause(fields, cause):
    path = hand_written("folder/case.json", **fields)
    write("outside.bin", "1234")
    Path("folder/link.bin").symlink_to("../outside.bin")
    os.mkfifo("folder/pipe")
    assert cause in refusal(path)


def test_truncation_and_deep_nesting():
    text = record(np.negative, np.ones(3)).path.read_text()
    assert "truncated" in refusal(write("cut.json", text[: len(text) // 2]))
    for depth in (200, 100_000):
        assert "limit of 100" in refusal(
            write("deep.json", '{"format":1,"op":"f","args":' + "[" * depth + "]" * depth + "}")
        )


def test_one_unreadable_file_does_not_stop_the_others():
    with optrace.capture(2):
        optrace.op(np.negative)(np.ones(3))
    write("gen_case/negative/bad.json", "{")
    assert statuses("--impl", "numpy", status=2) == ["pass", "skipped"]
    assert "bad.json" in cli("ls", status=2).stderr


def test_the_stored_corpus_of_format_1_still_opens_whole():
    corpus = ROOT / "tests/corpus/format-1"
    listed = rows("ls", corpus)
    assert len(listed) == len(list(corpus.rglob("*.json")))
    assert {json.loads(Path(row["path"]).read_text())["format"] for row in listed} == {1}
    verdicts = {row["op"]: row["status"] for row in rows("replay", corpus, "--impl", corpus / "ops.py")}
    assert verdicts.pop("without_values") == verdicts.pop("dies") == "ran"
    assert verdicts.pop("raises") == "skipped"
    assert set(verdicts.values()) == {"pass"}
    assert len(rows("log", corpus)) == sum(row["calls"] for row in listed)
