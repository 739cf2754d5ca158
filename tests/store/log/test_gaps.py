"""`ls`, `show` and `log` report what a folder lacks, and never answer "none" across it."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import optrace
from disk_support import EVENT_LOG, listed_and_missing, mode_variables, run_with_ops
from support import cli, rows

LIMIT_FILES = "import resource; limit = lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, -1))"


def only_log():
    (path,) = Path().rglob("[!.]*.jsonl")
    return path


@pytest.mark.parametrize("size", [9000, 16384])
def test_a_log_that_may_not_grow_keeps_its_latest_calls_and_counts_the_rest(size):
    program = f"""
        {LIMIT_FILES}; limit({size})
        for number in range(400):
            step(1)
        step(1, fatal=True)
    """
    run_with_ops(program, GEN_CASE=2, check=False)
    lines, missing = listed_and_missing(".")
    assert len(lines) + missing == 401
    assert "UNFINISHED" in lines[-1]
    assert re.search(r"gap: \d+ calls are missing in process \d+, from #\d+ \(step\): File too", cli("ls").stdout)
    assert "calls are missing" in cli("show", "gen_case").stderr
    assert "no call matches" not in cli("log", "--ops", "other", status=2).stderr
    assert "cannot tell" in cli("log", "--address", "0x10", status=2).stderr


def test_a_call_that_spans_the_gap_keeps_its_end():
    program = """
        @optrace.op
        def loop():
            for _ in range(1000):
                step(1)

        loop(), loop()
    """
    run_with_ops(program, GEN_CASE=1, GEN_CASE_DUMP_INTERNAL=1, GEN_CASE_MAX_BYTES="100K")
    assert [row["status"] for row in rows("log", "--ops", "loop")] == ["ok", "ok"]


@pytest.mark.parametrize("mode", [1, 3])
def test_a_damaged_line_is_named(mode):
    variables, path = mode_variables(mode)
    run_with_ops("step(1), step(2), step(3)", **variables)
    lines = only_log().read_bytes().splitlines(keepends=True)
    lines[3] = lines[3][:20] + b"\n"
    only_log().write_bytes(b"".join(lines))
    done = cli("log", path, status=2)
    assert (len(done.stdout.splitlines()), "line 4 of" in done.stderr) == (2, True)
    if path != EVENT_LOG:
        assert "line 4 of" in cli("ls", path, status=2).stdout
        assert "line 4 of" in cli("show", path, status=2).stderr


@pytest.mark.parametrize(("cut_bytes", "cause"), [(0, "shorter than its process left it"), (9, "cut short")])
def test_a_log_that_was_cut_is_reported(cut_bytes, cause):
    run_with_ops("step(1), step(2), optrace.op('last')(abs)(1)", GEN_CASE=1)
    text = b"".join(only_log().read_bytes().splitlines(keepends=True)[:5])
    only_log().write_bytes(text[: len(text) - cut_bytes])
    assert cause in cli("log", "--ops", "last", status=2).stderr


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_text("")], ids=["deleted", "emptied"])
def test_the_lost_log_of_one_rank_is_reported(lose):
    run_with_ops("step(1)", GEN_CASE=1, GEN_CASE_RUN="job", RANK=1)
    log_of_rank_1 = only_log()
    run_with_ops("step(1)", GEN_CASE=1, GEN_CASE_RUN="job", RANK=0)
    lose(log_of_rank_1)
    assert "of rank 1" in cli("log", status=2).stderr
    assert "of rank 1" in cli("ls", status=2).stdout


def test_a_log_that_is_deleted_during_a_run_is_begun_again_and_reported():
    with optrace.capture(1):
        optrace.op("before")(abs)(1)
        only_log().unlink()
        optrace.op("after")(abs)(1)
    assert [row["op"] for row in rows("log", status=2)] == ["after"]


def test_an_event_log_that_is_deleted_during_a_run_is_begun_again():
    run_with_ops("step(1); shutil.rmtree('out'); step(2)", **mode_variables(3)[0])
    assert [row["call"] for row in rows("log", EVENT_LOG)] == [2]


def test_a_missing_case_is_reported_and_leaves_an_address_in_doubt():
    program = "x = np.ones(4); print(hex(x.ctypes.data), flush=True); optrace.op('kept')(abs)(1); step(x, fatal=True)"
    address = run_with_ops(program, GEN_CASE=1, check=False).stdout.strip()
    shutil.rmtree("gen_case/step")
    assert "no logged tensor covers" not in cli("log", "--address", address, status=2).stderr
    assert "(no readable case)" in cli("log").stdout
    listing = cli("ls").stdout
    assert "unfinished: step, called at program.py:2" in listing
    assert "missing: 1 logged case" in listing


def test_a_truncated_value_file_is_reported():
    with optrace.capture(2):
        optrace.op("sum")(np.sum)(np.ones(1000))
    next(Path().rglob("*.bin")).write_bytes(bytes(10))
    assert "has 10 bytes" in cli("ls", status=2).stderr


def test_a_second_begin_with_a_running_calls_number_is_a_new_call():
    run_with_ops("step(1)", GEN_CASE=1)
    header, begin, end = only_log().read_bytes().splitlines(keepends=True)
    only_log().write_bytes(header + begin + begin + end)
    assert [row["status"] for row in rows("log")] == ["unfinished", "ok"]
    assert [(row["status"], row["calls"]) for row in rows("ls")] == [("ok", 1)]
    assert "unfinished: step" in cli("ls").stdout


def test_no_command_line_is_kept_or_shown():
    run_with_ops("step(np.ones(2), fatal=True)", "--header", "SECRET", GEN_CASE=1, check=False)
    assert not any(b"SECRET" in path.read_bytes() for path in Path("gen_case").rglob("*") if path.is_file())
    only_log().write_text(re.sub(r'"command":\[.*?\]', '"command":["python","SECRET"]', only_log().read_text()))
    assert "GEN_CASE=2 GEN_CASE_OP_NAME='+step;-*' <your command>\n" in cli("ls").stdout


@pytest.mark.parametrize("mode", [1, 3])
def test_dropped_calls_are_counted_though_the_process_is_killed(mode):
    program = """
        broken = optrace.op("broken", args=lambda: 1 / 0)(lambda: None)
        step(1), broken(), broken(), broken(), step(1)
        os.kill(os.getpid(), 9)
    """
    variables, path = mode_variables(mode)
    run_with_ops(program, check=False, **variables)
    assert re.search(r"3 calls are missing in process \d+ \(broken\): ZeroDivisionError", cli("log", path).stderr)


@pytest.mark.parametrize("first_calls", [0, 2])
def test_calls_are_counted_when_not_a_byte_can_be_written(first_calls):
    program = f"""
        {LIMIT_FILES}
        for _ in range({first_calls}):
            step(1)
        limit(0)
        for _ in range(5):
            step(1)
        os.kill(os.getpid(), 9)
    """
    run_with_ops(program, GEN_CASE=1, check=False, PYTHONDONTWRITEBYTECODE=1)
    for command in ("ls", "log"):
        done = cli(command, status=0 if first_calls else 2)
        assert "5 calls are missing" in done.stdout + done.stderr
