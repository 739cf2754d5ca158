"""A call is on disk before it runs, and nothing that goes wrong with the disk reaches the program."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import optrace
from support import cli, python, rows, statuses, write

OPS = """
    import ctypes, numpy as np, optrace

    @optrace.op
    def kernel(x, fatal=False):
        if fatal:
            ctypes.string_at(0)
        return x * 2
"""


@pytest.fixture(autouse=True)
def ops():
    write("ops.py", OPS)


@pytest.mark.parametrize("mode", [1, 2])
def test_a_segfault_leaves_the_fatal_call_named_and_replayable(mode):
    write("program.py", "from ops import *\nkernel(np.ones(3)); kernel(np.arange(5000.0), fatal=True)")
    assert python("program.py", GEN_CASE=mode, check=False).returncode == -signal.SIGSEGV
    assert sorted(row["status"] for row in rows("ls")) == ["ok", "unfinished"]
    listing = cli("ls").stdout
    assert "unfinished: kernel" in listing
    assert "program.py:2" in listing
    assert ("GEN_CASE=2" in listing) == (mode == 1)
    shutil.copytree("gen_case/kernel", "alone")
    assert sorted(statuses("alone", "--impl", "ops.py", status=1)) == ["crash", "pass" if mode == 2 else "ran"]


def test_a_repeated_call_that_dies_is_named_too():
    write(
        "program.py",
        "import optrace, os\nf = optrace.op('f')(lambda: next(fates)())\nfates = iter([int, os.abort])\nf(); f()",
    )
    python("program.py", GEN_CASE=1, check=False)
    assert [(row["status"], row["calls"]) for row in rows("ls")] == [("unfinished", 2)]


def test_kill_9_at_random_moments_loses_and_tears_nothing():
    program = """
        import os
        from ops import *
        for i in range(10**6):
            kernel(np.full(200 if i % 2 else 20_000, i + 0.5))
            os.write(1, b"%d\\n" % i)
    """
    write("program.py", program)
    rng = random.Random(0)
    for attempt in range(int(os.environ.get("OPTRACE_KILLS", "8"))):
        environ = os.environ | {"GEN_CASE": "2", "GEN_CASE_DIR": str(attempt)}
        with subprocess.Popen([sys.executable, "program.py"], env=environ, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            time.sleep(rng.random() * 0.02)
            process.kill()
            returned = 1 + len(process.stdout.read().split())
        cases = optrace.load(str(attempt))
        whole = [case for case in cases if case.status == "ok"]
        assert {case.arguments()[0][0][0] for case in whole} >= {i + 0.5 for i in range(returned)}
        assert all(optrace.check(case, lambda x: x * 2, ref=lambda x: x + x) for case in cases)
        assert all(optrace.check(case, lambda x: x * 2) for case in whole)
        assert len(cases) - len(whole) <= 1


def test_an_unfinished_case_survives_a_tear_anywhere_in_its_outcome():
    python("-c", "from ops import *; kernel(np.ones(2))", GEN_CASE=2)
    text = optrace.load()[0].path.read_bytes()
    draft = Path("torn/kernel_1.unfinished.json")
    draft.parent.mkdir()
    start = text.index(b'"outcome": ') + 11
    unfinished = b'{"unfinished":true}\n}\n'
    for written in range(len(text) - start - 1):
        draft.write_bytes(text[: start + written] + unfinished[written:])
        assert optrace.load(draft)[0].arguments()[0][0].tolist() == [1, 1]


def test_threads_and_forked_processes_share_one_folder():
    program = """
        import multiprocessing, threading
        from ops import *

        def work():
            for i in range(50):
                kernel(np.full(600, i % 10 + 0.0))

        def process():
            threads = [threading.Thread(target=work) for _ in range(8)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]

        kernel(np.ones(1))
        children = [multiprocessing.get_context("fork").Process(target=process) for _ in range(4)]
        [child.start() for child in children], [child.join() for child in children]
    """
    assert "could not record" not in python(write("program.py", program), GEN_CASE=2).stderr
    assert sorted(row["calls"] for row in rows("ls")) == [1] + [160] * 10
    assert len(rows("log")) == 1601
    assert statuses("--impl", "ops.py") == ["pass"] * 11


WORK = "print(sum(kernel(np.full(n, 1.5)).sum() for n in range(1, 3000, 50)))"


def test_a_full_disk_changes_no_result():
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))"
    write("program.py", f"from ops import *\n{limit}\n{WORK}")
    done = python("program.py", GEN_CASE=2)
    assert done.stdout == python("program.py").stdout
    assert done.stderr.count("could not record") == 1
    assert "dropped" in done.stderr
    assert set(statuses("--impl", "ops.py")) == {"pass"}


def test_a_full_device_for_the_log_changes_no_result():
    write("program.py", f"from ops import *\n{WORK}")
    done = python("program.py", GEN_CASE=3, GEN_CASE_LOG="/dev/full")
    assert done.stdout == python("program.py").stdout
    assert "No space left" in done.stderr


def test_a_read_only_folder_changes_no_result():
    Path("locked").mkdir(0o555)
    # Root may write anywhere, so the program gives that up once optrace is loaded.
    load = "with optrace.capture(2, dir='warm'): kernel(np.ones(1))"
    demote = "import os, difflib, traceback; os.getuid() or os.setuid(65534)"
    write("program.py", f"from ops import *\n{load}\n{demote}\n{WORK}")
    done = python("program.py", GEN_CASE=2, GEN_CASE_DIR="locked")
    assert done.stdout == python("program.py").stdout
    assert "dropped 60 calls: Permission denied" in done.stderr


def test_a_case_that_someone_edited_is_never_overwritten():
    run = ("-c", "from ops import *; kernel(np.ones(2))")
    python(*run, GEN_CASE=2)
    (case,) = optrace.load()
    case.path.write_text(json.dumps(json.loads(case.path.read_text()) | {"criteria": {"diff1": 0.5}}))
    python(*run, GEN_CASE=2)
    assert [found.record.criteria for found in optrace.load()] == [{"diff1": 0.5}]


def test_without_hard_links_value_files_are_copied():
    program = """
        import os
        from ops import *
        def refuse(*_): raise PermissionError
        os.link = refuse
        kernel(np.ones(5000)), optrace.op("second")(np.sum)(np.ones(5000))
    """
    python(write("program.py", program), GEN_CASE=2)
    assert [case.arguments()[0][0].sum() for case in optrace.load()] == [5000, 5000]
