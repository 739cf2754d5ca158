"""A value file behind a link is read only if it matches its hash."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import optrace
from store_support import LFS_POINTER, refusal
from support import cli, hand_written, record


@pytest.fixture
def case(own_folder):
    return record(lambda x: -x, np.arange(1000.0))


def link_every_file(source, destination):
    """Copy a folder as Bazel does: with real folders, and a link in place of each file."""
    shutil.copytree(source, destination, copy_function=lambda file, link: os.symlink(os.path.abspath(file), link))


def is_negation(path):
    (case,) = optrace.load(path)
    return (optrace.check(case, np.negative).status, optrace.check(case, np.abs).status) == ("pass", "fail")


def test_linked_files_replay(case):
    link_every_file(case.path.parent, "runfiles")
    assert is_negation("runfiles")


def test_linked_files_of_an_exported_prototxt_replay(case):
    cli("export", case.path, "--to", "prototxt", "-o", "out")
    link_every_file("out", "runfiles")
    assert is_negation("runfiles")


def test_a_linked_data_folder_replays(case):
    data = case.path.parent / "data"
    shutil.move(data, "cache")
    data.symlink_to(Path("cache").resolve())
    assert is_negation(case.path.parent)


def test_a_case_that_is_linked_without_its_values_replays(case):
    Path("chosen").mkdir()
    Path("chosen/a.json").symlink_to(case.path.resolve())
    assert is_negation("chosen")


def test_a_failed_match_tells_nothing_about_the_target(case):
    link = case.path.parent / case.record.tensors["x"].values.file
    link.unlink()
    link.symlink_to(Path("secret").resolve())
    messages = {refusal(case.path)}
    for content in (bytes(8000), bytes(5), LFS_POINTER.encode()):
        Path("secret").write_bytes(content)
        messages.add(refusal(case.path))
    Path("secret").unlink()
    os.mkfifo("secret")
    messages.add(refusal(case.path))
    (message,) = messages
    assert "does not match its hash" in message and "secret" not in message


def test_a_right_hash_does_not_allow_a_path_outside(case):
    stored = case.record.tensors["x"].values
    file = case.path.parent / stored.file
    for name in (f"../{file}", str(file.resolve())):
        tensor = {"dtype": "float64", "shape": [1000], "values": {"file": name, "xxh3": stored.xxh3}}
        assert "outside" in refusal(hand_written("other/case.json", args=[{"tensor": "x"}], tensors={"x": tensor}))


def test_a_git_lfs_pointer_is_named(case):
    (case.path.parent / case.record.tensors["x"].values.file).write_text(LFS_POINTER)
    assert "is a Git LFS pointer" in refusal(case.path)


def test_a_pointer_of_the_right_size_is_not_taken_for_values():
    Path("x.bin").write_text(LFS_POINTER)
    tensor = {"dtype": "uint8", "shape": [len(LFS_POINTER)], "values": {"file": "x.bin"}}
    assert "is a Git LFS pointer" in refusal(hand_written(args=[{"tensor": "x"}], tensors={"x": tensor}))
