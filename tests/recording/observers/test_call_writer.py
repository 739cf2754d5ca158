"""Calls reach the folder as cases and log lines, across blocks, forks and the disk limit."""

import multiprocessing
import os
import shutil
from pathlib import Path

import numpy as np

import optrace
from recording_support import double, run_program
from support import rows


def test_past_the_disk_limit_capture_goes_on_without_values():
    assert "goes on without values" in run_program(GEN_CASE=2, GEN_CASE_MAX_BYTES="120kB").stderr
    assert sum(path.stat().st_size for path in Path("gen_case").rglob("*.bin")) <= 120_000
    listed = rows("ls")
    assert sum(row["calls"] for row in listed) == 6
    assert {row["values"] for row in listed} == {True, False}


def test_a_forked_child_has_a_log_of_its_own():
    with optrace.capture(1):
        double(1)
        child = multiprocessing.get_context("fork").Process(target=double, args=[1])
        child.start()
        child.join()
        double(1)
    assert len(list(Path("gen_case").glob("calls-*"))) == 2
    assert len(rows("log")) == 3


def test_a_folder_that_was_deleted_between_blocks_is_written_anew():
    for _ in range(2):
        shutil.rmtree("gen_case", ignore_errors=True)
        with optrace.capture(2):
            double(np.ones(1000))
        assert [row["calls"] for row in rows("ls")] == [1]


def test_a_case_that_was_deleted_between_blocks_is_written_anew():
    for _ in range(2):
        shutil.rmtree("gen_case/double", ignore_errors=True)
        with optrace.capture(2):
            double(np.ones(1000))
        (case,) = optrace.load()
        assert case.result().sum() == 2000


def test_blocks_share_one_log_and_link_to_each_others_value_files():
    x = np.arange(1000.0)
    with optrace.capture(2):
        optrace.op("first")(np.sum)(x)
        with optrace.capture(2):
            optrace.op("second")(np.sum)(x)
    assert len(list(Path("gen_case").glob("calls-*"))) == 1
    first, second = Path("gen_case").glob("*/data/*.bin")
    assert first.samefile(second)


def test_no_file_stays_open_after_a_block():
    def record_in(folder):
        with optrace.capture(2, dir=folder):
            double(np.ones(1000))

    record_in("first")
    open_files = len(os.listdir("/dev/fd"))
    for number in range(20):
        record_in(str(number))
    assert len(os.listdir("/dev/fd")) <= open_files
