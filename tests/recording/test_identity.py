"""What the call log says about the process."""

from pathlib import Path

from recording_support import run_program


def test_the_command_line_stays_out_of_the_log():
    run_program("hunter2", "--header", "X: hunter2", GEN_CASE=1)
    assert "hunter2" not in next(Path("gen_case").glob("calls-*")).read_text()
