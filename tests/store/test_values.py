"""A value file that is missing or altered is named."""

from pathlib import Path

import numpy as np
import pytest

from store_support import refusal
from support import cli, record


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
