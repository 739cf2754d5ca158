"""Whatever may stand for a case in a folder is read once, or is reported."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import optrace
from support import cli, rows, write

KERNELS = "def first(x): return -x\ndef second(x): return x  # wrong\n"


@pytest.fixture(autouse=True)
def two_ops(own_folder):
    with optrace.capture(2):
        for name in ("first", "second"):
            optrace.op(name)(np.negative)(np.arange(1000.0))
    write("kernels.py", KERNELS)


def loaded_folders(path="gen_case"):
    return [case.path.parent.name for case in optrace.load(path)]


def test_a_linked_op_folder_is_replayed():
    shutil.move("gen_case/second", "elsewhere")
    Path("gen_case/second").symlink_to("../elsewhere")
    verdicts = rows("replay", "--impl", "kernels.py", status=1)
    assert {row["op"]: row["status"] for row in verdicts} == {"first": "pass", "second": "fail"}


@pytest.mark.parametrize(("name", "target"), [("aten.add.default", "../gone"), ("a.json", "gone"), ("loop", "loop")])
def test_a_dangling_link_is_reported_and_stops_no_other_case(name, target):
    Path("gen_case", name).symlink_to(target)
    done = cli("replay", "--ops", "first", "--impl", "kernels.py", status=2)
    assert f"gen_case/{name}: a link to {target}" in done.stderr and "1 pass" in done.stdout


def test_a_case_with_several_paths_is_found_once_under_its_real_one():
    Path("gen_case/a_link").symlink_to("second")
    Path("gen_case/a.json").symlink_to(next(Path("gen_case/first").glob("*.json")).resolve())
    assert loaded_folders() == ["first", "second"]


def test_cycles_of_links_end():
    shutil.move("gen_case/first", "elsewhere")
    write("unrelated.json", "{}")
    Path("gen_case/first").symlink_to("../elsewhere")
    Path("elsewhere/back").symlink_to("../gen_case")
    Path("elsewhere/up").symlink_to("..")
    Path("gen_case/second/here").symlink_to(".")
    assert loaded_folders() == ["first", "second"]


def test_a_folder_that_cannot_be_listed_stops_no_other_case():
    # Permissions do not stop root, but a path that is too long does.
    for _ in range(20):
        os.makedirs("deep", exist_ok=True)
        os.renames("deep", "outer/" + "x" * 250)
        os.rename("outer", "deep")
    os.rename("deep", "gen_case/deep")
    done = cli("replay", "--ops", "first", "--impl", "kernels.py", status=2)
    assert "File name too long" in done.stderr and "1 pass" in done.stdout


def test_a_pipe_is_reported_and_not_waited_for():
    os.mkfifo("gen_case/a.json")
    assert "a.json: not a regular file" in cli("ls", status=2).stderr


def test_a_binary_case_is_reported_unless_its_text_lies_beside_it():
    Path("gen_case/first/a.pb").write_bytes(b"\x2a\x01f")
    with pytest.raises(optrace.CaseError, match=r"a\.pb: binary cases cannot be read"):
        optrace.load("gen_case")
    write("gen_case/first/a.prototxt", 'op_name: "f"')
    assert len(optrace.load("gen_case")) == 3
