"""The processes of `optrace bench`: hangs, crashes, and the end of their parent."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from bench_support import bench, module, record_f


@pytest.mark.parametrize(("trouble", "reason"), [("time.sleep(99)", "timeout"), ("os.abort()", "SIGABRT")])
def test_a_timed_call_that_hangs_or_crashes_is_a_crash(trouble, reason):
    kernel = (
        f"import faulthandler\nfaulthandler.disable()\ndef f(x): return compute(x) if next(calls) < 4 else {trouble}"
    )
    row = bench(record_f(), kernel, "def f(x): return compute(x)", "--timeout", 3, status=1)
    assert (row["status"], reason in row["reason"]) == ("crash", True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_stopped_kernel_ends_when_bench_is_killed(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    kernel = module("kernel.py", "def f(x):\n open('kernel_pid', 'w').write(str(os.getpid()))\n return compute(x)")
    reference = "def f(x):\n if next(calls) == 2: open('waiting', 'w'), time.sleep(99)\n return compute(x)"
    arguments = ["bench", record_f().path, "--impl", kernel, "--ref", module("reference.py", reference)]
    with subprocess.Popen([sys.executable, "-m", "optrace", *arguments]) as parent:
        wait_until(Path("waiting").exists)
        process_id = Path("kernel_pid").read_text()
        wait_until(lambda: state_of(process_id) == "T")
        parent.kill()
    wait_until(lambda: state_of(process_id) in ("Z", "gone"))


def state_of(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "gone"


def wait_until(is_done):
    deadline = time.monotonic() + 60
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(0.02)
