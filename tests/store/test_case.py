"""A `Case` describes its call, and makes nothing run that the user did not offer."""

from pathlib import Path

import numpy as np
import pytest

import optrace
from support import hand_written, record, statuses, write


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


def test_a_call_is_formatted_as_python_would_write_it():
    def scale(x, factor, how="near"):
        return x * factor

    assert record(scale, np.ones(2), 2, how="far").format_call() == "scale(x, 2, how='far')"
