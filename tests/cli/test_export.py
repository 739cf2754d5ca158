"""`optrace export` copies the chosen cases."""

from pathlib import Path

import numpy as np
import pytest

import optrace
from store_support import LFS_POINTER
from support import cli, python, record, rows, statuses, write


def test_export_copies_chosen_cases_with_just_their_data():
    with optrace.capture(2):
        for i in range(3):
            optrace.op(np.negative)(np.full(1000, i + 1.0))
            optrace.op(np.sqrt)(np.full(2000, i + 1.0))
    cli("export", "--ops", "negative", "--per-signature", "2", "-o", "kept")
    assert [path.stat().st_nlink for path in Path("kept").rglob("*.bin")] == [1] * 4
    assert statuses("kept", "--impl", "numpy") == ["pass"] * 2
    assert {row["id"] for row in rows("ls", "kept")} < {row["id"] for row in rows("ls")}


def test_an_unreadable_file_is_a_row():
    case = record(np.negative, np.ones(3))
    bad_file = write(case.path.parent / "bad.json", "{")
    exported, unreadable = rows("export", case.path.parent, "-o", "out", status=2)
    assert exported["op"] == "negative" and "status" not in exported
    assert (unreadable["status"], unreadable["path"]) == ("unreadable", str(bad_file))
    assert "truncated" in unreadable["reason"]


def test_calls_that_the_run_lost_are_named():
    with optrace.capture(2):
        for size in range(1, 4):
            optrace.op(np.negative)(np.ones(size))
    (log,) = Path("gen_case").rglob("*.jsonl")
    lines = log.read_text().splitlines(keepends=True)
    log.write_text("".join([*lines[:2], "garbage\n", *lines[2:]]))
    assert "gap: " in python("-m", "optrace", "export", "-o", "out", check=False).stderr


def test_cases_without_values_are_counted():
    for mode, size in ((1, 3), (1, 4), (2, 5)):
        with optrace.capture(mode):
            optrace.op(np.negative)(np.ones(size))
    assert "2 cases had no values to export" in cli("export", "-o", "out").stderr


@pytest.mark.parametrize("damage", [lambda data: data[:200], lambda data: LFS_POINTER.encode()], ids=["cut", "pointer"])
def test_exporting_a_prototxt_again_repairs_it(damage):
    case = record(optrace.op("negative")(lambda x: -x), np.arange(1000.0))
    cli("export", case.path, "--to", "prototxt", "-o", "out")
    for file in Path("out").rglob("*.*"):
        file.write_bytes(damage(file.read_bytes()))
    cli("export", case.path, "--to", "prototxt", "-o", "out")
    assert statuses("out", "--impl", "numpy") == ["pass"]
