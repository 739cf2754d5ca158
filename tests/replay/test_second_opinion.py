"""A crash is put down to the kernel that caused it, and never becomes a skip."""

import pytest

import optrace
from replay_support import record_double_and_shift
from support import rows, write

cases = pytest.fixture(record_double_and_shift, autouse=True)

# A bad `double` damages the process for good, and `shift` then meets the damage.
DAMAGES = """
    import os
    damage = []
    def double(x):
        if x.size == 800: damage.append(1)
        return x * 2
    def shift(x):
        if damage: os.abort()
        return x + 1
"""


def failures(*options, command="replay", status=1):
    return [row for row in rows(command, *options, status=status) if row["status"] != "pass"]


@pytest.mark.parametrize("options", [(), ("-j", 2), ("--seconds", 0)])
def test_a_kernel_that_damages_its_process_is_named_and_its_victim_passes(options):
    command = "bench" if "--seconds" in options else "replay"
    source = DAMAGES.replace("x.size == 800", "True") if "-j" in options else DAMAGES
    (row,) = failures("--impl", write("kernel.py", source), *options, command=command)
    assert (row["op"], row["status"]) == ("double", "crash")
    assert "after it, shift_" in row["reason"] and "SIGABRT" in row["reason"]


def test_a_thread_that_faults_while_the_reference_runs_is_the_kernels_fault():
    kernel = """
        import ctypes, os, threading, time
        def fault():
            while not os.path.exists(f"reference{os.getpid()}"): time.sleep(0.001)
            ctypes.string_at(0)
        def double(x):
            if x.size > 800: threading.Thread(target=fault, daemon=True).start()
            return x * 2
    """
    reference = """
        import os, time
        def double(x):
            if x.size > 800: open(f"reference{os.getpid()}", "w").close(), time.sleep(0.5)
            return x * 2
    """
    found = failures("--ops", "double", "--impl", write("kernel.py", kernel), "--ref", write("truth.py", reference))
    assert [row["status"] for row in found] == ["crash"] * 3
    assert all("SIGSEGV after it returned" in row["reason"] for row in found)


@pytest.mark.parametrize("victim", ["kernel.py", "truth.py"])
def test_a_kernel_that_leaks_is_named_and_not_the_function_that_runs_out(victim):
    write("handles.py", "leaked = []\ndef take():\n if len(leaked) >= 6: raise OSError(24, 'Too many open files')")
    for name in ("kernel.py", "truth.py"):
        leak = "handles.leaked.append(1); " if name == "kernel.py" else ""
        use = "handles.take(); " if name == victim else ""
        write(name, f"import handles\ndef double(x): {leak}return x * 2\ndef shift(x): {use}return x + 1")
    (row,) = failures("--impl", "kernel.py", "--ref", "truth.py")
    assert (row["op"], row["status"]) == ("double", "error") and "Too many open files" in row["reason"]


def test_a_kernel_that_fails_only_after_its_own_earlier_calls_says_so():
    source = "import os\ncalls = []\ndef double(x):\n calls.append(1)\n if len(calls) == 6: os.abort()\n return x * 2"
    (row,) = failures("--ops", "double", "--impl", write("kernel.py", source))
    assert row["status"] == "crash" and "only after other cases" in row["reason"]


def test_a_reference_that_damages_the_process_fails_no_kernel():
    write("kernel.py", "def double(x): return x * 2\ndef shift(x): return x + 1")
    assert failures("--impl", "kernel.py", "--ref", write("truth.py", DAMAGES), status=0) == []


def test_a_reference_that_crashes_in_double_precision_does_not_excuse_a_wrong_kernel():
    write("truth.py", "import os\ndef double(x): return os.abort() if x.itemsize == 8 else x * 2")
    found = failures("--ops", "double", "--impl", write("kernel.py", "def double(x): return x"), "--ref", "truth.py")
    assert [row["status"] for row in found] == ["fail"] * 6


def test_a_thread_that_faults_after_the_last_case_is_not_missed():
    kernel = """
        import ctypes, threading, time
        def double(x):
            threading.Thread(target=lambda: (time.sleep(0.01), ctypes.string_at(0))).start()
            return x * 2
    """
    (row,) = failures(optrace.load(ops="double")[0].path, "--impl", write("kernel.py", kernel))
    assert row["status"] == "crash" and "SIGSEGV" in row["reason"]
