"""Reading the `GEN_CASE*` variables."""

import pytest

from recording_support import recorded, run_program


@pytest.mark.parametrize(
    ("name", "value", "valid"),
    [
        ("GEN_CASE", "on", "2 (cases with values)"),
        ("GEN_CASE_MAX_BYTES", "lots", "500MB"),
        ("GEN_CASE_LIMIT", "-1", "such as 3"),
    ],
)
def test_a_bad_variable_leaves_capture_off_with_one_message(name, value, valid):
    (message,) = run_program(**{"GEN_CASE": 2, name: value}).stderr.splitlines()
    assert name in message
    assert valid in message
    assert recorded() == {}
