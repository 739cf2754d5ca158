"""A run has one disk budget, which covers every block that it takes and is charged only for what is written."""

import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import optrace
from disk_support import OPS, disk_use, listed_and_missing, mode_variables, run_with_ops
from support import cli, rows, statuses, write

LIMIT = 256 << 10


def values_kept(path):
    return [row["values"] for row in rows("ls", path)]


@pytest.mark.parametrize("rate", ["1", "number"], ids=["repeated", "ever new"])
@pytest.mark.parametrize("mode", [1, 2, 3])
def test_a_long_run_stays_within_the_limit_and_its_crash_is_named(mode, rate):
    program = f"""
        for number in range(3000):
            step(np.full(4, number), {rate})
        step(np.ones(7), fatal=True)
    """
    variables, path = mode_variables(mode)
    assert run_with_ops(program, GEN_CASE_MAX_BYTES=LIMIT, check=False, **variables).returncode == -signal.SIGSEGV
    assert LIMIT / 2 < disk_use("out") <= LIMIT
    lines, missing = listed_and_missing(path)
    assert (len(lines) + missing, missing > 0) == (3001, True)
    assert [re.search(r"#\d+", line)[0] for line in (lines[0], *lines[-3:])] == ["#1", "#2999", "#3000", "#3001"]
    assert ["float64[7]" in line for line in lines if "UNFINISHED" in line] == [True]
    if mode != 3:
        listing = cli("ls", "out").stdout
        assert "unfinished: step, called at program.py:4" in listing
        assert "calls are missing" in listing
        (fatal,) = Path("out/gen_case/step").glob("*.unfinished.json")
        assert statuses(fatal, "--impl", "ops.py", status=1) == ["crash"]


def test_new_ops_past_the_limit_leave_room_to_name_a_crash():
    program = """
        for number in range(200):
            optrace.op(f"op{number}")(abs)(number)
        step(1, fatal=True)
    """
    run_with_ops(program, GEN_CASE=1, GEN_CASE_MAX_BYTES=LIMIT, check=False)
    assert disk_use("gen_case") <= LIMIT
    assert "unfinished: step" in cli("ls").stdout


@pytest.mark.parametrize("mode", [2, 3])
def test_threads_and_processes_share_the_limit_and_every_call_is_counted(mode):
    program = """
        import multiprocessing, threading

        def work():
            for number in range(500):
                step(np.full(600, number + os.getpid()))

        def process():
            threads = [threading.Thread(target=work) for _ in range(2)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]

        children = [multiprocessing.get_context("fork").Process(target=process) for _ in range(3)]
        [child.start() for child in children], [child.join() for child in children]
    """
    variables, path = mode_variables(mode)
    run_with_ops(program, GEN_CASE_MAX_BYTES=2 * LIMIT, **variables)
    assert disk_use("out") <= 2 * LIMIT
    lines, missing = listed_and_missing(path)
    assert len(lines) + missing == 3000
    assert not any("UNFINISHED" in line for line in lines)


def test_the_limit_spans_folders():
    program = """
        for number in range(8):
            with optrace.capture(2, dir=f"out/{number}"):
                step(np.full(2**15, number), 2)
    """
    run_with_ops(program, GEN_CASE_MAX_BYTES="2M")
    assert 1 << 20 < disk_use("out") <= 2 << 20


def test_the_limit_spans_the_folders_of_child_processes():
    program = """
        import subprocess
        if len(sys.argv) == 1:
            for number in "1234":
                subprocess.run([sys.executable, __file__, number])
        else:
            with optrace.capture(2, dir=f"out/{sys.argv[1]}"):
                step(np.ones(2**16), 2)
    """
    run_with_ops(program, GEN_CASE=1, GEN_CASE_DIR="out", GEN_CASE_MAX_BYTES="2M")
    assert 1 << 20 < disk_use("out") <= 2 << 20


def test_a_case_that_many_blocks_record_is_charged_once():
    program = """
        for _ in range(200):
            with optrace.capture(2):
                step(np.ones(4))
    """
    assert "disk limit" not in run_with_ops(program, GEN_CASE_MAX_BYTES=LIMIT).stderr
    assert [(row["calls"], row["values"]) for row in rows("ls")] == [(200, True)]


def test_one_large_tensor_does_not_end_all_values():
    run_with_ops("step(np.ones(10**6)); step(np.ones(1000))", GEN_CASE=2, GEN_CASE_MAX_BYTES="1MB")
    assert sorted(values_kept(".")) == [False, True]


def test_a_deleted_folder_gives_its_space_back():
    program = """
        for _ in range(3):
            shutil.rmtree("gen_case", ignore_errors=True)
            for number in range(20):
                step(np.full(1000, number), 2)
            print(len(list(Path("gen_case").rglob("*.bin"))))
    """
    counts = [int(count) for count in run_with_ops(program, GEN_CASE=2, GEN_CASE_MAX_BYTES=LIMIT).stdout.split()]
    assert 5 < min(counts) <= max(counts) <= min(counts) + 2
    assert disk_use("gen_case") <= LIMIT


def test_a_later_block_may_raise_the_limit(monkeypatch):
    for limit, expected in (("1kB", [False]), ("1MB", [False, True])):
        monkeypatch.setenv("GEN_CASE_MAX_BYTES", limit)
        with optrace.capture(2):
            optrace.op("length")(len)(np.ones(1000))
        assert sorted(values_kept(".")) == expected


def run_on_small_disk(script):
    """Run a shell script, in which the folder `disk` is a file system of 2 MiB, and return what it prints."""
    Path("disk").mkdir()
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-ec", "mount -t tmpfs -o size=2m tmpfs disk; eval $0"]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("a private file system cannot be mounted here")
    done = subprocess.run([*mount, script.replace("python", sys.executable)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_default_limit_leaves_the_program_its_disk():
    program = """
        from ops import *
        for number in range(2000):
            step(1, number)
        Path("disk/checkpoint").write_bytes(bytes(1_400_000))
        print("saved")
    """
    write("ops.py", OPS)
    write("program.py", program)
    assert run_on_small_disk("GEN_CASE=1 GEN_CASE_DIR=disk python program.py") == "saved\n"


def test_a_disk_that_the_program_fills_still_names_the_gap_and_the_crash():
    program = """
        from ops import *
        fates = iter([int] * 501 + [os.abort])
        op = optrace.op("op")(lambda: next(fates)())
        op()
        os.system("cat /dev/zero > disk/filler")
        for _ in range(501):
            op()
    """
    write("ops.py", OPS)
    write("program.py", program)
    run_on_small_disk("GEN_CASE=1 GEN_CASE_DIR=disk GEN_CASE_MAX_BYTES=1G python program.py || cp -r disk/gen_case .")
    lines, missing = listed_and_missing(".")
    assert len(lines) + missing == 502
    assert "#502" in lines[-1]
    assert "UNFINISHED" in lines[-1]
    assert "No space left on device" in cli("ls").stdout
