"""A process has one disk budget for each folder, however many `capture` blocks it opens."""

import multiprocessing
import shutil
from pathlib import Path

import numpy as np

import optrace
from optrace.store.folder import open_folder
from optrace.store.log.entries import ProcessInfo
from recording_support import double


def record_in_blocks(count, dir="."):
    """Record one call with 16 kB of new values in each of `count` blocks."""
    for number in range(count):
        with optrace.capture(2, dir=dir):
            double(np.arange(1000.0) + number + 0.25)


def stored_bytes(dir="."):
    return sum(path.stat().st_size for path in Path(dir).rglob("*.bin"))


def test_the_limit_spans_blocks_and_is_separate_for_each_folder(monkeypatch):
    monkeypatch.setenv("GEN_CASE_MAX_BYTES", "100kB")
    for dir in ("first", "second"):
        record_in_blocks(20, dir)
        assert 50_000 < stored_bytes(dir) <= 100_000


def test_a_deleted_folder_starts_with_a_whole_budget(monkeypatch):
    monkeypatch.setenv("GEN_CASE_MAX_BYTES", "100kB")
    record_in_blocks(20)
    first_size = stored_bytes()
    shutil.rmtree("gen_case")
    record_in_blocks(20)
    assert stored_bytes() == first_size


def test_a_later_block_may_raise_the_limit(monkeypatch):
    monkeypatch.setenv("GEN_CASE_MAX_BYTES", "1kB")
    record_in_blocks(1)
    assert stored_bytes() == 0
    monkeypatch.setenv("GEN_CASE_MAX_BYTES", "1MB")
    record_in_blocks(1)
    assert stored_bytes() == 16_000


def test_a_folder_has_one_owner_in_a_process_and_a_new_one_after_a_fork():
    path = str(Path("gen_case").absolute())
    process = ProcessInfo("run", 0)
    folder = open_folder(path, process)
    assert open_folder(path, process) is folder

    def check_in_child():
        assert open_folder(path, process).budget is not folder.budget

    child = multiprocessing.get_context("fork").Process(target=check_in_child)
    child.start()
    child.join()
    assert child.exitcode == 0
