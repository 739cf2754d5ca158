"""Which calls a mode and a mask select."""

from pathlib import Path

import pytest

from recording_support import recorded, run_program
from support import cli


@pytest.mark.parametrize(
    ("mode", "mask", "expected"),
    [
        (0, "+outer", {}),
        (1, "", {"outer": False, "other": False}),
        (2, "all", {"outer": True, "other": True}),
        (3, "all", {}),
        (1, "other", {"other": False}),
        (2, " other ;; ", {"other": True}),
        (1, "+other", {"outer": False, "other": True}),
        (3, "+other", {"other": True}),
        (2, "-other", {"outer": True}),
        (1, "o?her;-nothing", {"outer": False, "other": False}),
        (1, "-o*;other", {"other": False}),
        (1, "+ot*;-o*", {"other": True}),
        (2, "inner", {"inner": True}),
        (2, "inn*", {}),
        (2, "-outer", {"other": True}),
    ],
)
def test_mode_and_mask(mode, mask, expected):
    assert run_program(GEN_CASE=mode, GEN_CASE_OP_NAME=mask).stdout.split() == ["18.0", "30.0", "42.0"]
    assert recorded() == expected


def test_commands_record_nothing_in_a_shell_that_has_capture_on():
    run_program(GEN_CASE=2)
    before = sorted(Path("gen_case").rglob("*"))
    assert "recorded" not in cli("replay", Path("gen_case").absolute(), "--impl", "program.py", GEN_CASE=2).stderr
    assert sorted(Path("gen_case").rglob("*")) == before
