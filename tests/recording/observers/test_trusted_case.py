"""A hook's cases are not looked for on each call, and yet the folder is whole when the capture ends."""

import os
import shutil
import time
from pathlib import Path

import pytest

import optrace
from support import cli, python, rows, write

torch = pytest.importorskip("torch")

X = torch.ones(4)
ADD_FOLDER = Path("gen_case/aten.add.Tensor")

DAMAGES = {
    "the op's folder deleted": lambda path: shutil.rmtree(path.parent),
    "deleted": Path.unlink,
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:100]),
}


def hooked():
    return optrace.capture(1, hooks=["torch"])


def add_and_multiply(count):
    for _ in range(count):
        (X + 1) * 2


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_case_that_is_lost_and_used_again_is_whole_after_the_block(damage):
    with hooked():
        add_and_multiply(5)
        (path,) = ADD_FOLDER.iterdir()
        text = path.read_bytes()
        DAMAGES[damage](path)
        add_and_multiply(1)
    assert [file.read_bytes() for file in ADD_FOLDER.iterdir()] == [text]
    assert [row["calls"] for row in rows("ls")] == [6, 6]


def test_a_lost_case_is_written_by_its_first_call_after_a_tenth_of_a_second():
    with hooked():
        add_and_multiply(5)
        shutil.rmtree(ADD_FOLDER)
        time.sleep(0.1)
        add_and_multiply(1)
        assert len(os.listdir(ADD_FOLDER)) == 1


def test_a_deleted_folder_is_begun_again_by_the_next_call():
    with hooked():
        add_and_multiply(300)
        shutil.rmtree("gen_case")
        X + 1
        assert len(os.listdir(ADD_FOLDER)) == 1
    assert [(row["op"], row["calls"]) for row in rows("ls")] == [("aten.add.Tensor", 1)]


def test_a_folder_that_is_deleted_after_the_last_call_stays_deleted():
    with hooked():
        add_and_multiply(5)
        shutil.rmtree("gen_case")
    assert not Path("gen_case").exists()


def test_a_capture_of_the_whole_process_writes_its_lost_cases_at_exit():
    program = f"""
        import shutil, torch
        x = torch.ones(4)
        for call in range(6):
            if call == 5:
                shutil.rmtree("{ADD_FOLDER}")
            x + 1
    """
    python("-m", "optrace", "run", "--mode", "1", "--hook", "torch", write("program.py", program))
    assert [row["calls"] for row in rows("ls", ADD_FOLDER)] == [6]


def test_a_deleted_folder_of_many_cases_is_begun_again_by_the_next_call():
    with hooked():
        for size in range(1, 300):
            X.new_ones(size)
        add_and_multiply(300)
        shutil.rmtree("gen_case")
        X + 1
    assert [(row["op"], row["calls"]) for row in rows("ls")] == [("aten.add.Tensor", 1)]


CRASHING_PROGRAM = """
    import os, shutil, torch

    @torch.library.custom_op("mine::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        if is_last_call:
            os.kill(os.getpid(), 9)
        return x + x

    x = torch.ones(4)
    for is_last_call in (False, False, False, True):
        if is_last_call:
            shutil.rmtree("gen_case/mine.double.default")
        double(x)
"""


def test_a_custom_op_that_crashes_just_after_its_case_was_deleted_has_a_case():
    program = write("program.py", CRASHING_PROGRAM)
    python("-m", "optrace", "run", "--mode", "1", "--hook", "torch", program, check=False)
    fatal = rows("log")[-1]
    assert (fatal["op"], fatal["status"]) == ("mine.double.default", "unfinished")
    assert [case.status for case in optrace.load(fatal["path"])] == ["unfinished"]


def test_a_fatal_call_whose_case_is_gone_is_still_named():
    with hooked():
        add_and_multiply(5)
        shutil.rmtree(ADD_FOLDER)
        X + 1
        shutil.copytree("gen_case", "crashed/gen_case")
    (log,) = Path("crashed/gen_case").glob("calls-*")
    *lines, _end_of_last_call = log.read_text().splitlines(keepends=True)
    log.write_text("".join(lines))
    shutil.rmtree("crashed" / ADD_FOLDER, ignore_errors=True)  # A slow machine has had the time to write it again.
    fatal = rows("log", "crashed")[-1]
    assert (fatal["op"], fatal["status"], fatal["tensors_unknown"]) == ("aten.add.Tensor", "unfinished", True)
    assert "its case is missing" in cli("ls", "crashed").stdout
