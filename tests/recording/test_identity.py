"""What the call log says about the process."""

from pathlib import Path

from recording_support import run_program


def test_secrets_on_the_command_line_stay_out_of_the_log():
    run_program("--hf-token", "hunter2", "--api_key=hunter2", "https://me:hunter2@localhost/x", GEN_CASE=1)
    assert "hunter2" not in next(Path("gen_case").glob("calls-*")).read_text()
