"""The pool runs any job, and a crash or a hang costs only the case that caused it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import optrace
from optrace.replay.options import ReplayOptions
from optrace.replay.workers.pool import WorkerPool
from replay_support import record_forty_cases
from support import cli, rows, statuses, write

cases = pytest.fixture(record_forty_cases, autouse=True)


def by_input(*args, status):
    verdicts = {row["id"]: row for row in rows("replay", *args, status=status)}
    return {int(case.arguments()[0][0][0]): verdicts[case.id] for case in optrace.load()}


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_segfault_or_a_hang_costs_one_case_and_is_blamed_on_it(jobs):
    impl = """
        import ctypes, os
        def double(x):
            print("noise"), os.write(1, b"more noise")
            if x[0] == 7: ctypes.string_at(0)
            if x[0] == 19: ctypes.PyDLL(None).pause()
            if x[0] == 23: os._exit(0)
            if x[0] == 31: ctypes.memset(x.ctypes.data, 0, 32)
            return x + x
    """
    verdicts = by_input("--impl", write("impl.py", impl), "--timeout", 2, "-j", jobs, status=1)
    failures = {i: row["status"] for i, row in verdicts.items() if row["status"] != "pass"}
    assert failures == {7: "crash", 19: "crash", 23: "crash", 31: "fail"}
    assert "SIGSEGV" in verdicts[7]["reason"]
    assert "timeout" in verdicts[19]["reason"]


def test_a_worker_ends_with_the_command_whatever_it_does_with_signals():
    """macOS ignores SIGIO by default, so that signal cannot be what ends a worker."""
    impl = """
        import ctypes, os, signal, subprocess
        def double(x):
            for number in (signal.SIGIO, signal.SIGHUP, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
            subprocess.Popen(["sleep", "60"])
            os.write(2, b"running\\n")
            ctypes.PyDLL(None).sleep(60)
    """
    command = [sys.executable, "-m", "optrace", "replay", "--impl", write("impl.py", impl)]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as replay:
        assert replay.stderr.readline() == b"running\n"
        replay.kill()
        replay.communicate(timeout=30)  # The pipe stays open for as long as any of the processes lives.
    assert replay.returncode == -signal.SIGKILL


def test_a_dead_worker_is_closed_where_signalling_its_group_is_refused(monkeypatch):
    """macOS refuses to signal a process group whose members have all died, until they are waited for."""

    def refuse(group, number):
        raise PermissionError

    monkeypatch.setattr(os, "killpg", refuse)
    (fatal,) = [case for case in optrace.load() if case.arguments()[0][0][0] == 3]
    with WorkerPool(ReplayOptions(), start_method="fork") as pool:
        assert pool.run(first_value, fatal).describe() == "killed its process with SIGKILL"


def test_a_slow_import_does_not_count_against_the_timeout():
    write("impl.py", "import time\ntime.sleep(1.5)\ndef double(x): return x + x")
    assert set(statuses("--impl", "impl.py", "--timeout", 1)) == {"pass"}


def test_a_reference_that_crashes_is_not_the_kernels_fault():
    write("impl.py", "def double(x): return x + x")
    write("ref.py", "import os\ndef double(x): return os.abort() if x[0] == 5 else x * 2")
    assert by_input("--impl", "impl.py", "--ref", "ref.py", status=0)[5]["status"] == "skipped"


def first_value(executor, case):
    """A job that gives no verdict, and that kills its worker on one case."""
    value = case.arguments()[0][0][0]
    if value == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return value, os.getpid()


def test_the_pool_returns_a_jobs_own_results_or_how_the_worker_died():
    in_order = sorted(optrace.load(), key=lambda case: case.arguments()[0][0][0])
    with WorkerPool(ReplayOptions(), start_method="fork") as pool:
        results = list(pool.run_all(first_value, in_order, len(in_order)))
    death = results.pop(2)
    assert (death.case, death.describe()) == (in_order[2], "killed its process with SIGKILL")
    assert [value for value, _ in results] == [1, 2, *range(4, 41)]
    assert os.getpid() not in {pid for _, pid in results}


def test_a_worker_is_replaced_after_an_overrun():
    impl = """
        import ctypes, os
        def double(x):
            with open("pids", "a") as file:
                print(os.getpid(), file=file)
            ctypes.memset(x.ctypes.data + x.nbytes, 0, 1)
            return x + x
    """
    assert set(statuses("--impl", write("impl.py", impl), status=1)) == {"fail"}
    assert len(set(Path("pids").read_text().split())) == 40


@pytest.mark.parametrize("takeover", ["signal.signal(signal.SIGALRM, signal.SIG_IGN)", "signal.alarm(0)"])
def test_the_timeout_holds_whatever_the_kernel_does_with_signals(takeover):
    source = f"import signal, time\ndef double(x):\n if x[0] == 1: {takeover}; time.sleep(20)\n return x + x"
    row = by_input("--impl", write("impl.py", source), "--timeout", 1, status=1)[1]
    assert (row["status"], row["reason"]) == ("crash", "ran past the timeout of 1 s")


@pytest.mark.parametrize(("source", "cause"), [("time.sleep(30)", "raise --timeout"), ("os.abort()", "SIGABRT")])
def test_a_module_that_hangs_or_crashes_while_it_loads_ends_the_command(source, cause):
    done = cli("replay", "--impl", write("impl.py", f"import os, time\n{source}"), "--timeout", 0.1, status=2)
    assert "cannot import impl.py" in done.stderr and cause in done.stderr
