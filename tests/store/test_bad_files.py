"""A case file is a stranger's data: a bad one gets a message, and none runs anything."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import optrace
from support import ROOT, cli, hand_written, record, rows, statuses, write

X = [{"tensor": "x"}]


def refusal(path):
    with pytest.raises(optrace.CaseError) as caught:
        optrace.check(optrace.load(path)[0], lambda x: x)
    assert Path(path).name in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"format": 2, "novelty": 1}, "newer"),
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


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "missing"),
        (lambda path: path.write_bytes(b"\1" * 8000), "altered"),
        (lambda path: path.write_bytes(b"\1"), "has 1 bytes"),
    ],
)
def test_damaged_value_files(damage, cause):
    case = record(lambda x: None, np.ones(1000))
    damage(next(case.path.parent.glob("data/*")))
    assert cause in refusal(case.path)
    assert cause in cli("show", case.path, status=2).stderr


def test_one_unreadable_file_does_not_stop_the_others():
    with optrace.capture(2):
        optrace.op(np.negative)(np.ones(3))
    write("gen_case/negative/bad.json", "{")
    assert statuses("--impl", "numpy", status=2) == ["pass"]
    assert "bad.json" in cli("ls", status=2).stderr


@pytest.mark.parametrize(
    "op", ["os:system", "os.system", "system", "run", "Path.touch", "aten.save.default", "aten.from_file.default"]
)
def test_a_case_runs_only_what_the_module_defines(op):
    write("impl.py", "import os\nfrom os import system\nfrom subprocess import run\nfrom pathlib import Path\n")
    hand_written(op=op, source="os:system", args=["touch owned"])
    assert statuses("case.json", "--impl", "impl.py", status=2) == statuses("case.json", status=2) == ["skipped"]
    assert not Path("owned").exists()


@pytest.mark.parametrize(
    "node",
    [
        {"name": "os:system"},
        {"name": "antigravity:geohash"},
        {"object": "subprocess:Popen", "fields": {}},
        {"object": "tempfile:_TemporaryFileCloser", "fields": {"name": "case.json", "delete": True}},
        {"enum": "os:system", "member": "touch owned"},
        {"type": "os.system", "value": "touch owned"},
    ],
)
def test_a_case_builds_no_foreign_object(node):
    calls = []
    (case,) = optrace.load(hand_written(args=[node]))
    assert optrace.check(case, calls.append).status == "skipped"
    assert not calls


def test_an_op_name_stays_inside_the_folder():
    with optrace.capture(2, dir="in"):
        optrace.op("../../up\n")(abs)(1)
    (case,) = optrace.load("in")
    assert case.op == "../../up\n"
    assert case.path.parent.parent == Path("in/gen_case")


def test_export_copies_chosen_cases_with_just_their_data():
    with optrace.capture(2):
        for i in range(3):
            optrace.op(np.negative)(np.full(1000, i + 1.0))
            optrace.op(np.sqrt)(np.full(2000, i + 1.0))
    cli("export", "--ops", "negative", "--per-signature", "2", "-o", "kept")
    assert [path.stat().st_nlink for path in Path("kept").rglob("*.bin")] == [1] * 4
    assert statuses("kept", "--impl", "numpy") == ["pass"] * 2
    assert {row["id"] for row in rows("ls", "kept")} < {row["id"] for row in rows("ls")}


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
