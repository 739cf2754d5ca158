"""`optrace export` copies the chosen cases."""

from pathlib import Path

import numpy as np

import optrace
from support import cli, rows, statuses


def test_export_copies_chosen_cases_with_just_their_data():
    with optrace.capture(2):
        for i in range(3):
            optrace.op(np.negative)(np.full(1000, i + 1.0))
            optrace.op(np.sqrt)(np.full(2000, i + 1.0))
    cli("export", "--ops", "negative", "--per-signature", "2", "-o", "kept")
    assert [path.stat().st_nlink for path in Path("kept").rglob("*.bin")] == [1] * 4
    assert statuses("kept", "--impl", "numpy") == ["pass"] * 2
    assert {row["id"] for row in rows("ls", "kept")} < {row["id"] for row in rows("ls")}
