"""`optrace watch`, on real programs."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import cli, python, rows, statuses, write

MODEL = """
import numpy as np
import optrace

@optrace.op
def rms_norm(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True))

def run(widths):
    for width in widths:
        rms_norm(np.random.default_rng(width).standard_normal((4, width), np.float32))
        optrace.step()
"""

KERNEL = """
import ctypes
import numpy as np

def rms_norm(x):
    if x.shape[1] == 13:
        ctypes.string_at(8)
    head = x[:, :32]  # wrong for wider rows
    return x / np.sqrt((head * head).mean(-1, keepdims=True))
"""


@pytest.fixture(autouse=True)
def model():
    write("model.py", MODEL)
    write("mine/fast.py", KERNEL)


def watch(program, *options, status=0, **variables):
    write("main.py", f"import os, sys, model\n{program}\n")
    return cli("watch", *options, "main.py", "--flag", status=status, **variables)


def test_a_healthy_run_exits_0_with_the_summary_on_stderr_and_leaves_no_file():
    done = watch("model.run([8, 16]); os.chdir('/'); print(sys.argv[1:], sys.path[0])", "--impl", "mine/fast.py")
    assert done.stdout == f"['--flag'] {os.getcwd()}\n"
    assert "2 calls: 2 pass. The implementation covers 1 of 1 op." in done.stderr
    assert not Path("gen_case").exists()


def test_a_failure_is_an_ordinary_case_for_replay_log_reduce_and_repro():
    done = watch("model.run([8, 40, 40, 16])", "--impl", "mine/fast.py", status=1)
    assert "4 calls: 2 pass, 2 fail" in done.stderr and "(step 1, model.py:10)" in done.stderr
    assert statuses("--impl", "mine/fast.py", status=1) == ["fail"]
    (call,) = rows("log")
    assert (call["op"], call["step"], call["status"]) == ("rms_norm", 1, "ok")
    assert f"next: optrace replay {os.path.relpath(call['path'])} --impl mine/fast.py" in done.stderr
    assert "33" in cli("reduce", call["path"], "--impl", "mine/fast.py", "--ref", "model.py", "-o", "small").stdout
    cli("repro", call["path"], "--impl", "mine/fast.py", "-o", "repro")


def test_a_kernel_that_crashes_is_named_with_the_command_that_records_its_values():
    done = watch("model.run([8, 16, 13])", "--impl", "mine/fast.py", status=-signal.SIGSEGV)
    command = "optrace run --mode 2 --ops rms_norm --steps 2"
    assert "2 pass, 1 crash" in done.stderr and command in done.stderr
    listing = cli("log")
    assert "float32[4, 13]" in listing.stdout and command in listing.stderr
    assert statuses("--impl", "mine/fast.py", status=1) == ["crash"]


def test_a_crash_inside_a_with_block_is_named_too():
    write("main.py", "import model, optrace\nwith optrace.watch('mine/fast.py'):\n    model.run([8, 13])")
    assert python("main.py", check=False).returncode == -signal.SIGSEGV
    assert [(call["op"], call["status"]) for call in rows("log")] == [("rms_norm", "unfinished")]


def test_a_crash_of_the_programs_own_op_is_named_though_no_kernel_covers_it():
    program = "import ctypes, optrace; optrace.op('peek')(ctypes.string_at)(8)"
    assert "record the values of peek" in watch(program, "--impl", "mine/fast.py", status=-signal.SIGSEGV).stderr


def test_the_programs_own_exit_status_comes_first_and_counts_outlive_os_exit():
    assert "1 fail" in watch("model.run([40]); os._exit(7)", "--impl", "mine/fast.py", status=7).stderr
    assert len(list(Path("gen_case").rglob("*.json"))) == 1


def test_the_verdicts_of_forked_and_spawned_children_are_added_up():
    program = """
if __name__ == "__main__":
    import multiprocessing
    model.run([8])
    for method, width in (("fork", 40), ("spawn", 16)):
        with multiprocessing.get_context(method).Pool(1) as pool:
            pool.map(model.run, [[width]])
"""
    assert "3 calls: 2 pass, 1 fail" in watch(program, "--impl", "mine/fast.py", status=1).stderr


def test_the_calls_of_threads_that_run_at_once_are_each_judged():
    program = """
from concurrent.futures import ThreadPoolExecutor
sys.setswitchinterval(1e-5)
list(ThreadPoolExecutor(4).map(model.run, [range(14, 32)] * 4))
"""
    assert "72 calls: 72 pass" in watch(program, "--impl", "mine/fast.py").stderr


def test_only_the_chosen_steps_are_judged_and_a_choice_that_matches_nothing_is_reported():
    done = watch("model.run([40, 8, 16, 40])", "--impl", "mine/fast.py", "--steps", "1-2,9")
    assert "2 calls: 2 pass" in done.stderr and "--steps 9 matched no call" in done.stderr


def test_a_rank_that_was_not_chosen_succeeds():
    watch("model.run([40])", "--impl", "mine/fast.py", "--ranks", "0", RANK=1)


def test_a_mode_records_every_call_as_well():
    assert "recorded 2 calls" in watch("model.run([8, 16])", "--nan", "--mode", "1").stderr
    assert len(rows("log")) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--impl", "mine/slow.py"], "no such file"),
        (["--swap"], "--swap needs --impl"),
        (["--impl", "no_such_module"], "cannot import no_such_module"),
        (["--impl", "json"], "rms_norm is not implemented"),
    ],
)
def test_a_run_in_which_nothing_can_be_judged_exits_2(options, message):
    assert message in watch("model.run([8])", *options, status=2).stderr


def test_a_signal_reaches_the_program():
    write(
        "main.py", "import signal, sys\nsignal.signal(15, lambda *_: sys.exit(5))\nprint(flush=True)\nsys.stdin.read()"
    )
    command = [sys.executable, "-m", "optrace", "watch", "--nan", "main.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait() == 5
