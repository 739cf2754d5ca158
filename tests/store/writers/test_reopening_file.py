"""optrace never writes to, or closes, a descriptor that has become the program's."""

from pathlib import Path

import pytest

from disk_support import listed_and_missing, mode_variables, run_with_ops

PROGRAM = """
    files = []

    def take_descriptors():
        os.closerange(3, 64)
        files.extend(open(f"mine-{number}", "wb", buffering=0) for number in range(20))

    with optrace.capture(int(os.environ["GEN_CASE"])):
        for number in range(int(sys.argv[1])):
            step(np.ones(1000))
        exec(sys.argv[2])
        step(np.ones(2000))
    for file in files:
        file.write(b"mine")
"""

BETWEEN_CALLS = "optrace.op('before')(abs)(1); take_descriptors()"
INSIDE_A_CALL = "optrace.op('daemonise')(take_descriptors)()"


@pytest.mark.parametrize("calls", [1, 600], ids=["short", "past the limit"])
@pytest.mark.parametrize("moment", [BETWEEN_CALLS, INSIDE_A_CALL], ids=["between calls", "inside a call"])
@pytest.mark.parametrize("mode", [2, 3])
def test_a_program_may_close_all_descriptors_and_use_their_numbers(mode, moment, calls):
    variables, path = mode_variables(mode)
    run_with_ops(PROGRAM, calls, moment, GEN_CASE_MAX_BYTES="160K", **variables)
    assert {file.read_bytes() for file in Path().glob("mine-*")} == {b"mine"}
    lines, missing = listed_and_missing(path)
    assert len(lines) + missing == calls + 2
    assert not any("UNFINISHED" in line for line in lines)


@pytest.mark.parametrize("mode", [1, 3])
def test_the_end_of_a_block_closes_none_of_the_programs_files(mode):
    program = f"""
        with optrace.capture({mode}):
            step(1)
            os.closerange(3, 64)
            files = [open(f"mine-{{number}}", "wb", buffering=0) for number in range(20)]
        with optrace.capture({mode}):
            step(1)
        print(sum(file.write(b"x") for file in files))
    """
    assert run_with_ops(program, GEN_CASE_LOG="events.jsonl").stdout == "20\n"
    assert {file.read_bytes() for file in Path().glob("mine-*")} == {b"x"}
