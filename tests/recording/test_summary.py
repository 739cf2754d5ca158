"""The summary at exit."""

from recording_support import run_program


def test_the_summary_names_misses_and_the_next_command():
    summary = run_program(GEN_CASE=1, GEN_CASE_OP_NAME="other;outr").stderr
    assert "recorded 3 calls as 1 case" in summary
    assert "'outr' matched no op (did you mean outer" in summary
    assert "next: optrace ls" in summary
